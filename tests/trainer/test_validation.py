"""The validation loss against transformers, and its lack of effect on training."""

import pytest
import torch

from comparisons import BF16_ROUNDING, assert_identical
from documents import (
    Document,
    input_tokens,
    mean_loss,
    random_documents,
    write_documents,
)
from reference_model import STEPS, write_token_file
from trainer_cli import divided, placed, refusal, train, train_in_two_parts

FROZEN = {"device": "cpu", "seq_len": 16, "batch_size": 2, "steps": 1, "lr": 0}


def loss_of(problem, documents):
    return mean_loss(problem.model, documents).item()


@pytest.fixture(scope="module")
def expected(packed):
    """For --validate-every 4."""
    weights = {4: packed.train_in_pytorch(torch.float32, steps=4).weights}
    weights[STEPS] = packed.reference.weights
    return {
        step: mean_loss(packed.model_with(after), packed.validation).item()
        for step, after in weights.items()
    }


@pytest.mark.parametrize(
    ("ranks", "grad_accum", "keep_gathered"),
    [(1, 1, "off"), (1, 2, "off"), (2, 1, "off"), (2, 2, "on")],
)
def test_the_loss_after_the_update_matches_transformers(
    solve, packed, expected, device, ranks, grad_accum, keep_gathered
):
    flags = divided(4, device, ranks, grad_accum) | {"keep_gathered": keep_gathered}
    run = solve(packed, **flags, validate_every=4, poison_memory=True)
    assert run.validation_losses == pytest.approx(expected, rel=1e-5)
    assert run.losses == pytest.approx(packed.reference.losses, rel=1e-5)
    assert f"{run.validation_losses[STEPS]:.4f}" in run.log


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_loss_before_the_first_step_matches_transformers(solve, packed, device, ranks):
    flags = divided(4, device, ranks) | {"keep_gathered": "off"}
    run = solve(packed, **flags, validate_every=4, poison_memory=True)
    first, *later = run.metrics
    assert first["initial_val_loss"] == pytest.approx(loss_of(packed, packed.validation), rel=1e-5)
    assert f"step 0/{STEPS}  validation loss {first['initial_val_loss']:.4f}" in run.log
    assert not any("initial_val_loss" in step for step in later)


def test_a_rank_may_have_nothing_to_validate(tmp_path, untied):
    documents = random_documents([9, 4])
    held_out = write_documents(tmp_path / "held-out.bin", documents)
    changes = FROZEN | placed("cpu", 2) | {"validation_data": held_out, "poison_memory": True}
    run = train(**untied.flags | changes)
    assert run.validation_losses == {1: pytest.approx(loss_of(untied, documents), rel=1e-5)}


def test_validation_in_bf16_follows_fp32_and_changes_no_bit(solve, packed, expected, device):
    """bf16 state is rounded with noise, which validation must not use up."""
    flags = {"device": device, "dtype": "bf16", "optimizer_state": "bf16", "deterministic": True}
    validated = solve(packed, **flags, validate_every=4, poison_memory=True)
    assert validated.validation_losses == pytest.approx(expected, rel=BF16_ROUNDING / 4)
    plain = solve(packed, **flags, validate_every=0)
    assert plain.validation_losses == {}
    assert_identical(validated, plain)


@pytest.mark.parametrize("keep_gathered", ["off", "on"])
def test_validation_on_two_ranks_changes_no_bit(solve, packed, keep_gathered):
    flags = placed("cpu", 2) | {"batch_size": 2, "keep_gathered": keep_gathered}
    validated = solve(packed, **flags, validate_every=1)
    assert_identical(validated, solve(packed, **flags, validate_every=0))
    assert set(validated.step_tokens) == {input_tokens(packed.documents)}


def test_by_default_a_run_is_validated_ten_times(solve, packed):
    run = solve(packed, **FROZEN | {"seq_len": 128, "steps": 30}, validation_sequences=1)
    assert list(run.validation_losses) == list(range(3, 31, 3))


def test_data_with_no_validation_documents_has_no_such_loss(solve, tied):
    assert solve(tied, device="cpu").validation_losses == {}


@pytest.mark.parametrize("stop_after", [3, 4])
def test_a_resume_validates_as_the_straight_run(solve, packed, stop_after):
    flags = {"device": "cpu", "validate_every": 2}
    straight = solve(packed, **flags)
    resumed = train_in_two_parts(stop_after, **packed.flags | flags)
    assert_identical(resumed, straight)
    assert resumed.validation_losses == straight.validation_losses


@pytest.mark.parametrize("kind", ["text", "llm.c", "documents"])
@pytest.mark.parametrize("limit", [None, 3, 100])
def test_another_file_takes_the_place_of_the_validation_documents(tmp_path, packed, kind, limit):
    (whole,) = random_documents([5 * 16 + 1], trained_share=1, vocab=90)
    whole = Document([ord(" ") + id_ for id_ in whole.ids], whole.trained)
    sequences = [whole[first : first + 17] for first in range(0, 5 * 16, 16)]
    path = tmp_path / "held-out"
    if kind == "text":
        path.write_bytes(bytes(whole.ids))
    elif kind == "llm.c":
        write_token_file(path, whole.ids)
    else:
        write_documents(path, sequences[:2], sequences[2:])

    data = write_documents(tmp_path / "short.bin", sequences[:1], sequences[1:2])
    changes = {"data": data, "validation_data": path}
    changes |= {"validation_sequences": limit} if limit else {}
    run = train(**packed.flags | FROZEN | changes)
    assert run.validation_losses == {1: pytest.approx(loss_of(packed, sequences[:limit]), rel=1e-5)}


def test_unbroken_sequences_may_be_validated_on_packed_documents(tmp_path, untied, device):
    documents = random_documents([100, 2, 20, 60, 61])
    held_out = write_documents(tmp_path / "held-out.bin", documents)
    changes = {"device": device, "dtype": "bf16", "steps": 1, "lr": 0, "validation_data": held_out}
    run = train(**untied.flags | changes)
    loss = loss_of(untied, documents)
    assert run.validation_losses == {1: pytest.approx(loss, rel=BF16_ROUNDING / 4)}


def test_bad_validation_data_is_named_before_training(tmp_path, untied):
    flags = untied.flags | FROZEN | {"dry_run": True}
    assert "absent: No such file" in refusal(validation_data=tmp_path / "absent", **flags)

    foreign = write_documents(tmp_path / "foreign.bin", [Document([1, 70_000], [True, True])])
    message = refusal(validation_data=foreign, **flags)
    assert "foreign.bin" in message
    assert "70000" in message

    held_out = write_documents(tmp_path / "held-out.bin", random_documents([9]))
    assert "would overwrite" in refusal(validation_data=held_out, metrics=held_out, **flags)
