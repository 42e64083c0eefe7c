"""Runs the examples and the docs' snippets. Each Python example checks that its loss falls."""

import json
import os
import re
import sys

import pytest

from installation import (
    LIBRARY,
    REPOSITORY,
    TRAINER,
    attempt,
    build_with_cmake,
    build_with_pkg_config,
    install,
    run,
)

EXAMPLES = REPOSITORY / "examples"
README = REPOSITORY / "README.md"
C_PAGE = REPOSITORY / "docs/c.md"


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.M | re.S)


def numbered(items):
    return [pytest.param(item, id=str(number)) for number, item in enumerate(items, 1)]


# A prebuilt library, trainer or PyTorch may need the caller's search paths.
VARIABLES = {
    "STEPFUSE_LIBRARY": str(LIBRARY.absolute()),
    "STEPFUSE_TRAIN": str(TRAINER.absolute()),
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(REPOSITORY / "bindings/python"), os.environ.get("PYTHONPATH")])
    ),
    "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
}


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return install(tmp_path_factory.mktemp("prefix"))


def test_c_example_builds_with_cmake(prefix, tmp_path):
    program = build_with_cmake(EXAMPLES / "c", prefix, tmp_path) / "train"
    first, last = re.findall(r"loss (\S+)", run(program, README, "5", cwd=tmp_path))
    assert float(last) < float(first)


def test_multi_gpu_example_on_two_cpu_ranks(tmp_path):
    command = [EXAMPLES / "multi_gpu/train.sh", README, "run", "--seq-len=32"]
    result = attempt(*command, cwd=tmp_path, DEVICE="cpu", RANKS="2", STEPS="10", **VARIABLES)
    assert result.returncode == 0, result.stdout + result.stderr
    steps = list(map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines()))
    assert [step["step"] for step in steps] == list(range(1, 11))
    assert steps[-1]["loss"] < steps[0]["loss"]
    assert (tmp_path / "run/model/model.safetensors").exists()


@pytest.mark.parametrize("folder", ["python", "pytorch", "huggingface"])
def test_python_examples(folder, tmp_path):
    scripts = sorted((EXAMPLES / folder).glob("*.py"))
    assert scripts
    for script in scripts:
        run(sys.executable, script, cwd=tmp_path, **VARIABLES)


def test_the_pages_have_snippets():
    assert snippets(C_PAGE, "c")
    assert snippets(README, "python")


@pytest.mark.parametrize("snippet", numbered(snippets(C_PAGE, "c")))
def test_c_snippet(snippet, prefix, tmp_path):
    source = tmp_path / "snippet.c"
    source.write_text(snippet)
    run(build_with_pkg_config(source, prefix, tmp_path), cwd=tmp_path)


@pytest.mark.parametrize("snippet", numbered(snippets(README, "python")))
def test_readme_python_snippet(snippet, tmp_path):
    script = tmp_path / "snippet.py"
    script.write_text(snippet)
    run(sys.executable, script, cwd=tmp_path, **VARIABLES)
