"""The library under test, as binutils sees it."""

import os
import re
import subprocess
from pathlib import Path

_DEFAULT = Path(__file__).resolve().parents[2] / "build/lib/libstepfuse.so"
LIBRARY = Path(os.environ.get("STEPFUSE_LIBRARY", _DEFAULT)).resolve()


def _output_of(*command):
    return subprocess.check_output([*command, LIBRARY], text=True, env=os.environ | {"LC_ALL": "C"})


def dynamic_entries(tag):
    return re.findall(rf"\({tag}\).*\[(.*)\]", _output_of("readelf", "--dynamic"))


def exported_symbols():
    symbols = map(str.split, _output_of("nm", "--dynamic", "--defined-only").splitlines())
    # An absolute symbol is the name of a version node, which nothing can link to.
    return {name.partition("@")[0] for _, kind, name in symbols if kind != "A"}
