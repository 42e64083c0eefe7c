"""Documents that share a sequence must train as if each were alone."""

from pathlib import Path

import pytest

from comparisons import (
    assert_as_close_as_pytorchs_bf16,
    assert_follows,
    assert_gpu_attention_is_fused,
    assert_identical,
    assert_matches,
    first_gradients,
)
from documents import (
    TRAINING_LENGTHS,
    Document,
    PackedProblem,
    input_tokens,
    mean_loss,
    random_documents,
    token_losses,
    write_documents,
)
from reference_model import SEQUENCES_PER_STEP, random_model
from trainer_cli import divided, placed, sequences_per_epoch, summary_row, train

# They fill a sequence of 64. The second is in the middle both by order and by length.
NEIGHBOURS = random_documents([36, 21, 10])
(STRANGER,) = random_documents([21], seed=1)
SEQ_LEN = 64


@pytest.fixture(params=["fp32", "bf16"])
def dtype(request):
    return str(request.param)


@pytest.fixture
def measure(untied, device, dtype):
    """Takes steps of one sequence each, in the file's order, and updates nothing."""
    flags = {"device": device, "dtype": dtype, "seq_len": SEQ_LEN, "batch_size": 1, "lr": 0}

    def run(documents, steps):
        data = write_documents(Path("tokens.bin"), documents)
        changes = {"data": data, "steps": steps, "poison_memory": True}
        return train(**untied.flags | flags | changes)

    return run


@pytest.mark.parametrize(
    ("ranks", "grad_accum", "recompute"),
    [(1, 1, "auto"), (1, 1, "all"), (1, 2, "mlp"), (1, 4, "none"), (2, 1, "auto"), (2, 2, "all")],
)
def test_fp32_matches_transformers_on_each_document_alone(
    solve, packed, device, ranks, grad_accum, recompute
):
    flags = divided(SEQUENCES_PER_STEP, device, ranks, grad_accum)
    run = solve(packed, **flags, recompute=recompute, poison_memory=True)
    assert sequences_per_epoch(run.log) == SEQUENCES_PER_STEP
    assert_matches(run, packed.reference)


@pytest.mark.parametrize("deterministic", [False, True], ids=["fast", "deterministic"])
@pytest.mark.parametrize(
    ("head_dim", "kv_heads", "seq_len", "batch_size", "lengths"),
    [
        pytest.param(64, 2, 128, 4, TRAINING_LENGTHS, id="mixed"),
        pytest.param(128, 1, 300, 2, [301, 130, 2, 129, 3, 33], id="across-tiles"),
        pytest.param(128, 2, 512, 1, [2, 40, 7, 61], id="mostly-padding"),
        pytest.param(64, 4, 128, 1, [2] * 100 + [15, 15], id="shortest"),
    ],
)
def test_every_bf16_gradient_is_about_as_close_as_pytorchs(
    tmp_path, solve, device, head_dim, kv_heads, seq_len, batch_size, lengths, deterministic
):
    if deterministic and device == "cpu":
        pytest.skip("the flag changes only cuDNN's attention")
    model = random_model(tied=False, head_dim=head_dim, num_key_value_heads=kv_heads)
    problem = PackedProblem(tmp_path, model, lengths)
    problem.reference = problem.train_in_pytorch(model.dtype, steps=1)

    def solve_and_check(problem, **changes):
        run = solve(problem, **changes)
        assert sequences_per_epoch(run.log) == batch_size
        assert_gpu_attention_is_fused(run, device)
        assert_follows(run, problem.reference)
        return run

    flags = {"device": device, "dtype": "bf16", "seq_len": seq_len, "batch_size": batch_size}
    flags |= {"validate_every": 0} | ({"deterministic": True} if deterministic else {})
    gradients = first_gradients(solve_and_check, problem, poison_memory=True, **flags)
    assert_as_close_as_pytorchs_bf16(gradients, problem)


def test_bf16_follows_fp32_and_recompute_changes_no_bit(solve, packed, device):
    """From one micro-batch to the next, the documents' number and bounds change."""
    flags = {"device": device, "dtype": "bf16", "deterministic": True}
    flags |= {"batch_size": 2, "grad_accum": 2}
    run = solve(packed, **flags)
    assert_follows(run, packed.reference)
    assert_identical(solve(packed, **flags, recompute="all", poison_memory=True), run)


@pytest.mark.parametrize("watched", [0, 2], ids=["before", "after"])
def test_changing_a_document_leaves_its_neighbours_token_losses_unchanged(
    measure, untied, device, dtype, watched
):
    """Each step trains on one of the neighbour's tokens, and the last trains on them all."""
    positions = range(1, len(NEIGHBOURS[watched].ids))
    choices = [*([position] for position in positions), positions]

    def losses_beside(middle):
        documents = [
            document.trained_at(*(choice if index == watched else []))
            for choice in choices
            for index, document in enumerate([NEIGHBOURS[0], middle, NEIGHBOURS[2]])
        ]
        run = measure(documents, len(choices))
        assert run.step_tokens == [SEQ_LEN] * len(choices)
        if dtype == "bf16":
            assert_gpu_attention_is_fused(run, device)
        return run.losses

    losses = losses_beside(NEIGHBOURS[1])
    assert losses_beside(STRANGER) == losses
    assert min(losses) > 0
    if dtype == "fp32":
        alone = token_losses(untied.model, NEIGHBOURS[watched].trained_at(*positions))
        expected = [*alone.tolist(), alone.mean().item()]
        assert sorted(losses) == pytest.approx(sorted(expected), rel=1e-5)


def test_the_same_change_within_one_document_does_show(measure):
    """The control for the test above."""
    before, middle, after = NEIGHBOURS
    joined = [
        Document(before.ids[:-1] + between.ids[:-1] + after.ids, [False] * 56 + [True] * 9)
        for between in (middle, middle, STRANGER)
    ]
    first, again, changed = measure(joined, 3).losses
    assert first == again != changed


@pytest.mark.parametrize(("ranks", "grad_accum"), [(1, 2), (2, 1)], ids=["micro-batch", "rank"])
def test_a_share_with_no_trained_token_adds_nothing(tmp_path, device, ranks, grad_accum):
    """Shuffling puts the untrained sequence now first and now last."""
    problem = PackedProblem(tmp_path, random_model(tied=True), lengths=[100, 90])
    problem.documents[0] = problem.documents[0].trained_at()
    data = write_documents(tmp_path / "half.bin", problem.documents)
    changes = {"data": data, "batch_size": 1, "grad_accum": grad_accum, "poison_memory": True}
    run = train(**problem.flags | changes | placed(device, ranks))
    assert_matches(run, problem.reference)


def test_a_step_with_no_trained_token_has_no_gradient(measure):
    """The only bit that is set in the second document is its first token's, which is ignored."""
    first, second, third = random_documents([65, 65, 65])
    run = measure([first, second.trained_at(0), third], 3)
    assert [loss is None for loss in run.losses] == [False, True, False]
    assert run.grad_norms[1] == 0
    assert not any(step["skipped"] for step in run.metrics)


def test_long_texts_are_cut_and_lose_no_target(tmp_path, untied):
    seq_len = 32
    documents = random_documents([33, 34, 65, 5, 110], trained_share=1)
    pieces = [
        document[first : first + seq_len + 1]
        for document in documents
        for first in range(0, len(document.ids) - 1, seq_len)
    ]
    data = write_documents(tmp_path / "tokens.bin", documents)
    changes = {"data": data, "device": "cpu", "seq_len": seq_len, "batch_size": 8, "steps": 1}
    run = train(**untied.flags | changes)
    assert sequences_per_epoch(run.log) == 8
    assert run.step_tokens == [input_tokens(documents)]
    assert run.losses == pytest.approx([mean_loss(untied.model, pieces).item()], rel=1e-5)
    assert "; 3 cut" in summary_row(run.log, "data")
