"""The order in which a token file's documents are taken."""

import math
import os

import pytest

from comparisons import assert_identical, assert_matches
from documents import input_tokens, mean_loss, random_documents, write_documents
from trainer_cli import (
    SMALL,
    divided,
    refusal,
    sequences_per_epoch,
    succeed,
    train,
    train_in_two_parts,
)

# Seven are longer than half a sequence, and the rest fit beside them.
DOCUMENTS = random_documents([18, 5, 19, 20, 3, 21, 7, 22, 2, 23, 24, 6, 4], trained_share=1)
SEQUENCES = 7
TARGETS = input_tokens(DOCUMENTS)


@pytest.fixture(scope="module")
def flags(tmp_path_factory, untied):
    data = write_documents(tmp_path_factory.mktemp("epochs") / "tokens.bin", DOCUMENTS)
    return {"model": untied.flags["model"], "data": data, "device": "cpu", "seq_len": 32}


def epochs_of(values):
    return [values[first : first + SEQUENCES] for first in range(0, len(values), SEQUENCES)]


def test_each_epoch_takes_every_document_once_in_a_new_order(untied, flags):
    """With no update, a loss tells which sequence a step took."""
    run = train(epochs=3, lr=0, **flags)
    assert sequences_per_epoch(run.log) == SEQUENCES
    first, second, third = epochs_of(run.losses)
    assert len(set(first)) == SEQUENCES
    assert sorted(first) == sorted(second) == sorted(third)
    assert first != second != third != first

    tokens = run.step_tokens[:SEQUENCES]
    assert sum(tokens) == TARGETS
    loss = sum(count * mean for count, mean in zip(tokens, first, strict=True)) / TARGETS
    assert loss == pytest.approx(mean_loss(untied.model, DOCUMENTS).item(), rel=1e-5)


def test_the_order_follows_the_seed_unless_nothing_is_shuffled(flags):
    def losses(**changes):
        return train(epochs=2, lr=0, **flags, **changes).losses

    assert losses(seed=1) == losses(seed=1) != losses(seed=2)
    in_order = losses(seed=1, no_shuffle=True)
    assert in_order == losses(seed=2, no_shuffle=True) == in_order[:SEQUENCES] * 2


@pytest.mark.parametrize(("ranks", "grad_accum"), [(1, 3), (2, 1), (3, 2)])
def test_the_order_does_not_depend_on_how_a_step_is_cut(solve, packed, flags, ranks, grad_accum):
    whole = solve(packed, **flags, batch_size=6, validate_every=0)
    run = solve(packed, **flags | divided(6, "cpu", ranks, grad_accum))
    assert_matches(run, whole)
    assert run.step_tokens == whole.step_tokens


def test_speed_counts_masked_tokens_but_not_padding(solve, packed):
    run = solve(packed, device="cpu")
    tokens = input_tokens(packed.documents)
    assert set(run.step_tokens) == {tokens}
    assert f" on {tokens * len(run.losses)} tokens " in run.log


@pytest.mark.parametrize(
    ("epochs", "batch_size", "grad_accum", "ranks"),
    [(1, 1, 1, 1), (2, 2, 1, 1), (1.5, 2, 1, 1), (0.01, 1, 1, 1), (10, 2, 3, 2)],
)
def test_epochs_set_the_steps(flags, epochs, batch_size, grad_accum, ranks):
    cut = {"batch_size": batch_size, "grad_accum": grad_accum, "ranks": ranks}
    steps = math.ceil(epochs * SEQUENCES / (batch_size * grad_accum * ranks))
    assert f"schedule   {steps} step" in succeed(dry_run=True, epochs=epochs, **flags, **cut)


def test_epochs_that_come_to_a_whole_step_are_not_rounded_up(text):
    """In floating point, 1.1 times 50 is a little over 55."""
    os.truncate(text, 50 * 8 + 1)
    assert "schedule   55 steps" in succeed(dry_run=True, epochs=1.1, data=text, **SMALL)


def test_epochs_that_mean_nothing_are_refused(flags):
    assert "excludes" in refusal(epochs=1, steps=5, **flags)
    assert "--epochs" in refusal(epochs=-1, **flags)
    assert "--epochs" in refusal(epochs=1, model="tiny", device="cpu")


@pytest.mark.parametrize("length", [{"steps": 7}, {"epochs": 2}], ids=["steps", "epochs"])
def test_a_resume_across_an_epochs_end_is_exact(tmp_path, flags, length):
    """The first epoch ends inside step 4."""
    flags = flags | {"batch_size": 2}
    straight = train(**flags, **length)
    assert len(straight.losses) == 7
    assert_identical(train_in_two_parts(3, **flags, **length), straight)

    parts = tmp_path / "remembered"
    succeed(output=parts, metrics=parts / "metrics.jsonl", stop_after=4, **flags, **length)
    assert_identical(train(parts, resume=True, **flags), straight)


def test_a_resume_can_add_epochs(tmp_path, flags):
    train(tmp_path, epochs=1, save_every=100, **flags)
    assert len(train(tmp_path, epochs=2, resume=True, **flags).losses) == 2 * SEQUENCES


def test_a_resume_on_other_documents_is_refused(tmp_path, flags):
    succeed(output=tmp_path, steps=4, stop_after=2, **flags)
    masked = [DOCUMENTS[0].trained_at(3), *DOCUMENTS[1:]]
    other = write_documents(tmp_path / "other.bin", masked)
    assert "--data is" in refusal(output=tmp_path, resume=True, **flags | {"data": other})
