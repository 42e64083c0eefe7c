"""scripts/check_layers.py, on small trees."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/check_layers.py"
HEADERS = [
    "lib/core/a.h",
    "lib/cuda/a.h",
    "lib/ops/norm/a.h",
    "lib/ops/rope/a.h",
    "training/common/a.h",
    "training/model/a.h",
]


def check(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return subprocess.run(
        [sys.executable, SCRIPT, root], capture_output=True, text=True, check=False
    )


def check_include(root, source, include):
    return check(root, dict.fromkeys(HEADERS, "") | {source: f"// x\n#include {include}\n"})


@pytest.mark.parametrize(
    ("source", "include"),
    [
        ("lib/cuda/b.cu", '"core/a.h"'),
        ("lib/ops/norm/layer/b.cpp", '"ops/norm/a.h"'),
        ("lib/ops/rope/b.cpp", '"ops/norm/a.h"'),
        ("training/model/b.cpp", '"common/a.h"'),
        ("training/common/b.cpp", "<cuda/atomic>"),
    ],
)
def test_passes_what_the_table_allows(tmp_path, source, include):
    result = check_include(tmp_path, source, include)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("source", "include", "target"),
    [
        ("lib/core/b.h", '"cuda/a.h"', "lib/cuda/a.h"),
        ("lib/ops/norm/b.cuh", '"../rope/a.h"', "lib/ops/rope/a.h"),
        ("training/common/b.cpp", '"model/a.h"', "training/model/a.h"),
        ("training/cli/b.cpp", '"core/a.h"', "lib/core/a.h"),
        ("bench/b.cpp", "<core/a.h>", "lib/core/a.h"),
        ("bindings/b.c", '"lib/core/a.h"', "lib/core/a.h"),
        ("examples/b.c", '"../lib/core/a.h"', "lib/core/a.h"),
    ],
)
def test_names_the_file_line_and_rule(tmp_path, source, include, target):
    result = check_include(tmp_path, source, include)
    assert result.returncode == 1
    rule = f"{Path(source).parent} may include only"
    assert result.stderr.startswith(f"{source}:2: includes {target}, but {rule}")


def test_refuses_a_folder_that_the_table_lacks(tmp_path):
    result = check(tmp_path, {"lib/ops/common/a.h": ""})
    assert result.returncode == 1
    assert result.stderr.startswith("lib/ops/common/a.h: its folder is not in the table")


def test_refuses_a_tree_with_no_sources(tmp_path):
    result = check(tmp_path, {})
    assert result.returncode == 2
    assert "has no sources" in result.stderr
