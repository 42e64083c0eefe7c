"""The C ABI as data: a model of the public headers, and the record that keeps it stable."""

from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]
HEADER = _ROOT / "include/c_api/stepfuse.h"
FAMILY_HEADERS = _ROOT / "include/c_api/stepfuse"
RECORD = _ROOT / "tests/abi/record.txt"
