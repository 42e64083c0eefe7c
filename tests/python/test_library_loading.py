"""Importing the package, finding its library and forking, each time in a new process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import stepfuse
from stepfuse import abi

REPORT_ERROR = """
import stepfuse
try:
    stepfuse.load_library()
except stepfuse.LibraryError as error:
    print(error)
"""


def python(code, **variables):
    variables["PYTHONPATH"] = Path(stepfuse.__file__).parents[1]
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, env=os.environ | variables, text=True).strip()


def test_importing_loads_no_array_package_and_no_library():
    code = """
import sys, stepfuse
print([name for name in ("numpy", "cupy", "torch", "ml_dtypes") if name in sys.modules])
"""
    assert python(code, STEPFUSE_LIBRARY="/missing.so") == "[]"


def test_numpy_is_all_that_a_call_needs():
    code = """
import sys
sys.modules.update(torch=None, cupy=None, ml_dtypes=None)  # importing these now fails
import numpy, stepfuse
print(stepfuse.softmax_forward(numpy.zeros(2, "float32")))
"""
    assert python(code) == "[0.5 0.5]"


def test_the_version_is_the_librarys():
    version = stepfuse.load_library().stepfuse_version()
    assert stepfuse.__version__ == f"{version // 10000}.{version // 100 % 100}.{version % 100}"


@pytest.mark.parametrize("contents", [None, "not a shared library"])
def test_a_library_that_cannot_be_loaded(tmp_path, contents):
    path = tmp_path / "libstepfuse.so"
    if contents:
        path.write_text(contents)
    message = python(REPORT_ERROR, STEPFUSE_LIBRARY=path)
    assert message.startswith(f"cannot load libstepfuse from {path}: ")
    assert "STEPFUSE_LIBRARY" in message


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    ("function", "result", "message"),
    [
        ("other", 0, "is not libstepfuse"),
        ("stepfuse_abi_major", 99, "has ABI 99, but this package needs ABI"),
        ("stepfuse_abi_major", abi.STEPFUSE_ABI_MAJOR, "is older than this package: it lacks"),
    ],
)
def test_a_library_that_does_not_match(tmp_path, function, result, message):
    source, path = tmp_path / "other.c", tmp_path / "libother.so"
    source.write_text(f"int {function}(void) {{ return {result}; }}")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", path], check=True)
    assert python(REPORT_ERROR, STEPFUSE_LIBRARY=path).startswith(f"{path} {message}")


def test_a_gpu_that_cannot_be_used_is_an_error():
    code = """
import stepfuse
from stepfuse._context import context_for
try:
    context_for(0)
except stepfuse.Error as error:
    print(error)
"""
    assert "CUDA" in python(code, CUDA_VISIBLE_DEVICES="").upper()


FORKING = """
import multiprocessing
import numpy as np
import stepfuse

def work(size):
    ones = np.ones((size, size), "float32")
    return float(stepfuse.matmul(stepfuse.copy(ones), ones).min())

for size in (128, 512):
    assert work(size) == size
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(work, [size]).get(60) == size
"""


@pytest.mark.parametrize("imports", ["", "import torch"], ids=["alone", "with torch"])
def test_a_forked_child_goes_on_calling(imports):
    """PyTorch brings its own OpenMP runtime."""
    python(imports + FORKING, OMP_NUM_THREADS="2")
