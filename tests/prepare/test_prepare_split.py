"""What is held out for validation."""

import pytest

from chat_models import THINKING
from preparing import chat
from stepfuse.prepare import _split


def texts(count):
    return [{"text": f"Record {number}"} for number in range(count)]


@pytest.mark.parametrize(
    ("records", "fraction", "held_out"),
    [
        (19, None, 0),
        (100, None, 5),
        (100, 0, 0),
        (100, 0.25, 25),
        (5, 0.01, 1),
        (5, 0.99, 4),
        (1, 0.9, 0),
    ],
)
def test_holds_out_an_exact_share_and_loses_nothing(prepare, records, fraction, held_out):
    everything = prepare(texts(records), "--validation-fraction=0")
    prepare(texts(records), *([] if fraction is None else ["--validation-fraction", fraction]))
    assert len(prepare.validation) == held_out
    assert sorted(prepare.training + prepare.validation, key=everything.index) == everything


def test_only_the_default_share_has_a_ceiling(prepare, monkeypatch):
    monkeypatch.setattr(_split, "DEFAULT_MAX_RECORDS", 3)
    assert len(prepare(texts(100))) == 97
    assert len(prepare(texts(100), "--validation-fraction=0.05")) == 95


def test_the_seed_picks_the_records(prepare):
    assert prepare(texts(100), "--seed=1") == prepare(texts(100), "--seed=1") != prepare(texts(100))


@pytest.mark.parametrize(
    ("distinct", "copies", "fraction", "held_out"),
    [(30, 3, None, 1), (100, 20, None, 5), (10, 50, None, 0), (10, 50, 0.01, 1), (1, 50, 0.5, 0)],
)
def test_no_copy_of_a_held_out_record_is_trained(prepare, distinct, copies, fraction, held_out):
    everything = prepare(texts(distinct) * copies, "--validation-fraction=0")
    prepare(texts(distinct) * copies, *(["--validation-fraction", fraction] if fraction else []))
    assert len(prepare.validation) == held_out
    assert prepare.training == [each for each in everything if each not in prepare.validation]
    dropped = f"{held_out * (copies - 1)} records with the same tokens" if held_out else "none"
    assert f"dropped     {dropped}" in prepare.log


def test_a_record_that_is_most_of_the_file_is_trained(prepare):
    prepare(texts(1) * 100 + texts(100), "--validation-fraction=0.2")
    assert prepare.training[:101] == [prepare.training[0]] * 101
    assert prepare.validation


def test_a_chats_documents_stay_together(preparer):
    prepare = preparer(THINKING)
    prepare([chat(f"{n}?", "A", "Q", "B") for n in range(20)], "--validation-fraction=0.5")
    questions = [prepare.mark(document).split("?")[0] for document in prepare.validation]
    assert len(questions) == 20
    assert questions[::2] == questions[1::2]


def test_a_long_text_file_gives_its_end(prepare):
    [start] = prepare("z" * 3999, name="book.txt")
    [end] = prepare.validation
    assert len(end.ids) == 200
    assert start.ids + end.ids == prepare.tokenizer.encode("z" * 3999 + "<end>")
