"""LoRA against PEFT, and against itself where a flag must change nothing."""

import copy
import json
from dataclasses import replace
from functools import cache

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from comparisons import assert_follows, assert_identical, assert_matches, assert_same_bits
from documents import mean_loss
from reference.models import relative_error
from reference_model import (
    SEQUENCES_PER_STEP,
    STEPS,
    Problem,
    load_export,
    random_model,
    weights_of,
)
from trainer_cli import (
    SMALL,
    divided,
    placed,
    planned_bytes,
    succeed,
    summary_row,
    train,
    train_in_two_parts,
)

LORA = {"lora_rank": 6, "lora_alpha": 9}
# Shorter, for tests that need no reference.
BRIEF = LORA | {"steps": 3, "seq_len": 32, "deterministic": True}


def in_peft(problem, run, **options):
    return PeftModel.from_pretrained(copy.deepcopy(problem.model), run.adapter_folder, **options)


def as_saved(weights):
    return {name.replace(".default.", "."): weight for name, weight in weights.items()}


@pytest.fixture(scope="session")
def problems(tmp_path_factory, untied, tied, packed, varied):
    others = {
        family: Problem(tmp_path_factory.mktemp(family), random_model(is_tied, family))
        for family, is_tied in (("qwen2", False), ("llama", True))
    }
    others |= {family: varied(family) for family in ("mistral", "gemma3_text", "smollm3")}
    return {"untied": untied, "tied": tied, "packed": packed} | others


@pytest.fixture(scope="session")
def peft_run(solve):
    """What PEFT makes of the adapters that the trainer starts with."""

    @cache
    def run(problem, targets):
        start = solve(problem, device="cpu", steps=0, lora_targets=targets, **LORA)
        adapted = copy.copy(problem)
        adapted.model = in_peft(problem, start, is_trainable=True)
        result = adapted.train_in_pytorch(torch.float32)
        return replace(result, weights=as_saved(result.weights))

    return run


def test_adapters_start_as_pefts_do(solve, untied, device):
    ours = solve(untied, device=device, steps=0, **LORA).weights
    config = LoraConfig(r=LORA["lora_rank"], target_modules="all-linear")
    theirs = as_saved(weights_of(get_peft_model(copy.deepcopy(untied.model), config)))
    assert {name: ours[name].shape for name in ours} == {n: theirs[n].shape for n in theirs}
    for name, weight in theirs.items():
        for statistic, tolerance in ((torch.min, 0.05), (torch.max, 0.05), (torch.std, 0.15)):
            torch.testing.assert_close(
                statistic(ours[name]), statistic(weight), rtol=tolerance, atol=0
            )


@pytest.mark.parametrize(
    ("name", "targets", "ranks", "grad_accum"),
    [
        ("untied", "all-linear", 1, 1),
        ("untied", "all-linear", 4, 1),
        ("tied", "q_proj,v_proj", 1, 2),
        ("tied", "q_proj,v_proj", 2, 1),
        ("qwen2", "all-linear", 2, 2),
        ("qwen2", "k_proj,up_proj", 1, 1),
        ("llama", "all-linear", 1, 4),
        ("llama", "down_proj", 2, 1),
        ("mistral", "all-linear", 1, 1),
        ("gemma3_text", "all-linear", 2, 2),
        ("smollm3", "q_proj,v_proj", 1, 1),
        ("packed", "all-linear", 1, 1),
        ("packed", "all-linear", 2, 2),
    ],
)
def test_fp32_matches_peft(solve, problems, peft_run, device, name, targets, ranks, grad_accum):
    flags = divided(SEQUENCES_PER_STEP, device, ranks, grad_accum) | LORA
    run = solve(problems[name], lora_targets=targets, poison_memory=True, **flags)
    assert_matches(run, peft_run(problems[name], targets))


@pytest.mark.parametrize("ranks", [1, 2])
def test_peft_reproduces_the_validation_loss_from_the_adapter(solve, packed, device, ranks):
    run = solve(packed, **divided(SEQUENCES_PER_STEP, device, ranks), **LORA)
    loaded = AutoPeftModelForCausalLM.from_pretrained(run.adapter_folder)
    expected = mean_loss(loaded, packed.validation).item()
    assert run.validation_losses[STEPS] == pytest.approx(expected, rel=1e-5)
    assert expected < 0.99 * mean_loss(packed.model, packed.validation)
    assert not run.model_folder.exists()


def test_the_adapter_has_the_tokenizer_and_finds_its_base_from_anywhere(
    model_folder, tmp_path, monkeypatch
):
    words = Tokenizer(models.WordLevel({"?": 0, "hello": 1}, unk_token="?"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(model_folder)
    monkeypatch.chdir(tmp_path)
    succeed(**SMALL | {"model": "model"}, output="run", steps=0, lora_rank=2, lora_alpha=0.5)
    monkeypatch.chdir(tmp_path / "run")
    assert AutoTokenizer.from_pretrained("adapter").convert_tokens_to_ids("hello") == 1
    config = AutoPeftModelForCausalLM.from_pretrained("adapter").peft_config["default"]
    assert (config.r, config.lora_alpha) == (2, 0.5)


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        ("untied", 1, {}),
        ("tied", 3, {"lora_targets": "v_proj,gate_proj"}),
        ("qwen2", 2, {"int8": True}),
        ("llama", 1, {"int8": True, "dtype": "bf16"}),
        ("gemma3_text", 2, {"int8": True, "recompute": "all"}),
        # The step then has too little room for a whole matrix.
        ("untied", 1, {"seq_len": 2, "batch_size": 1, "grad_accum": 2}),
    ],
    ids=str,
)
def test_the_merged_model_is_pefts_merge_of_the_original(
    solve, problems, device, name, ranks, flags
):
    problem = problems[name]
    flags = BRIEF | placed(device, ranks) | {"poison_memory": True} | flags
    run = solve(problem, merge=True, **flags)
    exact = weights_of(in_peft(problem, run).merge_and_unload().requires_grad_())
    merged = weights_of(load_export(run))
    for key, original in weights_of(problem.model).items():
        assert merged[key].dtype == original.dtype
        if torch.equal(exact[key], original):
            assert torch.equal(merged[key], original), key
        else:
            assert relative_error(original, exact[key]) > 1e-3
            half_an_ulp = torch.finfo(original.dtype).eps / 2
            torch.testing.assert_close(merged[key], exact[key], rtol=half_an_ulp, atol=3e-8)
    assert run.metrics[0]["peak_bytes"] == planned_bytes(**problem.flags | flags)


def test_a_presets_base_is_what_no_steps_write(tmp_path, text, device):
    flags = SMALL | {"device": device, "dtype": "fp32", "seed": 5}
    run = train(tmp_path / "run", data=text, steps=3, **flags, **LORA)
    assert "--model tiny --seed 5 --steps 0" in run.log
    config = json.loads((run.adapter_folder / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] is None
    base = AutoModelForCausalLM.from_pretrained(train(steps=0, **flags).model_folder)

    succeed(
        model="tiny", device=device, data=text, output=tmp_path / "run", resume=True, merge=True
    )
    expected = PeftModel.from_pretrained(base, run.adapter_folder).merge_and_unload().state_dict()
    merged = load_file(run.model_folder / "model.safetensors")
    torch.testing.assert_close(merged, dict(expected), rtol=0, atol=3e-8)


@pytest.mark.parametrize(("ranks", "grad_accum"), [(1, 1), (2, 2)])
def test_bf16_follows_fp32(solve, untied, peft_run, device, ranks, grad_accum):
    flags = divided(SEQUENCES_PER_STEP, device, ranks, grad_accum) | LORA
    run = solve(untied, dtype="bf16", poison_memory=True, **flags)
    assert_follows(run, peft_run(untied, "all-linear"))
    assert {weight.dtype for weight in run.weights.values()} == {torch.float32}


@pytest.mark.parametrize(
    ("name", "targets", "dtype", "ranks", "grad_accum"),
    [
        ("untied", "all-linear", "bf16", 1, 1),
        ("tied", "q_proj,v_proj", "fp32", 1, 2),
        ("qwen2", "all-linear", "fp32", 2, 1),
        ("gemma3_text", "all-linear", "bf16", 1, 1),
        ("smollm3", "q_proj,v_proj", "fp32", 1, 1),
        ("packed", "all-linear", "bf16", 2, 2),
    ],
)
def test_an_int8_base_follows_peft(
    solve, problems, peft_run, device, name, targets, dtype, ranks, grad_accum
):
    flags = divided(SEQUENCES_PER_STEP, device, ranks, grad_accum) | LORA | {"dtype": dtype}
    run = solve(problems[name], int8=True, lora_targets=targets, poison_memory=True, **flags)
    exact = peft_run(problems[name], targets)
    assert "INT8 base" in summary_row(run.log, "model")
    assert run.losses != pytest.approx(exact.losses, rel=1e-5)
    assert run.losses == pytest.approx(exact.losses, rel=0.002)
    assert run.grad_norms == pytest.approx(exact.grad_norms, rel=0.03)


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_int8_base_is_the_same_on_any_number_of_ranks(solve, untied, device, ranks):
    """One weight's code that differed would show in the first loss."""
    flags = BRIEF | {"int8": True, "batch_size": 1, "steps": 1, "poison_memory": True}
    summed = solve(untied, device=device, grad_accum=ranks, **flags)
    sharded = solve(untied, **placed(device, ranks), **flags)
    assert "are kept" in summary_row(summed.log, "transposes")
    assert "each backward pass" in summary_row(sharded.log, "transposes")
    assert sharded.losses == pytest.approx(summed.losses, rel=1e-6)
    assert sharded.grad_norms == pytest.approx(summed.grad_norms, rel=1e-5)


def test_an_int8_base_saves_a_byte_for_each_weight_on_every_rank():
    flags = {"model": "qwen3-8b", "device": "cuda", "seq_len": 128, "memory_budget": "78GiB"}
    flags |= {"lora_rank": 16, "ranks": 4}
    block_matrices = 36 * 4096 * (6144 + 4096 + 3 * 12288)
    saved = planned_bytes(**flags) - planned_bytes(int8=True, **flags)
    # More than in its shards, since the blocks that it gathers are INT8 too.
    assert saved > block_matrices / 4


@pytest.mark.parametrize("recompute", ["none", "mlp", "all", "attention"])
@pytest.mark.parametrize(
    "flags",
    [{"lora_targets": "q_proj,v_proj"}, {"dtype": "bf16"}, {"dtype": "bf16", "int8": True}],
    ids=["fp32", "bf16", "int8"],
)
def test_recompute_and_poisoned_memory_change_no_bit(solve, tied, device, flags, recompute):
    flags = BRIEF | {"device": device} | flags
    run = solve(tied, recompute=recompute, poison_memory=True, **flags)
    assert recompute == "none" or f"{recompute}: 2" in summary_row(run.log, "recompute")
    assert_identical(run, solve(tied, **flags))


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, {}),
        (2, {"dtype": "bf16", "keep_gathered": "on"}),
        (1, {"dtype": "bf16", "int8": True}),
        (2, {"int8": True, "grad_accum": 2}),
    ],
    ids=str,
)
def test_a_resume_changes_no_bit(tied, device, ranks, flags):
    flags = tied.flags | BRIEF | placed(device, ranks) | {"merge": True} | flags
    straight, resumed = train(**flags), train_in_two_parts(2, poison_memory=True, **flags)
    assert_identical(resumed, straight)
    assert_same_bits(weights_of(load_export(resumed)), weights_of(load_export(straight)))


@pytest.mark.parametrize(("before", "after"), [(1, 2), (4, 1)])
def test_a_resume_on_other_ranks_matches_peft(tmp_path, untied, peft_run, device, before, after):
    metrics = tmp_path / "metrics.jsonl"
    flags = untied.flags | divided(SEQUENCES_PER_STEP, device, before) | LORA
    succeed(output=tmp_path, metrics=metrics, stop_after=3, **flags)
    flags = untied.flags | divided(SEQUENCES_PER_STEP, device, after)
    assert_matches(train(tmp_path, resume=True, **flags), peft_run(untied, "all-linear"))
