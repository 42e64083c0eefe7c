"""A patched model with PEFT's adapters."""

import copy
from contextlib import nullcontext

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

import stepfuse.hf
from hf_models import (
    assert_match,
    assert_trains_alike,
    calls_of,
    make_batch,
    make_model,
    patched_twin,
    results,
    with_lora,
)
from reference.models import assert_as_accurate, relative_error
from stepfuse._operator import Operator
from stepfuse.hf import _adapted_layers, _int8_base, _lora

INT8_BOUND = 0.12  # for any one gradient. A wrong operand or a missing term gives 50% or more


def pair(family="qwen3", device="cpu", dtype=torch.float32, linear=None, **options):
    """A patched model with adapters, and the same one unpatched."""
    theirs = with_lora(make_model(family, dtype=dtype, pad_token_id=0), **options).to(device)
    return patched_twin(theirs, linear=linear), theirs


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, 14),
        ({"use_rslora": True, "rank_pattern": {"k_proj": 8}, "alpha_pattern": {"up_proj": 3}}, 14),
        ({"target_modules": ["q_proj", "v_proj"]}, 4),
        ({"target_modules": ["up_proj"], "modules_to_save": ["lm_head", "q_norm"]}, 2),
        ({"bias": "all"}, 14),
        ({"use_dora": True}, 0),
    ],
)
def test_trains_the_same(device, patch_first, options, fused):
    def fresh():
        return make_model(attention_bias=True)

    ours = (
        with_lora(patched_twin(fresh()), **options)
        if patch_first
        else patched_twin(with_lora(fresh(), **options))
    )
    assert_trains_alike(
        ours.to(device), with_lora(fresh(), **options).to(device), make_batch(device)
    )
    assert calls_of(ours)["lora"] == fused


@pytest.mark.parametrize(
    ("family", "layers"), [("phi3", 8), ("gemma2", 14), ("gpt_neox", 8), ("opt", 12)]
)
def test_other_families_are_fused_too(family, layers):
    changes = {"ffn_dim": 64, "word_embed_proj_dim": 48, "dropout": 0.0} if family == "opt" else {}
    theirs = with_lora(make_model(family, pad_token_id=0, head_dim=12, **changes))
    ours = patched_twin(theirs)
    assert_trains_alike(ours, theirs, bound=1e-4)
    assert calls_of(ours)["lora"] == layers


def test_an_adapter_on_the_head_is_fused_and_makes_the_logits():
    ours, theirs = pair(target_modules=["q_proj", "lm_head"])
    assert_trains_alike(ours, theirs)
    assert (calls_of(ours)["lora"], calls_of(ours)["loss"]) == (3, 0)


def test_the_report_names_the_layers_and_the_variants():
    report = stepfuse.hf.patch(with_lora(make_model(), target_modules=["up_proj"]))
    assert report.replaced["lora"] == [
        f"base_model.model.model.layers.{i}.mlp.up_proj" for i in (0, 1)
    ]
    report = stepfuse.hf.patch(with_lora(make_model(), use_dora=True))
    assert set(report.skipped.values()) == {"it is a variant of LoRA, such as DoRA"}


@pytest.mark.parametrize("linear", [None, "int8"])
@pytest.mark.parametrize("checkpoints", [None, "reentrant", "not reentrant"])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_dropout_and_checkpoints(device, linear, checkpoints, dropout):
    def seeded(model):
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": checkpoints == "reentrant"})
        torch.manual_seed(5)
        return results(model, make_batch(device))

    ours, theirs = pair(device=device, linear=linear, lora_dropout=dropout)
    assert_match(seeded(ours), seeded(theirs), INT8_BOUND if linear else 2e-5)
    assert calls_of(ours)["lora"] == (28 if checkpoints else 14)


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize(
    ("dtype", "fp32_adapters", "autocast"),
    [
        (torch.bfloat16, True, True),
        (torch.bfloat16, True, False),
        (torch.bfloat16, False, False),
        (torch.float32, True, True),
    ],
)
def test_bf16_is_as_accurate_as_peft(device, dtype, fp32_adapters, autocast, checkpoints):
    theirs = with_lora(make_model(dtype=torch.bfloat16)).to(device, torch.bfloat16)
    batch = make_batch(device)
    wanted = results(copy.deepcopy(theirs).float(), batch)
    for parameter in theirs.parameters():
        is_wide = fp32_adapters and parameter.requires_grad
        parameter.data = parameter.data.to(torch.float32 if is_wide else dtype)
    if checkpoints:
        theirs.gradient_checkpointing_enable({"use_reentrant": False})
    ours = patched_twin(theirs)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        got, peft_got = results(ours, batch), results(theirs, batch)
    assert calls_of(ours)["lora"] >= 14
    assert relative_error(got.pop("loss"), wanted.pop("loss")) < 2**-8
    assert all(gradient.dtype == peft_got[name].dtype for name, gradient in got.items())
    assert_as_accurate(got, peft_got, wanted)


@pytest.fixture
def launched(monkeypatch):
    """The names of the operators that run from now on."""
    names, run = [], Operator.run
    monkeypatch.setattr(Operator, "run", lambda self, *a: names.append(self.name) or run(self, *a))
    return names


def test_a_checkpoint_does_not_repeat_a_blocks_last_product(launched):
    ours, _ = pair()
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    results(ours, make_batch())
    assert launched.count("lora_linear_forward") == 2 * (7 + 6)


@pytest.mark.parametrize("linear", [None, "int8"])
def test_later_steps_of_other_lengths_match_too(device, linear):
    ours, theirs = pair("qwen2", device, linear=linear, target_modules=["q_proj", "up_proj"])
    for length in (19, 11, 19):
        assert_trains_alike(
            ours, theirs, make_batch(device, length), INT8_BOUND if linear else 2e-5
        )


@pytest.mark.parametrize("linear", [None, "int8"])
def test_held_and_recomputed_thin_results_give_the_same(linear, monkeypatch):
    ours, _ = pair(linear=linear)
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    held = {name: t.clone() for name, t in results(ours, make_batch()).items()}
    monkeypatch.setattr(_adapted_layers, "_HELD_BYTES", 0)
    ours.zero_grad()
    assert_match(results(ours, make_batch()), held, 0)


def test_a_retained_graph_gives_its_gradients_again():
    ours, _ = pair(linear="int8")
    loss, trained = (
        ours(**make_batch()).logits.sum(),
        [p for p in ours.parameters() if p.requires_grad],
    )
    first = torch.autograd.grad(loss, trained, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, trained), first, rtol=0, atol=0)


def test_an_adapter_that_changes_before_backward_is_refused():
    ours, _ = pair()
    loss = ours(**make_batch()).loss
    next(p for p in ours.parameters() if p.requires_grad).detach().mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


@pytest.mark.parametrize(
    "name", ["q_proj", "k_proj.base_layer", "v_proj.lora_A.default", "o_proj.lora_dropout.default"]
)
def test_a_hook_on_any_part_is_run(name):
    ours, theirs = pair()
    for model in (ours, theirs):
        attention = model.base_model.model.model.layers[0].self_attn
        attention.get_submodule(name).register_forward_hook(lambda _, x, y: 2 * y)
    assert_trains_alike(ours, theirs)


def test_adapters_may_first_be_met_inside_a_checkpoint(monkeypatch):
    monkeypatch.setattr(_lora, "_VERDICTS", {})
    ours = with_lora(patched_twin(make_model()))
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    assert_trains_alike(ours, with_lora(make_model()))


@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_checkpointed_layer_may_be_watched_in_one_pass_only(watched):
    ours, theirs = pair()
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    with FlopCounterMode(display=False) if watched == "forward" else nullcontext():
        loss = ours(**make_batch()).loss
    with FlopCounterMode(display=False) if watched == "backward" else nullcontext():
        loss.backward()
    got = {name: p.grad for name, p in ours.named_parameters() if p.requires_grad}
    assert_match(got | {"loss": loss}, results(theirs, make_batch()))


def test_a_default_device_costs_no_fusion():
    ours, theirs = pair()
    with torch.device("cpu"):
        assert_trains_alike(ours, theirs)
    assert calls_of(ours)["lora"] == 14


def test_a_changed_peft_is_left_to_run(monkeypatch):
    ours, theirs = pair()
    forward = peft.tuners.lora.Linear.forward
    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", lambda self, x: forward(self, x) / 2)
    assert_trains_alike(ours, theirs)
    assert calls_of(ours)["lora"] == 0


def test_second_derivatives_match():
    def second(model):
        model.set_attn_implementation("eager")
        trained = [p for p in model.parameters() if p.requires_grad]
        first = torch.autograd.grad(model(**make_batch()).loss, trained, create_graph=True)
        return dict(enumerate(torch.autograd.grad(sum(g.square().sum() for g in first), trained)))

    assert_match(*map(second, pair()), 1e-4)


def test_compiles_as_one_graph():
    ours, theirs = pair()
    torch.compiler.reset()
    ours.base_model.model.model.compile(fullgraph=True, backend="aot_eager")
    assert_trains_alike(ours, theirs, make_batch() | {"use_cache": False})


@pytest.mark.parametrize("linear", [None, "int8"])
def test_switching_disabling_and_merging_adapters(linear):
    def states(model):
        def logits():
            return model(make_batch()["input_ids"]).logits.detach()

        found = {"first": logits()}
        with model.disable_adapter():
            found["disabled"] = logits()
        torch.manual_seed(3)
        model.add_adapter(
            "other", peft.LoraConfig(target_modules=["v_proj", "up_proj"], init_lora_weights=False)
        )
        model.set_adapter("other")
        found["other"] = logits()
        model.base_model.set_adapter(["default", "other"])
        found["both"] = logits()
        model.set_adapter("default")
        model.merge_adapter()
        found["merged"] = logits()
        model.unmerge_adapter()
        found["unmerged"] = logits()
        return found | {"unloaded": model.merge_and_unload()(make_batch()["input_ids"]).logits}

    assert_match(*map(states, pair(linear=linear)), 0.06 if linear else 2e-5)


@pytest.mark.parametrize("linear", [None, "int8"])
def test_saves_what_peft_does(linear, tmp_path):
    saved = []
    for name, model in zip(("ours", "theirs"), pair(linear=linear), strict=True):
        results(model, make_batch())
        model.save_pretrained(tmp_path / name)
        saved.append(load_file(tmp_path / name / "adapter_model.safetensors"))
        saved[-1] |= model.merge_and_unload().state_dict()
    assert_match(*saved, 0)


# In a step of two blocks: the four inputs of each, and the gradients of its seven layers.
QUANTIZED_ACTIVATIONS = 2 * (4 + 7)


def test_an_int8_base_is_quantised_once(launched):
    ours, _ = pair(linear="int8")
    for _ in range(3):
        results(ours, make_batch())
    assert launched.count("int8_quantize") == 14 + 3 * QUANTIZED_ACTIVATIONS


def test_with_no_room_for_copies_the_results_are_the_same(launched, monkeypatch):
    wanted = results(pair(linear="int8")[0], make_batch())
    monkeypatch.setattr(_int8_base, "_has_room", lambda weight: False)
    launched.clear()
    assert_match(results(pair(linear="int8")[0], make_batch()), wanted, 0)
    assert launched.count("int8_quantize") > 14 + QUANTIZED_ACTIVATIONS


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.data.add_(0.05),
        lambda weight: weight.data[10:60].zero_(),
        lambda weight: weight.detach()[3:].mul_(2),
        lambda weight: setattr(weight, "data", weight.flip(0)),
    ],
    ids=["through data", "pruned", "in place", "replaced"],
)
def test_an_int8_base_follows_its_weights(change):
    (ours, theirs), (other, _) = pair(linear="int8"), pair(linear="int8")
    for model in (ours, other, other):
        results(model, make_batch())
    for model in (ours, theirs):
        change(model.base_model.model.model.layers[1].mlp.up_proj.base_layer.weight)
    assert_trains_alike(ours, patched_twin(theirs, linear="int8"), bound=0)


def test_on_an_int8_base_training_begins_from_the_model_with_adapters_disabled(device):
    ours, _ = pair(device=device, linear="int8", init_lora_weights=True)
    ids = make_batch(device)["input_ids"]
    with torch.no_grad(), ours.disable_adapter():
        reference = ours(ids).logits
    assert torch.equal(ours(ids).logits, reference)


@pytest.mark.parametrize("linear", ["int8", "int8-backward"])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj", "up_proj"]])
def test_int8_gradients_are_near_pefts(device, linear, targets):
    ours, theirs = pair("qwen2", device, linear=linear, target_modules=targets)
    assert_trains_alike(ours, theirs, make_batch(device), INT8_BOUND)
    assert calls_of(ours)["linear"] == 14
