"""The headers and the library against the committed record."""

import ctypes
import os
import subprocess

import pytest

pytest.importorskip("pycparser", reason="needs pycparser: run `scripts/setup.sh abi`")

from abi import HEADER, RECORD, record
from abi.layout import mirror
from abi.model import Named
from abi.parser import parse
from built_library import LIBRARY, exported_symbols


@pytest.fixture(scope="module")
def api():
    return parse(HEADER)


@pytest.fixture(scope="module")
def facts(api):
    return record.describe(api, LIBRARY)


def test_nothing_recorded_has_changed(facts):
    breaks = record.breaks(record.read(RECORD), facts)
    assert not breaks, "\n".join(["These changes break compiled callers:", *breaks])


def test_every_addition_is_recorded(facts):
    additions = record.additions(record.read(RECORD), facts)
    assert not additions, "\n".join(["Run `make abi-record` to record:", *additions])


def test_exports_exactly_what_the_headers_declare(api):
    assert exported_symbols() == set(api.functions)


def test_umbrella_header_includes_every_other():
    text = HEADER.read_text()
    headers = [path.relative_to(HEADER.parent) for path in HEADER.parent.glob("*/*.h")]
    assert headers
    assert [header for header in headers if f'#include "{header}"' not in text] == []


def test_compiler_agrees_with_the_recorded_layouts(api):
    claims = []
    for name, struct in api.structs.items():
        if not struct.opaque:
            layout = mirror(api, Named(name))
            claims.append(f"sizeof({name}) == {ctypes.sizeof(layout)}")
            claims += [
                f"offsetof({name}, {field}) == {getattr(layout, field).offset}"
                for field in struct.fields
            ]
    result = subprocess.run(
        [os.environ.get("CC", "cc"), "-fsyntax-only", "-include", HEADER, "-x", "c", "-"],
        input="".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
