"""Skipping unsuitable records, working on several cores, and the function behind the command."""

import argparse
import json
import multiprocessing
import os

import pytest

import stepfuse.prepare
from preparing import PAIR, chat, json_lines, read_token_file
from stepfuse import _text_file
from stepfuse.prepare import Options, _batches, add_data_flags
from stepfuse.prepare._workers import ordered_map

RECORDS = [chat(f"Q{n}", "z" * n, id=n) if n % 4 else {"text": f"T{n}"} for n in range(60)]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(_batches, "_BATCH_ROWS", 4)


def test_the_file_and_the_report_do_not_depend_on_the_jobs(prepare):
    book = prepare.write("z " * 50, "book.txt")
    more = prepare.write([*RECORDS, {"unknown": 1}, chat("Q")], "more.jsonl")

    def run(jobs):
        prepare(RECORDS, book, more, "--max-length=70", "--skip-unsuitable", f"--jobs={jobs}")
        return prepare.output.read_bytes(), prepare.log

    assert run(1) == run(3)
    assert "read        91 chats\nread        31 texts" in prepare.log
    assert not multiprocessing.active_children()


def test_batches_after_the_first_go_to_other_processes():
    first, *later = ordered_map(lambda number: (number, os.getpid()), range(20), jobs=2)
    assert first == (0, os.getpid())
    assert [number for number, _ in later] == list(range(1, 20))
    assert os.getpid() not in {process for _, process in later}


def test_a_worker_that_dies_is_reported():
    with pytest.raises(Exception, match="a worker was killed"):
        list(ordered_map(lambda number: number and os._exit(1), range(9), jobs=2))


@pytest.mark.parametrize("jobs", [1, 3])
def test_the_first_fault_is_the_one_reported(prepare, jobs):
    unclosed = json.dumps([*RECORDS, chat("Q", 5), PAIR, {"a": 1}])[:-1]
    refusal = prepare.refusal(unclosed, f"--jobs={jobs}")
    assert 'data.jsonl:1: record 61: the "content" of message 2' in refusal
    assert refusal.endswith("give --skip-unsuitable.")


@pytest.mark.parametrize("chunk_size", [5, 1 << 16])
def test_unsuitable_records_are_skipped_whole_and_counted(prepare, chunk_size, monkeypatch):
    expected = prepare([PAIR] * 5)
    unsuitable = [
        json.dumps(chat("Q", "A", "Q", "\ufdd0")),
        '{"prompt": "Q", "completion": [',
        "Not JSON",
        '{\n  "text": "a",\n  "text": "b"\n}',
        '{"text": "cut o',
    ]
    monkeypatch.setattr(_text_file, "CHUNK_SIZE", chunk_size)
    data = "\n".join(json_lines([PAIR]) + each for each in unsuitable)
    assert prepare(data, "--skip-unsuitable") == expected
    log = prepare.log.replace(f"{prepare.folder}/", "")
    assert "read        5 chats" in log
    assert "skipped     5 unsuitable records; the first is data.jsonl:2\n" in log
    assert 'data.jsonl:8: the key "text" has two values' in log


def test_skipping_everything_says_why(prepare):
    refusal = prepare.refusal([{"a": 1}] * 3, "--skip-unsuitable")
    assert "nothing to train on" in refusal
    assert refusal.count('this one has "a"') == 1


def test_another_command_can_prepare_data_and_see_what_was_written(prepare):
    add_data_flags(parser := argparse.ArgumentParser())
    flags = parser.parse_args(["--columns=prompt=q", "--validation-fraction=0.25"])
    path = prepare.write([{"q": "Q" * n, "completion": "A"} for n in range(1, 5)])
    options = Options.from_flags(
        flags, inputs=[path], model=str(prepare.model), output=prepare.output
    )
    result = stepfuse.prepare.prepare(options)
    assert prepare.capsys.readouterr().out == ""
    training, validation = read_token_file(prepare.output)
    assert result.document_lengths().tolist() == [len(each.ids) for each in training + validation]
    assert (result.training.documents, result.validation.documents) == (3, 1)
    assert result.training.trained == sum(sum(each.trained) for each in training)
    [sample] = result.samples(1)
    assert "⟦A<end>⟧" in sample
