"""A patched model under PyTorch's tracers and transforms, and with tensors that no kernel takes."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from hf_models import (
    assert_match,
    assert_trains_alike,
    gradients_of,
    make_batch,
    make_model,
    patched_twin,
    results,
)
from reference.models import assert_as_accurate, relative_error


def small_model(*args, **changes):
    """PyTorch's fused attention has no second or forward derivative."""
    return make_model(*args, num_hidden_layers=1, attn_implementation="eager", **changes)


def second_derivatives(model, batch):
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    first = torch.autograd.grad(model(**batch).loss, list(trained.values()), create_graph=True)
    second = torch.autograd.grad(sum(g.square().sum() for g in first), list(trained.values()))
    return dict(enumerate(first)) | dict(zip(trained, second, strict=True))


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("qwen3", {"tie_word_embeddings": True}, {}),
        ("llama", {"mlp_bias": True}, {"num_items_in_batch": 50}),
    ],
)
@pytest.mark.parametrize("way", ["train", "eval", "checkpointed", "partly frozen"])
def test_second_derivatives_match(device, family, changes, options, way):
    model, batch = small_model(family, device, **changes), make_batch(device) | options
    model.train(way != "eval")
    if way == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if way == "partly frozen":
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("k_proj" in name or "down_proj.weight" in name)
    assert_match(second_derivatives(patched_twin(model), batch), second_derivatives(model, batch))


def test_second_derivatives_under_autocast_are_as_accurate(device):
    model, batch = small_model("qwen3", device), make_batch(device)
    wanted = second_derivatives(model, batch)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = (second_derivatives(m, batch) for m in (patched_twin(model), model))
    assert_as_accurate(ours, theirs, wanted)


@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_batched_gradients_match(family):
    def gradients(model):
        loss, scales = model(**make_batch()).loss, torch.tensor([1.0, -2.0])
        return gradients_of(loss, model, grad_outputs=scales, is_grads_batched=True)

    model = small_model(family)
    assert_match(gradients(patched_twin(model)), gradients(model))


def per_sample_gradients(model, ids):
    def loss(weights, row):
        inputs = {"labels": row[None], "attention_mask": torch.zeros(1, 1, 19, 19)}
        return torch.func.functional_call(model, weights, row[None], inputs).loss

    return torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), ids)


def forward_derivative(model, ids):
    x = model.model.embed_tokens(ids)
    with forward_ad.dual_level():
        loss = model(inputs_embeds=forward_ad.make_dual(x, x.cos()), labels=ids).loss
        return {"tangent": forward_ad.unpack_dual(loss).tangent}


def with_other_weights(model, ids):
    weights = {name: p / 2 for name, p in model.named_parameters()}
    loss = torch.func.functional_call(model, weights, ids, {"labels": ids}).loss
    return gradients_of(loss, model)


@pytest.mark.parametrize("run", [per_sample_gradients, forward_derivative, with_other_weights])
def test_function_transforms_match(run):
    model, ids = small_model(), make_batch()["input_ids"]
    assert_match(run(patched_twin(model), ids), run(model, ids))


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, torch.zeros(1, 1, 19, 19), use_cache=False).logits


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda model, ids: torch.export.export(model, (ids,)).module(),
        lambda model, ids: torch.export.export(model, (ids,), strict=True).module(),
        torch.jit.trace,
    ],
    ids=["export", "strict export", "jit"],
)
def test_a_traced_model_needs_only_pytorch(trace):
    model, ids = Logits(small_model()).eval(), make_batch()["input_ids"]
    traced = trace(patched_twin(model), ids)
    assert "stepfuse::" not in str(getattr(traced, "inlined_graph", ""))
    assert "ops.stepfuse" not in traced.code
    assert relative_error(traced(ids.flip(1)), model(ids.flip(1))) < 1e-6


def test_the_model_itself_can_be_exported():
    model, ids = small_model(use_cache=False), make_batch()["input_ids"]
    exported = torch.export.export(patched_twin(model), (ids,), {"labels": ids}).module()
    assert relative_error(exported(ids, labels=ids).loss, model(ids, labels=ids).loss) < 1e-6


def test_float64_keeps_its_precision():
    model = make_model(dtype=torch.float64)
    assert_trains_alike(patched_twin(model), model, bound=1e-12)


def test_meta_tensors_give_the_same_shapes():
    model, ids = small_model("qwen3", "meta"), make_batch("meta")["input_ids"]
    batch = {"input_ids": ids, "labels": ids, "attention_mask": ids.new_zeros(1, 1, 19, 19)}
    got, wanted = results(patched_twin(model), batch), results(model, batch)
    assert {n: t.shape for n, t in got.items()} == {n: t.shape for n, t in wanted.items()}


@pytest.mark.parametrize("shape", [(0, 48), (48,), (1,) * 9 + (48,)])
@pytest.mark.parametrize("name", ["input_layernorm", "mlp"])
def test_layers_take_any_shape(name, shape):
    layer, x = make_model().model.layers[0].get_submodule(name), torch.randn(shape)
    torch.testing.assert_close(patched_twin(layer)(x), layer(x))


def test_a_norm_may_have_no_epsilon():
    norm, x = make_model(rms_norm_eps=0.0).model.norm, 1e-5 * torch.randn(3, 48)
    assert relative_error(patched_twin(norm)(x), norm(x)) < 1e-6
