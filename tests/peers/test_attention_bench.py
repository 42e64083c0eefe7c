"""The attention benchmark, at its smallest."""

import pytest

import attention


@pytest.fixture
def run(monkeypatch, capsys):
    def main(*cases):
        flags = ["--device", "cpu", "--max-tokens", "4096", "--rounds", "1", "--cases", *cases]
        monkeypatch.setattr("sys.argv", ["attention.py", *flags])
        return attention.main(), capsys.readouterr().out

    return main


def test_a_case_is_set_beside_pytorch_or_beside_full_causal_attention(run):
    status, text = run("causal", "packed", "tiled")
    rows = [line.split("|")[1:-1] for line in text.splitlines() if "ward |" in line]
    assert status == 0
    assert [(row[0].strip(), *(bool(cell.strip()) for cell in row[4:])) for row in rows[::2]] == [
        ("causal", True, True, True, False),
        ("packed", True, False, False, True),
        ("tiled", True, True, True, False),
    ]


def test_a_wrong_result_is_not_timed(run, monkeypatch):
    right = attention.tiled_attention
    monkeypatch.setattr(attention, "tiled_attention", lambda *heads: right(*heads) * 1.05)
    status, text = run("tiled")
    assert status == 1
    assert "a result is wrong" in text
    assert "forward" not in text
