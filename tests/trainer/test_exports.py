"""The dtype of an export, and exports of earlier checkpoints."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file

from comparisons import assert_same_bits
from documents import random_documents, write_documents
from reference_model import load_export, weights_of
from saved_state import checkpoint, checkpoint_names, contents_of, read_state
from trainer_cli import (
    ADAPTER_FILE,
    MODEL_FILE,
    SMALL,
    placed,
    refusal,
    succeed,
    train,
    train_in_two_parts,
)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
BRIEF = {"seq_len": 16, "batch_size": 1, "steps": 2, "poison_memory": True}


def stored_in(dtype, problem, folder):
    model = copy.deepcopy(problem.model).to(DTYPES[dtype])
    model.save_pretrained(folder)
    return problem.flags | BRIEF | {"model": folder}, weights_of(model)


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2, "merge": True}], ids=["full", "merged"])
@pytest.mark.parametrize(
    ("source", "dtype"), [("bf16", "fp32"), ("fp16", "fp32"), ("fp32", "bf16")]
)
def test_an_export_keeps_the_sources_dtype(tied, tmp_path, device, source, dtype, lora):
    flags, start = stored_in(source, tied, tmp_path / "base")
    run = train(**flags | lora | {"device": device, "dtype": dtype, "steps": 0})
    assert load_export(run).dtype == DTYPES[source]
    config = json.loads((run.model_folder / "config.json").read_text())
    assert f"torch.{config['torch_dtype']}" == str(DTYPES[source])
    assert_same_bits(load_file(run.model_folder / "model.safetensors"), start)


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2, "merge": True}], ids=["full", "merged"])
@pytest.mark.parametrize(
    ("source", "dtype", "lr"),
    [("bf16", "fp32", 1e-5), ("bf16", "bf16", 1e-5), ("fp16", "fp32", 1e-6)],
)
def test_updates_below_half_an_ulp_survive_the_export(
    tied, tmp_path, device, source, dtype, lr, lora
):
    flags, start = stored_in(source, tied, tmp_path / "base")
    flags |= lora | {"device": device, "dtype": dtype, "lr": lr, "output": tmp_path / "run"}
    succeed(**flags)
    rounded = load_file(tmp_path / "run" / MODEL_FILE)
    succeed(**flags, export=2, export_dtype="fp32")
    exact = load_file(tmp_path / "run/exports/step-00000002" / MODEL_FILE)

    def update(weights):
        return torch.cat([(weights[key].double() - start[key].double()).flatten() for key in start])

    def share_kept(weights):
        return (update(weights) @ update(exact) / update(exact).square().sum()).item()

    assert share_kept({key: value.to(DTYPES[source]) for key, value in exact.items()}) < 0.5
    assert share_kept(rounded) == pytest.approx(1, abs=0.05)


def test_fp16_is_a_neighbour_of_each_weight_and_right_on_average(tied, tmp_path, device):
    model = copy.deepcopy(tied.model)
    name, weight = next(model.named_parameters())
    values = torch.tensor([0, -0.0, 1e-8, -3e-6, 6.1e-5, 0.1, -1.9999, 60001, 65504, -65519])
    rows = weight.detach().flatten()[: weight.numel() // 10 * 10].view(10, -1)
    rows.copy_(values[:, None])
    model.save_pretrained(tmp_path)
    changes = {"model": tmp_path, "device": device, "steps": 0, "export_dtype": "fp16"}
    exported = load_file(train(**tied.flags | BRIEF | changes).model_folder / "model.safetensors")
    got = exported[name].flatten()[: rows.numel()].view(10, -1).double()

    wanted = values.double().clamp(-65504, 65504)[:, None]
    ulp = 2 ** (wanted.abs().log2().floor().clamp(min=-14) - 10)
    assert ((got - wanted).abs() < ulp).all()
    assert ((got - wanted).mean(1, keepdim=True).abs() < 2 * ulp / got.shape[1] ** 0.5).all()
    assert (got.signbit() == wanted.signbit()).all()


def test_an_untrained_export_is_what_a_run_in_its_dtype_starts_from(device):
    flags = SMALL | {"device": device, "steps": 0}
    start = {key: value.bfloat16() for key, value in train(dtype="fp32", **flags).weights.items()}
    assert_same_bits(train(dtype="bf16", **flags).weights, start)


@pytest.mark.parametrize(
    ("dtype", "exported"), [("fp32", "bf16"), ("bf16", "bf16"), ("fp32", "fp16")]
)
def test_a_converted_export_is_the_same_on_any_number_of_ranks(
    tied, tmp_path, device, dtype, exported
):
    flags = tied.flags | BRIEF | {"dtype": dtype, "export_dtype": exported}
    run = train(tmp_path, **flags | {"device": device})
    assert load_export(run).dtype == DTYPES[exported]
    succeed(output=tmp_path, export=2, **flags | placed(device, 3))
    assert_same_bits(load_file(tmp_path / "exports/step-00000002" / MODEL_FILE), run.weights)


def test_a_kept_checkpoint_is_exported_and_the_run_left_as_it_is(output):
    before = contents_of(output)
    log = succeed(output=output, export=4, metrics=output / "metrics.jsonl", steps=6, **SMALL)
    assert f"wrote {output}/exports/step-00000004/model" in log
    assert {k: v for k, v in contents_of(output).items() if not k.startswith("exports/")} == before
    state = read_state(checkpoint(output, 4))
    for name, weight in load_file(output / "exports/step-00000004" / MODEL_FILE).items():
        assert torch.equal(weight.flatten(), state[f"weights/{name}"])

    assert "no checkpoint of step 2; it has 4, 6" in refusal(output=output, export=2, **SMALL)
    assert "--keep-best" in refusal(output=output, export="best", **SMALL)
    assert "--seed is 1, but" in refusal(output=output, export=4, seed=1, **SMALL)


@pytest.mark.parametrize(("ranks", "lora"), [(1, {"lora_rank": 4}), (2, {})], ids=["lora", "full"])
def test_the_best_checkpoint_outlasts_later_ones_and_a_resume(
    packed, tmp_path, device, ranks, lora
):
    """The documents are random, so learning them soon raises the validation loss."""
    flags = packed.flags | placed(device, ranks) | lora | {"batch_size": 1, "lr": 0.01}
    flags |= {"steps": 12, "validate_every": 1, "keep_best": True, "keep_checkpoints": 1}
    run = train_in_two_parts(10, **flags)
    output, losses = run.model_folder.parent, run.validation_losses
    best = min(losses, key=losses.__getitem__)
    assert best < 10
    assert checkpoint_names(output) == [checkpoint(output, step).name for step in (best, 12)]

    succeed(output=output, export="best", **flags)
    exported = load_file(
        output / f"exports/step-{best:08}" / (ADAPTER_FILE if lora else MODEL_FILE)
    )
    state = read_state(checkpoint(output, best))
    for name, weight in exported.items():
        assert torch.equal(
            weight.flatten(), state["weights/" + name.split("base_model.model.")[-1]]
        )

    other = write_documents(tmp_path / "other.bin", random_documents([9, 4]))
    message = refusal(output=output, resume=True, validation_data=other, **flags)
    assert "the best step so far was validated on" in message


def test_keeping_the_best_needs_validation_and_checkpoints(packed, tmp_path):
    flags = packed.flags | {"device": "cpu", "output": tmp_path, "keep_best": True}
    assert "needs validation" in refusal(validate_every=0, **flags)
    assert "needs checkpoints" in refusal(keep_checkpoints=0, **flags)
