"""The C ABI as data: a model of the headers, the record that keeps it stable, and the bindings."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HEADER = ROOT / "include/c_api/stepfuse.h"
FAMILY_HEADERS = ROOT / "include/c_api/stepfuse"
RECORD = ROOT / "tests/abi/record.txt"
NOTICE = "Generated from the headers by `make bindings`; do not edit."
