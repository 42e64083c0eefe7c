"""--fp8, whose rounding the CPU back end shares with a GPU."""

import math

import pytest
import torch

from comparisons import assert_identical
from documents import random_documents, write_documents
from reference_model import random_model
from trainer_cli import FIXTURES, placed, refusal, train, train_in_two_parts


@pytest.fixture
def flags(device):
    text = FIXTURES / "checkpoint-v1/text"
    common = {"model": "tiny", "dtype": "bf16", "seq_len": 16, "batch_size": 2, "steps": 4}
    return common | {"data": text, "device": device, "deterministic": True}


def test_it_follows_bf16_and_exports_bf16(flags):
    plain, fp8 = train(**flags), train(fp8=True, **flags)
    assert "FP8" in fp8.log
    assert "FP8" not in plain.log
    assert fp8.losses != plain.losses
    assert fp8.losses == pytest.approx(plain.losses, rel=0.01)
    assert fp8.grad_norms == pytest.approx(plain.grad_norms, rel=0.1)
    assert {weight.dtype for weight in fp8.weights.values()} == {torch.bfloat16}


@pytest.mark.parametrize("recompute", ["mlp", "all"])
def test_recompute_and_resume_change_no_bit(flags, recompute):
    straight = train(fp8=True, **flags)
    options = {"recompute": recompute, "poison_memory": True}
    assert_identical(train_in_two_parts(2, fp8=True, **flags, **options), straight)


def test_ranks_quantise_as_micro_batches_do(tmp_path, flags, device):
    tokens = write_documents(
        tmp_path / "tokens", random_documents([5, 9, 17, 3, 12] * 8, vocab=256)
    )
    flags |= {"fp8": True, "data": tokens, "dtype": "fp32", "steps": 1}
    summed = train(grad_accum=2, **flags)
    sharded = train(**flags | placed(device, 2))
    assert sharded.losses == pytest.approx(summed.losses, rel=1e-5)
    assert sharded.grad_norms == pytest.approx(summed.grad_norms, rel=1e-5)


@pytest.mark.parametrize("outlier", [0, 1e6])
def test_zeros_and_an_outlier_give_no_nan(tmp_path, flags, outlier):
    model = random_model(tied=False)
    with torch.no_grad():
        # This also zeroes the inputs and gradients of the first block's products.
        for layer in model.model.layers[0].modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight.zero_()
        model.model.layers[1].mlp.up_proj.weight[0, 0] = outlier
    model.save_pretrained(tmp_path / "start")
    run = train(fp8=True, **flags | {"model": tmp_path / "start"})
    assert all(map(math.isfinite, run.losses + run.grad_norms))
    assert not any(step["skipped"] for step in run.metrics)
    assert all(weight.isfinite().all() for weight in run.weights.values())


def test_other_sizes_are_refused():
    assert "multiple of 16" in refusal(model="tiny", fp8=True, seq_len=7, batch_size=1)
