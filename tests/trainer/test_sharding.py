"""Several ranks against one: sharding must change where the work is done, and nothing else."""

import re

import pytest
import torch

from comparisons import (
    assert_follows,
    assert_gradients_match,
    assert_identical,
    assert_matches,
    first_gradients,
)
from reference_model import weights_of, write_token_file
from trainer_cli import (
    divided,
    placed,
    planned_bytes,
    read_metrics,
    succeed,
    summary_row,
    train,
)

GLOBAL_BATCH = 12
SHORT_RUN = {"seq_len": 16, "steps": 4, "poison_memory": True}
IGNORED = 0
QWEN3_8B = {"model": "qwen3-8b", "device": "cuda", "seq_len": 8192}


def split(solve, problem, device, ranks, grad_accum=1, **flags):
    """Trains on the same global batch however it is cut."""
    return solve(problem, **divided(GLOBAL_BATCH, device, ranks, grad_accum), **SHORT_RUN, **flags)


@pytest.mark.parametrize(
    ("problem", "ranks", "grad_accum", "keep_gathered"),
    [
        ("untied", 2, 1, "off"),
        ("tied", 2, 3, "on"),
        ("untied", 3, 4, "off"),
        ("tied", 3, 1, "off"),
        ("untied", 4, 1, "on"),
    ],
    indirect=["problem"],
)
def test_fp32_matches_one_rank(solve, problem, device, ranks, grad_accum, keep_gathered):
    run = split(solve, problem, device, ranks, grad_accum, keep_gathered=keep_gathered)
    assert_matches(run, split(solve, problem, device, ranks=1))


@pytest.mark.parametrize(
    ("ranks", "grad_accum", "reduction", "state"),
    [(2, 1, "fp32", "fp32"), (3, 2, "bf16", "fp32"), (4, 3, "fp32", "bf16")],
)
def test_bf16_follows_one_rank(solve, tied, device, ranks, grad_accum, reduction, state):
    dtypes = {"reduce_dtype": reduction, "optimizer_state": state, "grad_accum_dtype": state}
    run = split(solve, tied, device, ranks, grad_accum, dtype="bf16", **dtypes)
    exact = split(solve, tied, device, ranks=1)
    assert_follows(run, exact)


def test_random_weights_do_not_depend_on_the_rank_count(device):
    flags = {"model": "tiny", "dtype": "fp32", "steps": 0}
    alone, sharded = (train(**placed(device, n), **flags) for n in (1, 3))
    assert_identical(sharded, alone)


@pytest.mark.parametrize("stream", ["compute", "communication"])
def test_a_delayed_stream_changes_no_bit(solve, tied, device, stream):
    flags = {"dtype": "bf16", "deterministic": True}
    delayed = split(solve, tied, device, 2, 2, debug_delay=stream, **flags)
    assert_identical(delayed, split(solve, tied, device, 2, 2, **flags))


def test_a_delayed_stream_changes_no_bit_of_a_projection(tmp_path, device):
    """Local copies finish at once, so here no slow network can cover for a missing event."""

    def results(**flags):
        path = tmp_path / "metrics.jsonl"
        job = {"model": "tiny", "device": device, "project_ranks": 2, "deterministic": True}
        succeed(metrics=path, **job, **SHORT_RUN, **flags)
        steps = read_metrics(path)
        assert not any(step["skipped"] for step in steps)
        return [(step["loss"], step["grad_norm"]) for step in steps]

    assert results() == results(debug_delay="compute") == results(debug_delay="communication")


@pytest.mark.parametrize(
    ("kept", "ranks", "grad_accum"),
    [
        pytest.param((1, 7), 1, 1, id="one-batch"),
        pytest.param((1, 7), 1, 2, id="two-micro-batches"),
        pytest.param((1, 7), 2, 1, id="two-ranks"),
        pytest.param((0, 7), 2, 1, id="everything-ignored-on-one-rank"),
    ],
)
def test_the_loss_is_a_mean_over_kept_tokens_not_a_mean_of_means(
    tmp_path, untied, device, kept, ranks, grad_accum
):
    seq_len = 8
    targets = torch.full((2, seq_len), IGNORED)
    for row, count in enumerate(kept):
        targets[row, :count] = torch.arange(count) + 10 * (row + 1)
    tokens = torch.cat([torch.tensor([1]), targets.flatten()])
    logits = untied.model(tokens[:-1].view(2, seq_len), use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[1:], ignore_index=IGNORED)
    expected = torch.autograd.grad(loss, list(untied.model.parameters()))

    def solve_and_check_loss(problem, **changes):
        run = train(**problem.flags | changes)
        assert run.losses == pytest.approx([loss.item()], rel=1e-5)
        return run

    gradients = first_gradients(
        solve_and_check_loss,
        untied,
        data=write_token_file(tmp_path / "tokens.bin", tokens.tolist()),
        ignore_token=IGNORED,
        seq_len=seq_len,
        **divided(2, device, ranks, grad_accum),
    )
    assert_gradients_match(gradients, dict(zip(weights_of(untied.model), expected, strict=True)))


def test_a_step_with_everything_ignored_has_no_gradient(tmp_path, solve, untied, device):
    tokens = [1] + [IGNORED] * GLOBAL_BATCH * 16 + [1] * 3 * GLOBAL_BATCH * 16
    data = write_token_file(tmp_path / "tokens.bin", tokens)
    run = split(solve, untied, device, 2, data=data, ignore_token=IGNORED)
    assert (run.losses[0], run.grad_norms[0]) == (None, 0)
    assert min(run.losses[1:]) > 0


@pytest.mark.parametrize(("ranks", "dtype"), [(8, "bf16"), (9, "fp32")])
def test_gradients_are_summed_in_fp32_above_eight_ranks(ranks, dtype):
    flags = {"model": "tiny", "device": "cuda", "ranks": ranks, "dry_run": True}
    assert summary_row(succeed(**flags), "precision").endswith(f"reduction {dtype}")
    log = succeed(reduce_dtype="bf16", **flags)
    assert summary_row(log, "precision").endswith("reduction bf16")


def test_state_falls_as_one_over_the_rank_count():
    def state_gibibytes(ranks):
        log = succeed(dry_run=True, ranks=ranks, grad_accum=2, memory_budget="200GiB", **QWEN3_8B)
        rows = re.findall(r"([\d.]+) GiB +(?:weights|master|optimizer|gradient sums)", log)
        assert len(rows) == 4, log
        return sum(map(float, rows))

    whole = state_gibibytes(1)
    for ranks in (2, 3, 8):
        assert state_gibibytes(ranks) == pytest.approx(whole / ranks, abs=0.03)


def test_weights_stay_gathered_only_where_there_is_room():
    flags = QWEN3_8B | {"ranks": 8}
    kept = planned_bytes(keep_gathered="on", memory_budget="78GiB", **flags)
    regathered = planned_bytes(memory_budget="78GiB", **flags)
    assert regathered <= 50 * 2**30 < kept
    assert planned_bytes(keep_gathered="auto", memory_budget="78GiB", **flags) == kept

    tight = succeed(dry_run=True, keep_gathered="auto", memory_budget="50GiB", **flags)
    assert f"({regathered} bytes)" in summary_row(tight, "memory")
    assert summary_row(tight, "recompute").partition(";")[0] == "none"


def test_kept_norms_use_the_weights_that_were_gathered_again(device):
    flags = placed(device, 2) | {"model": "tiny", "dtype": "fp32", "keep_gathered": "off"}
    flags |= {"seq_len": 16, "batch_size": 2, "grad_accum": 2, "steps": 2}
    keeping = train(**flags)
    # The last block's weights are not gathered again, so it would show nothing.
    assert re.search(r"norms too: [234]", summary_row(keeping.log, "recompute"))
    assert_identical(keeping, train(recompute="none", **flags))
