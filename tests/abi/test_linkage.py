"""What the dynamic linker sees of the library."""

import ctypes
import re

from abi import RECORD, record
from built_library import LIBRARY, dynamic_entries, exported_symbols


def test_exports_only_the_recorded_functions():
    subjects = map(str.split, record.read(RECORD))
    assert exported_symbols() == {name for kind, name in subjects if kind == "function"}


def test_soname_and_version_query_carry_the_abi_major():
    major = record.read(RECORD)["macro STEPFUSE_ABI_MAJOR"]
    assert dynamic_entries("SONAME") == [f"libstepfuse.so.{major}"]
    assert ctypes.CDLL(str(LIBRARY)).stepfuse_abi_major() == int(major)


def test_loads_without_nvidia_libraries_or_python():
    needed = dynamic_entries("NEEDED")
    assert "libc.so.6" in needed
    unwanted = re.compile(r"lib(cuda|cublas|cudnn|nccl|nv|python|torch)")
    assert [name for name in needed if unwanted.match(name)] == []
