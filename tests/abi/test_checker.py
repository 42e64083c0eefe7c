"""The checker itself, on edits to a miniature library."""

import os
import subprocess

import pytest

pytest.importorskip("pycparser", reason="needs pycparser: run `scripts/setup.sh abi`")

from abi import record
from abi.parser import UnsupportedDeclarationError, parse

HEADER = """
#include <stddef.h>
#include <stdint.h>
#define STEPFUSE_VERSION_MINOR 1
#define STEPFUSE_MAX_RANK 8
typedef int64_t mode;
enum { FAST = 0, EXACT = 1 };
typedef struct view { void* data; int64_t shape[STEPFUSE_MAX_RANK]; } view;
typedef struct scalar { double value; } scalar;
typedef struct op_args { uint64_t struct_size; view x; scalar lr; double eps; mode how; } op_args;
int32_t op_init(op_args* args, size_t size);
int32_t op(const op_args* args, int32_t device);
"""

SOURCE = """
#include "api.h"
int32_t op_init(op_args* args, size_t size) {
  *args = (op_args){.struct_size = size, .lr = {0.5}, .eps = 1e-6};
  return 0;
}
"""


@pytest.fixture(scope="module")
def facts_after(tmp_path_factory):
    def build(old="", new=""):
        assert old in HEADER + SOURCE
        folder = tmp_path_factory.mktemp("library")
        (folder / "api.h").write_text(HEADER.replace(old, new))
        (folder / "api.c").write_text(SOURCE.replace(old, new))
        compile_library = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "api.c", "-o", "api.so"]
        subprocess.run(compile_library, cwd=folder, check=True)
        return record.describe(parse(folder / "api.h"), folder / "api.so")

    return build


@pytest.fixture(scope="module")
def recorded(facts_after):
    return facts_after()


def subjects(lines):
    return [line.partition(":")[0] for line in lines]


BREAKS = {
    "removed function": ("int32_t op(const op_args* args, int32_t device);", "", "function op"),
    "retyped parameter": ("int32_t device", "int64_t device", "function op"),
    "added parameter": ("int32_t device", "int32_t device, void* stream", "function op"),
    "dropped const": ("const op_args*", "op_args*", "function op"),
    "retyped result": ("int32_t op(", "void op(", "function op"),
    "moved field": ("double eps; mode how;", "mode how; double eps;", "field op_args.eps"),
    "inserted field": ("mode how;", "double beta; mode how;", "field op_args.how"),
    "retyped field of the same size": ("mode how;", "double how;", "field op_args.how"),
    "removed field": ("mode how;", "", "field op_args.how"),
    "grown fixed struct": ("} view;", "int64_t offset; } view;", "struct view"),
    "changed enum": ("EXACT = 1", "EXACT = 2", "enum mode.EXACT"),
    "removed enum": (", EXACT = 1", "", "enum mode.EXACT"),
    "changed typedef": ("int64_t mode", "uint64_t mode", "typedef mode"),
    "changed macro": ("MAX_RANK 8", "MAX_RANK 9", "macro STEPFUSE_MAX_RANK"),
    "changed default": (".eps = 1e-6", ".eps = 1e-5", "field op_args.eps"),
    "changed nested default": ("{0.5}", "{0.25}", "field op_args.lr"),
    "default no longer zero": (".eps =", ".how = EXACT, .eps =", "field op_args.how"),
}

ADDITIONS = {
    "function": ("int32_t op(", "void reset(void); int32_t op(", ["function reset"]),
    "last field": ("} op_args;", "double beta; } op_args;", ["field op_args.beta"]),
    "enum value": ("EXACT = 1", "EXACT = 1, UNSET = -1", ["enum mode.UNSET"]),
    "renamed parameter": ("int32_t device", "int32_t ordinal", []),
    "new version": ("VERSION_MINOR 1", "VERSION_MINOR 2", []),
}

REFUSALS = {
    "implicit enum value": ("EXACT = 1", "EXACT"),
    "bit-field": ("mode how;", "mode how : 1;"),
    "packing": ("typedef struct view", "#pragma pack(1)\ntypedef struct view"),
    "variadic function": ("int32_t device", "..."),
    "variable": ("int32_t op(", "extern int32_t count; int32_t op("),
}


@pytest.mark.parametrize(("old", "new", "subject"), BREAKS.values(), ids=BREAKS)
def test_catches_a_break(facts_after, recorded, old, new, subject):
    assert subject in subjects(record.breaks(recorded, facts_after(old, new)))


@pytest.mark.parametrize(("old", "new", "added"), ADDITIONS.values(), ids=ADDITIONS)
def test_allows_a_compatible_change(facts_after, recorded, old, new, added):
    current = facts_after(old, new)
    assert record.breaks(recorded, current) == []
    assert subjects(record.additions(recorded, current)) == added


@pytest.mark.parametrize(("old", "new"), REFUSALS.values(), ids=REFUSALS)
def test_refuses_what_it_cannot_record(facts_after, old, new):
    with pytest.raises(UnsupportedDeclarationError, match="expected"):
        facts_after(old, new)


def test_refuses_an_initializer_that_sets_the_wrong_size(facts_after):
    with pytest.raises(RuntimeError, match="op_init"):
        facts_after(".struct_size = size", ".struct_size = 8")


def test_record_survives_a_round_trip(recorded, tmp_path):
    record.write(tmp_path / "record.txt", recorded)
    assert record.read(tmp_path / "record.txt") == recorded
