"""Whatever another tool changes or watches, before or after `patch`, still has its effect."""

import functools

import accelerate
import pytest
import torch
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode
from transformers.activations import SiLUActivation
from transformers.loss import loss_utils
from transformers.models.qwen3 import modeling_qwen3
from transformers.utils import can_return_tuple

import stepfuse.hf
from hf_models import (
    assert_match,
    assert_trains_alike,
    doubled,
    graph_of,
    make_batch,
    make_model,
    patched_twin,
    results,
)
from reference.models import relative_error


def double_by_hook(module):
    module.register_forward_hook(lambda _, x, y: 2 * y)


def double_by_wrapper(module):
    forward = module.forward
    module.forward = functools.wraps(forward)(lambda x: 2 * forward(x))


@pytest.mark.parametrize("double", [double_by_hook, double_by_wrapper])
@pytest.mark.parametrize(
    "name", ["lm_head", "model.layers.0.self_attn.k_norm", "model.layers.0.mlp.act_fn"]
)
def test_a_module_that_does_more_is_not_bypassed(model, twin, name, double):
    for each in (model, twin):
        double(each.get_submodule(name))
    assert_trains_alike(twin, model)


def test_a_later_activation_and_loss_are_not_bypassed(model, twin):
    for each in (model, twin):
        each.model.layers[0].mlp.act_fn = torch.nn.GELU()
        each.loss_function = lambda logits, **_: logits.square().mean()
    assert_trains_alike(twin, model)


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (nn.Linear, "forward"),
        (nn.Linear, "__call__"),
        (SiLUActivation, "forward"),
        (nn.functional, "linear"),
        (nn.functional, "silu"),
        (nn.functional, "cross_entropy"),
        (loss_utils, "fixed_cross_entropy"),
        (modeling_qwen3.Qwen3RMSNorm, "forward"),
        (modeling_qwen3.Qwen3MLP, "forward"),
        (modeling_qwen3.Qwen3Attention, "forward"),
        (modeling_qwen3, "apply_rotary_pos_emb"),
        (modeling_qwen3, "rotate_half"),
        (modeling_qwen3, "eager_attention_forward"),
    ],
)
def test_code_replaced_for_every_model_is_run(monkeypatch, owner, name, patch_first):
    model = make_model(attn_implementation="eager", initializer_range=0.02)
    twin = patched_twin(model)
    fused = graph_of(twin)
    with monkeypatch.context() as tool:
        tool.setattr(owner, name, doubled(getattr(owner, name)))
        ours = twin if patch_first else patched_twin(model)
        assert_trains_alike(ours, model)
    assert graph_of(twin) == fused


def test_a_replacement_in_transformers_own_decorator_is_run(twin, monkeypatch):
    monkeypatch.setattr(type(twin), "forward", can_return_tuple(lambda self, x: (x,)))
    assert twin(5) == (5,)


def test_compiled_code_notices_a_replacement(monkeypatch):
    mlp, x = make_model().model.layers[0].mlp, torch.randn(3, 48)
    compiled = torch.compile(patched_twin(mlp), fullgraph=True, backend="eager")
    compiled(x)
    monkeypatch.setattr(SiLUActivation, "forward", lambda self, x: x.tanh())
    assert relative_error(compiled(x), mlp(x)) < 1e-6


@pytest.mark.filterwarnings("ignore:.*[Bb]ackward hook")
@pytest.mark.parametrize("everywhere", [False, True])
@pytest.mark.parametrize(
    "kind", ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"]
)
def test_hooks_see_the_same_modules_and_values(model, monkeypatch, kind, everywhere):
    monkeypatch.setattr(every_module, "_global_is_full_backward_hook", None)

    def seen_by_hooks(model):
        names, seen = {module: name for name, module in model.named_modules()}, {}

        def record(module, *values):
            value = values[-1][0] if isinstance(values[-1], tuple) and values[-1] else values[-1]
            if module in names and isinstance(value, torch.Tensor):
                seen[names[module]] = value.detach().clone()

        if everywhere:
            handles = [getattr(every_module, f"register_module_{kind}")(record)]
        else:
            handles = [getattr(module, f"register_{kind}")(record) for module in names]
        try:
            results(model, make_batch())
        finally:
            for handle in handles:
                handle.remove()
        return seen

    got, wanted = seen_by_hooks(patched_twin(model)), seen_by_hooks(model)
    assert "lm_head" in wanted
    assert_match(got, wanted)
    if "forward" in kind:
        assert list(got) == list(wanted)


def test_a_flop_counter_counts_the_same():
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            results(model, make_batch())
        return counter.get_total_flops()

    assert flops(patched_twin(make_model())) == flops(make_model())


def test_a_function_mode_is_obeyed_and_a_default_device_costs_no_fusion(model, twin):
    class Halving(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return result / 2 if function in (nn.functional.linear, torch.rsqrt) else result

    with Halving():
        got, wanted = results(twin, make_batch()), results(model, make_batch())
    assert_match(got, wanted)
    with torch.device("cpu"):
        assert "rsqrtbackward0" not in graph_of(twin)
        assert "nlllossbackward0" not in graph_of(twin)


@pytest.mark.parametrize("patch_first", [False, True])
def test_parametrizations_are_applied(patch_first):
    def parametrized(model):
        for module in list(model.modules()):
            if isinstance(module, nn.Linear | modeling_qwen3.Qwen3RMSNorm):
                parametrize.register_parametrization(module, "weight", nn.Tanh())
        return model

    ours = parametrized(patched_twin(make_model()) if patch_first else make_model())
    assert not stepfuse.hf.patch(ours).skipped
    assert_trains_alike(ours, parametrized(make_model()))


@pytest.mark.parametrize("patch_first", [False, True])
def test_offloaded_weights_are_fetched(device, patch_first):
    model, batch = make_model(device=device), make_batch(device)
    ours = patched_twin(make_model()) if patch_first else make_model()
    accelerate.cpu_offload(ours, torch.device(device))
    stepfuse.hf.patch(ours)
    assert relative_error(ours(**batch).loss, model(**batch).loss) < 1e-6


def test_a_tensor_subclass_runs_pytorchs_operators():
    model, x = make_model(attn_implementation="eager"), torch.randn(1, 5, 48)
    inputs = {"labels": torch.arange(5)[None], "attention_mask": torch.zeros(1, 1, 5, 5)}
    got = patched_twin(model)(inputs_embeds=TwoTensor(x, -x), **inputs).loss
    assert relative_error(got.b, model(inputs_embeds=-x, **inputs).loss) < 1e-6


@pytest.mark.parametrize("family", ["qwen3", "llama"])
@pytest.mark.parametrize("tables", ["uneven", "trained", "broadcast"])
def test_any_rotary_tables_are_used(family, tables):
    model = make_model(family)
    cos, sin = torch.randn(2, 1, 1 if tables == "broadcast" else 19, 32)
    model.cos = nn.Parameter(cos, requires_grad=tables == "trained")
    twin = patched_twin(model)
    for each in (model, twin):
        each.model.rotary_emb.register_forward_hook(lambda *_, cos=each.cos: (cos, sin))
    assert_trains_alike(twin, model)
