"""The example program and the manual's code run as written."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import stepfuse

ROOT = Path(__file__).parents[2]
SNIPPETS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)


def run_example(monkeypatch, *flags):
    monkeypatch.setattr("sys.argv", ["train.py", *flags])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(ROOT / "examples/python/train.py"), run_name="__main__")
    return ended.value.code


def test_the_example_learns(xp, monkeypatch):
    assert run_example(monkeypatch, *([] if xp is np else ["--gpu"])) == 0


def test_the_example_fails_if_nothing_is_learnt(monkeypatch):
    monkeypatch.setattr(stepfuse, "adamw", lambda *arrays, **options: None)
    assert run_example(monkeypatch) != 0


def test_the_manuals_code_runs(xp):
    names = {}
    for snippet in SNIPPETS:
        if xp is not np or "cupy" not in snippet:
            exec(snippet, names)
    assert np.isfinite(float(names["result"].loss))
