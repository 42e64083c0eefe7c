"""A patched model computes what transformers does."""

import contextlib
import copy

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from hf_models import (
    FAMILIES,
    VOCAB,
    assert_match,
    assert_trains_alike,
    gradients_of,
    make_batch,
    make_model,
    operators_in,
    patched_twin,
    recorder,
    results,
)
from reference.models import assert_as_accurate, relative_error

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
SLIDING = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *[(family, {}) for family in FAMILIES],
        ("qwen3", {"tie_word_embeddings": True}),
        ("qwen3", {"attn_implementation": "eager"}),
        ("qwen2", SLIDING),
        ("llama", {"rope_parameters": LLAMA3_ROPE, "mlp_bias": True}),
    ],
)
def test_loss_and_every_gradient_match(device, family, changes):
    model, batch = make_model(family, device, **changes), make_batch(device)
    assert_trains_alike(patched_twin(model), model, batch)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_is_as_accurate_as_transformers(device, family, autocast):
    model, batch = make_model(family, device, torch.bfloat16), make_batch(device)
    exact = copy.deepcopy(model).float()
    wanted = results(exact, batch)
    if autocast:
        model = copy.deepcopy(exact)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        ours, theirs = results(patched_twin(model), batch), results(model, batch)
    assert ours["loss"].dtype == torch.float32
    assert relative_error(ours.pop("loss"), wanted.pop("loss")) < 2**-8
    assert all(gradient.dtype == theirs[name].dtype for name, gradient in ours.items())
    assert_as_accurate(ours, theirs, wanted)


@pytest.mark.parametrize("part", ["rms_norm", "swiglu", "rope", "loss"])
def test_each_part_can_be_left_out(model, batch, part):
    original = {"rms_norm": "rsqrt", "swiglu": "silu", "rope": "neg", "loss": "nllloss"}[part]
    assert f"{original}backward" not in operators_in(patched_twin(model)(**batch).loss)
    twin = patched_twin(model, **{part: False})
    assert f"{original}backward" in operators_in(twin(**batch).loss)
    assert_trains_alike(twin, model, batch)


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 50},
        {"num_items_in_batch": torch.tensor(50)},
        {"num_items_in_batch": torch.tensor([[50]])},  # as the Trainer gives a replica
        {"num_items_in_batch": torch.tensor(50.0, dtype=torch.float64)},
        {"labels": torch.arange(38, dtype=torch.uint8).view(2, 19), "ignore_index": 7},
        {"logits_to_keep": None},
        {"shift_labels": torch.arange(6).view(2, 3), "logits_to_keep": slice(2, 5)},
        {"shift_labels": torch.arange(4).view(2, 2), "logits_to_keep": [1, 5]},
        {"shift_labels": torch.arange(32).view(2, 16), "logits_to_keep": -3},
        {"shift_labels": torch.arange(38).view(2, 19)},
        {"shift_labels": torch.arange(38).view(2, 19), "ignore_index": 7},
        {"shift_labels": torch.arange(6).view(2, 3), "logits_to_keep": 3},
        {"shift_labels": torch.arange(4).view(2, 2), "logits_to_keep": torch.tensor([1, 5])},
        {"position_ids": torch.arange(38).view(2, 19) % 7},
    ],
)
def test_the_forward_options_keep_their_meaning(model, twin, batch, options):
    assert_trains_alike(twin, model, batch | options)


@pytest.mark.skipif(
    not hasattr(transformers.modeling_utils, "slice_logits_to_keep"),
    reason="needs transformers 5.21",
)
@pytest.mark.parametrize("kept", [[[1, 5], [0, 7]], [[i < n for i in range(19)] for n in (1, 3)]])
def test_each_sequence_may_keep_logits_of_its_own(model, twin, batch, kept):
    options = {"shift_labels": torch.arange(4), "logits_to_keep": torch.tensor(kept)}
    assert_trains_alike(twin, model, batch | options)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("label", [VOCAB, -1])
def test_a_label_out_of_range_raises_on_the_cpu(training, label):
    model, batch = make_model().train(training), make_batch()
    batch["labels"][0, 7] = label
    for each in (model, patched_twin(model)):
        with pytest.raises(IndexError):
            each(**batch)


def test_logits_may_be_changed_in_place_before_backward(model, twin, batch):
    def gradients(each):
        output = each.eval()(**batch)
        return gradients_of(output.loss + output.logits.div_(2).square().mean(), each)

    assert_match(gradients(twin), gradients(model))


def test_arguments_may_be_given_by_position(model, batch):
    arguments = batch["input_ids"], batch["attention_mask"], None, None, None, batch["labels"]
    assert relative_error(patched_twin(model)(*arguments).loss, model(*arguments).loss) < 1e-6


def test_a_resized_vocabulary_is_used(model, twin, batch):
    for each in (model, twin):
        torch.manual_seed(4)
        each.resize_token_embeddings(VOCAB + 5, mean_resizing=False)
    batch["labels"][0, 7] = VOCAB + 4
    assert_trains_alike(twin, model, batch)


@pytest.mark.parametrize("labelled", [False, True])
def test_a_cache_is_continued(labelled):
    model, ids = make_model().eval(), make_batch()["input_ids"]
    twin, cache = patched_twin(model), transformers.DynamicCache()
    for part in ids.split(12, dim=1):
        output = twin(part, labels=part if labelled else None, past_key_values=cache)
    assert output.past_key_values is cache
    assert relative_error(output.logits, model(ids).logits[:, 12:]) < 1e-5


def test_tuples_hidden_states_and_attentions_are_returned():
    model = make_model(attn_implementation="eager")
    batch = make_batch() | {"output_hidden_states": True, "output_attentions": True}
    twin, wanted = patched_twin(model), model(**batch)
    output = twin(**batch)
    assert relative_error(output.hidden_states[-2], wanted.hidden_states[-2]) < 1e-5
    assert relative_error(output.attentions[-1], wanted.attentions[-1]) < 1e-5
    as_tuple = twin(**batch, return_dict=False)
    assert isinstance(as_tuple, tuple)
    assert len(as_tuple) == len(wanted)
    assert as_tuple[0] == output.loss
    assert relative_error(as_tuple[1], wanted.logits) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}])
def test_generate_gives_the_same_tokens(device, family, options):
    model, batch = make_model(family, device).eval(), make_batch(device)
    prompt = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"].flip(1)}
    options = options | {"max_new_tokens": 8, "pad_token_id": 0, "disable_compile": True}
    wanted = model.generate(**prompt, **options)
    assert torch.equal(patched_twin(model).generate(**prompt, **options), wanted)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    model, batch = make_model(device=device), make_batch(device)
    twin = patched_twin(model)
    twin.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_alike(twin, model, batch)


def test_compiles_as_one_graph(device):
    model, batch = make_model(device=device, num_hidden_layers=1), make_batch(device)
    twin = patched_twin(model)
    twin.compile(fullgraph=True, backend="aot_eager")
    assert_match(results(twin, batch | {"use_cache": False}), results(model, batch))


def test_compiles_with_checkpoints_and_dynamic_shapes():
    model, batch = make_model(), make_batch() | {"use_cache": False}
    twin = patched_twin(model)
    twin.gradient_checkpointing_enable({"use_reentrant": False})
    twin.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    assert_trains_alike(twin, model, batch)


def test_qwen3s_head_norms_join_the_rotation(twin, batch):
    assert "qknormrope" in operators_in(twin(**batch).loss)


def test_compiling_keeps_every_fusion():
    graphs = []
    twin = patched_twin(make_model(num_hidden_layers=1))
    torch.compile(twin, fullgraph=True, backend=recorder(graphs))(**make_batch(), use_cache=False)
    called = {str(node.target) for node in graphs[0].graph.nodes}
    for name in ("rms_norm", "swiglu", "qk_norm_rope", "linear_cross_entropy"):
        assert f"stepfuse.{name}_forward.default" in called


def test_compiled_layers_share_one_graph():
    graphs = []
    twin = patched_twin(make_model(num_hidden_layers=3))
    backend = recorder(graphs)
    for layer in twin.model.layers:
        layer.compile(fullgraph=True, backend=backend)
    twin(**make_batch(), use_cache=False)
    assert len(graphs) == 1


def test_a_norm_weight_of_another_dtype_still_promotes():
    norm = make_model().model.norm
    x = torch.randn(3, 48, dtype=torch.bfloat16)
    assert_match({"y": patched_twin(norm)(x)}, {"y": norm(x)}, 0)


def test_the_mlp_does_not_keep_its_product_and_can_run_backward_twice(device):
    mlp = make_model(device=device).model.layers[0].mlp
    twin, x = patched_twin(mlp), torch.randn(2, 5, 48, device=device, requires_grad=True)
    output = twin(x)
    assert [t.shape for t in output.grad_fn.saved_tensors].count((2, 5, 104)) == 2  # gate and up
    total = output.sum()
    wanted = torch.autograd.grad(mlp(x).sum(), [x, *mlp.parameters()])
    for _ in range(2):
        got = torch.autograd.grad(total, [x, *twin.parameters()], retain_graph=True)
        assert_match(dict(enumerate(got)), dict(enumerate(wanted)))


@pytest.mark.parametrize("hooked", ["forward", "backward"])
@pytest.mark.parametrize("name", ["mlp.act_fn", "self_attn.q_norm"])
def test_a_checkpointed_layer_may_be_hooked_in_one_pass_only(model, twin, batch, name, hooked):
    twin.gradient_checkpointing_enable({"use_reentrant": False})
    watch = twin.model.layers[0].get_submodule(name).register_forward_hook
    with watch(lambda *_: None) if hooked == "forward" else contextlib.nullcontext():
        loss = twin(**batch).loss
    with watch(lambda *_: None) if hooked == "backward" else contextlib.nullcontext():
        loss.backward()
    got = {"loss": loss, **{name: p.grad for name, p in twin.named_parameters()}}
    assert_match(got, results(model, batch))


def test_a_checkpointed_mlp_may_be_watched_in_one_pass_only():
    mlp, x = make_model().model.layers[0].mlp, torch.randn(5, 48, requires_grad=True)
    with FlopCounterMode(display=False):
        output = checkpoint(patched_twin(mlp), x, use_reentrant=False)
    (got,), (wanted,) = (torch.autograd.grad(y.sum(), x) for y in (output, mlp(x)))
    assert relative_error(got, wanted) < 1e-5
