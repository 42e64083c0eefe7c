"""The example program. STEPFUSE_RUST_EXAMPLE names a prebuilt one, for machines with no cargo."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from cargo_runner import ROOT, SONAME, TARGET, cargo, library
from stepfuse import abi


@pytest.fixture(scope="module")
def binary():
    if prebuilt := os.environ.get("STEPFUSE_RUST_EXAMPLE"):
        return Path(prebuilt).resolve()
    cargo("build", ROOT / "examples/rust", "--locked", "--release")
    return TARGET / "release/stepfuse-example"


@pytest.fixture
def example(binary, tmp_path):
    """Runs it, with tmp_path as the first place to look for libraries."""
    (tmp_path / SONAME).symlink_to(library())
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))

    def run(*arguments, **settings):
        environment = os.environ | {"LD_LIBRARY_PATH": search_path} | settings
        return subprocess.run([binary, *arguments], env=environment, capture_output=True, text=True)

    return run


def losses(result):
    assert result.returncode == 0, result.stderr
    return [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]


def compile_library(path, source):
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return str(path)


def test_trains_on_the_cpu(example):
    first, *_, last = losses(example())
    assert last < first / 2


def test_trains_on_a_gpu_as_on_the_cpu(example, no_gpu):
    result = example("--gpu")
    if "stepfuse_context_create" in result.stderr:
        no_gpu(result.stderr.strip())
    # Both runs are fp32 from the same weights. Only the first steps of two such runs must agree.
    assert losses(result)[:2] == pytest.approx(losses(example())[:2], rel=1e-3)


def test_a_hidden_gpu_is_an_error_and_the_cpu_does_not_stand_in(example):
    result = example("--gpu", CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("error: stepfuse_context_create: ")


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
    assert losses(example(LD_PRELOAD=newer)) == losses(example())


def test_does_not_start_with_a_library_that_lacks_an_operator(example, tmp_path):
    kept = [name for name in abi.PROTOTYPES if name != "stepfuse_adamw"]
    (tmp_path / SONAME).unlink()
    source = "".join(f"void {name}() {{ __builtin_trap(); }}\n" for name in kept)
    compile_library(tmp_path / SONAME, source)
    result = example()
    assert result.returncode > 0
    assert "undefined symbol: stepfuse_adamw" in result.stderr
