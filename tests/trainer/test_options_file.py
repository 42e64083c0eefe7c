"""Options from a TOML file."""

import re

import pytest

from comparisons import assert_identical
from trainer_cli import invoke, refusal, succeed, summary_row, train

OPTIONS = """\
# A short run.
model = "tiny"
device = 'cpu'
seq-len = 16  # either spelling
batch_size = 2
steps = 4
lr = 2.5e-3
seed = 1_000
no-shuffle = true
dry-run = false
"""
FLAGS = {"model": "tiny", "device": "cpu", "seq_len": 16, "batch_size": 2, "steps": 4}
FLAGS |= {"lr": 2.5e-3, "seed": 1000, "no_shuffle": True}


def saved(folder, text):
    path = folder / "run.toml"
    path.write_bytes(text.encode())
    return path


@pytest.mark.parametrize(
    "text", [OPTIONS, "\ufeff" + OPTIONS.replace("\n", "\r\n").rstrip()], ids=["unix", "windows"]
)
def test_a_file_gives_the_run_of_the_same_flags(tmp_path, text):
    run = train(config=saved(tmp_path, text))
    assert_identical(run, train(**FLAGS))


def test_the_command_line_wins_wherever_it_stands(tmp_path):
    log = succeed(steps=7, config=saved(tmp_path, OPTIONS), seq_len=8, dry_run=True)
    assert summary_row(log, "schedule").startswith("7 steps")
    assert "seq-len 8 x batch-size 2" in summary_row(log, "batch")


def test_epochs_on_the_command_line_win_over_steps_in_the_file(tmp_path):
    (tmp_path / "text").write_bytes(b"a" * (6 * 16 + 1))
    log = succeed(config=saved(tmp_path, OPTIONS), data=tmp_path / "text", epochs=3, dry_run=True)
    assert summary_row(log, "schedule").startswith("9 steps")


def test_paths_are_relative_to_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "options").mkdir()
    (tmp_path / "my text #1, é").write_bytes(b"a" * 100)
    saved(tmp_path / "options", OPTIONS + 'data = "my text #1, é"\noutput = "run"\n')
    monkeypatch.chdir(tmp_path)
    assert "100 bytes of text" in summary_row(succeed(config="options/run.toml"), "data")
    assert (tmp_path / "run/model/config.json").exists()


def test_a_string_may_hold_escapes(tmp_path):
    (tmp_path / 'é "x"').write_bytes(b"a" * 100)
    path = saved(tmp_path, OPTIONS + f'data = "{tmp_path}/\\u00e9 \\"x\\""\n')
    assert 'é "x": 100 bytes' in summary_row(succeed(config=path, dry_run=True), "data")


def test_an_empty_file_sets_nothing(tmp_path):
    log = succeed(config=saved(tmp_path, ""), dry_run=True, **FLAGS)
    assert summary_row(log, "schedule").startswith("4 steps")


def test_a_file_can_start_ranks_and_resume(tmp_path):
    straight = train(ranks=2, **FLAGS)
    parts = tmp_path / "parts"
    text = f"{OPTIONS}ranks = 2\noutput = '{parts}'\nmetrics = '{parts}/metrics.jsonl'\n"
    succeed(config=saved(tmp_path, text), stop_after=2)
    assert_identical(train(parts, config=saved(tmp_path, text + "resume = true\n")), straight)


def test_on_a_resume_the_file_wins_over_the_checkpoint(tmp_path):
    train(tmp_path / "run", save_every=2, **FLAGS | {"steps": 2})
    assert len(train(tmp_path / "run", config=saved(tmp_path, OPTIONS), resume=True).losses) == 4


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("learning-rate = 1e-3", "learning-rate"),
        ("[optimizer]\nlr = 1e-3", "optimizer"),
        ("seq-len = 0", "seq-len"),
        ("steps = 2.5", "steps"),
        ("steps = [1, 2]", "steps"),
        ("steps = 1\nsteps = 2", "steps"),
        ("seq-len = 8\nseq_len = 16", "seq"),
        ('dtype = "fp8"', "fp8"),
        ('no-shuffle = "perhaps"', "no-shuffle"),
        ('lr = "fast"', "lr"),
        ("lr = 0,001", "0,001|line 2"),
        ("no-shuffle", "no-shuffle"),
        ("steps: 3", "steps|line 2"),
        ('data = "unclosed', "unclosed|line 2"),
    ],
)
def test_a_mistake_is_refused_with_the_files_name(tmp_path, line, named):
    path = saved(tmp_path, f'model = "tiny"\n{line}\n')
    result = invoke(config=path, device="cpu", dry_run=True)
    assert result.returncode == 2, result.stdout + result.stderr
    assert str(path) in result.stderr
    assert re.search(named, result.stderr.replace(str(path), ""))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('data = "caf\xe9.txt"'.encode("cp1252"), "line 2 is not UTF-8 text"),
        ("# caf\xe9".encode("cp1252"), "line 2 is not UTF-8 text"),
        (b"a." * 30_000 + b"a = 1", "line 2 has more than 256 dots"),
    ],
    ids=["in-a-string", "in-a-comment", "deep-key"],
)
def test_a_line_that_the_parser_cannot_take_is_named(tmp_path, line, cause):
    (tmp_path / "run.toml").write_bytes(b'model = "tiny"\n' + line)
    assert f"run.toml, {cause}" in refusal(config=tmp_path / "run.toml")


def test_a_missing_file_is_named(tmp_path):
    assert "absent.toml" in refusal(config=tmp_path / "absent.toml", model="tiny")


def test_metrics_never_overwrite_the_file(tmp_path):
    path = saved(tmp_path, OPTIONS)
    assert "would overwrite" in refusal(config=path, metrics=path)
    assert path.read_text() == OPTIONS
