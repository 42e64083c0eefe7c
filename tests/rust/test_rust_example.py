"""What a Rust program, here the example, does when the loader gives it another library."""

import os
import subprocess

import pytest

from cargo_runner import ROOT, SONAME, example_program, run_program
from stepfuse import abi


@pytest.fixture
def example(tmp_path):
    """Runs one step, with tmp_path as the first place to look for libraries."""
    command = [example_program(), ROOT / "README.md", "1"]
    return lambda **settings: run_program(command, tmp_path, **settings)


def compile_library(path, source):
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return str(path)


@pytest.mark.parametrize(
    ("function", "value", "message"),
    [
        ("stepfuse_abi_major", 99, "has ABI 99, but this program needs ABI"),
        ("stepfuse_version", 7, "is version 0.0.7, but this program needs"),
    ],
)
def test_refuses_an_incompatible_library_at_start_up(example, tmp_path, function, value, message):
    override = compile_library(tmp_path / "override.so", f"int {function}() {{ return {value}; }}")
    result = example(LD_PRELOAD=override)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


def test_takes_a_newer_library(example, tmp_path):
    newer = compile_library(tmp_path / "newer.so", "int stepfuse_version() { return 990000; }")
    result = example(LD_PRELOAD=newer)
    assert (result.returncode, result.stdout) == (0, example().stdout)


def test_does_not_start_with_a_library_that_lacks_an_operator(example, tmp_path):
    kept = [name for name in abi.PROTOTYPES if name != "stepfuse_adamw"]
    source = "".join(f"void {name}() {{ __builtin_trap(); }}\n" for name in kept)
    compile_library(tmp_path / SONAME, source)
    result = example()
    assert result.returncode > 0
    assert "undefined symbol: stepfuse_adamw" in result.stderr
