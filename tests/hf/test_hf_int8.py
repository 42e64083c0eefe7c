"""A patched model whose blocks' linear layers run in INT8."""

import copy

import accelerate
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import stepfuse.hf
from hf_models import (
    FAMILIES,
    assert_match,
    assert_trains_alike,
    graph_of,
    make_batch,
    make_model,
    patched_twin,
    recorder,
    results,
    through_pickle,
)
from stepfuse import InvalidArgumentError, UnsupportedError

# For any one gradient. A wrong operand or a missing term gives 50% or more.
BOUNDS = {"int8": 0.1, "int8-backward": 0.04}

both_modes = pytest.mark.parametrize("linear", BOUNDS)


def wide_model(*args, **changes):
    """Its MLP can be one operator."""
    return make_model(*args, **{"intermediate_size": 256, "num_hidden_layers": 1} | changes)


def int8_nodes(model):
    """How many layers run alone, as q, k and v, and as a whole MLP."""
    graph = graph_of(model)
    return [graph.count(f"stepfuseint8{n}forwardbackward") for n in ("linear", "qkv", "mlp")]


@both_modes
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("width", "nodes"), [(256, [1, 1, 1]), (104, [4, 1, 0])])
def test_gradients_are_near_the_unquantised_ones(device, family, width, nodes, linear):
    model, batch = wide_model(family, intermediate_size=width), make_batch(device)
    twin = patched_twin(model, linear=linear)
    assert int8_nodes(twin) == nodes
    got, wanted = results(twin.to(device), batch), results(model.to(device), batch)
    assert_match(got, wanted, BOUNDS[linear])


@both_modes
@pytest.mark.parametrize("autocast", [False, True])
def test_16_bits_add_little(device, autocast, linear):
    model, batch = wide_model(device=device), make_batch(device)
    twin = patched_twin(model, linear=linear).to(torch.float32 if autocast else torch.bfloat16)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        got = {name: value.float() for name, value in results(twin, batch).items()}
    assert_match(got, results(model, batch), BOUNDS[linear])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_backward_mode_keeps_the_loss(device, dtype):
    model, batch = wide_model("qwen2", device, dtype), make_batch(device)
    plain, backward, everything = (patched_twin(model, linear=n) for n in (None, *reversed(BOUNDS)))
    assert plain(**batch).loss == backward(**batch).loss != everything(**batch).loss


@both_modes
@pytest.mark.parametrize("trained", ["embed", "gate_proj", "down_proj", "k_proj"])
def test_frozen_weights_change_no_other_gradient(trained, linear):
    twin = patched_twin(wide_model("qwen2"), linear=linear)
    wanted = results(twin, make_batch())
    for name, parameter in twin.named_parameters():
        parameter.requires_grad_(trained in name)
    wanted = {name: value for name, value in wanted.items() if name == "loss" or trained in name}
    assert_match(results(twin, make_batch()), wanted, 0)


def test_the_report_names_the_blocks_layers():
    class Other(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = wide_model()
    mlp, keys = model.model.layers[0].mlp, list(model.state_dict())
    mlp.up_proj = Other(48, 256, bias=False)
    mlp.down_proj.forward = lambda x, forward=mlp.down_proj.forward: 2 * forward(x)
    kinds, wanted = list(map(type, model.modules())), results(model, make_batch())
    report = stepfuse.hf.patch(model, linear="int8")
    assert report.replaced.keys() == {"loss", "rope", "rms_norm", "swiglu", "linear"}
    layers = [*(f"self_attn.{n}_proj" for n in "qkvo"), "mlp.gate_proj"]
    assert report.replaced["linear"] == [f"model.layers.0.{name}" for name in layers]
    assert report.skipped == {
        "model.layers.0.mlp.up_proj": "its class, Other, has a forward method of its own",
        "model.layers.0.mlp.down_proj": "something else has replaced its forward method",
    }
    assert (list(map(type, model.modules())), list(model.state_dict())) == (kinds, keys)
    assert_match(results(model, make_batch()), wanted, BOUNDS["int8"])


@pytest.mark.parametrize("value", ["fp8", "INT8", True, False])
def test_another_value_is_refused_before_anything_changes(model, value):
    before = graph_of(model)
    with pytest.raises(InvalidArgumentError, match=f"linear is {value!r}, expected 'int8', "):
        stepfuse.hf.patch(model, linear=value)
    assert graph_of(model) == before


def test_each_patch_sets_the_precision_and_unpatch_leaves_no_trace():
    model = wide_model()
    twin = copy.deepcopy(model)
    for linear in ("int8", "int8-backward", None, "int8"):
        report = stepfuse.hf.patch(twin, linear=linear)
        assert ("linear" in report.replaced) == (linear is not None)
        assert_trains_alike(twin, patched_twin(model, linear=linear), bound=0)
    stepfuse.hf.unpatch(twin)
    assert [vars(m).keys() for m in twin.modules()] == [vars(m).keys() for m in model.modules()]


def test_it_needs_none_of_the_other_options():
    others = dict.fromkeys(["rms_norm", "swiglu", "rope", "loss"], False)
    assert int8_nodes(patched_twin(wide_model(), linear="int8", **others)) == [7, 0, 0]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_a_copy_keeps_its_precision(duplicate):
    twin = patched_twin(wide_model(), linear="int8-backward")
    wanted, second = results(twin, make_batch()), duplicate(twin)
    for parameter in twin.parameters():
        parameter.data.zero_()
    assert_match(results(second, make_batch()), wanted, 0)


@pytest.mark.parametrize("off", [torch.no_grad, torch.inference_mode])
def test_only_evaluation_without_gradients_is_unquantised(off):
    model, ids = wide_model(), make_batch()["input_ids"]
    plain, twin = patched_twin(model), patched_twin(model, linear="int8")
    quantized = twin(ids).logits
    assert torch.equal(twin.eval()(ids).logits, quantized)
    with off():
        assert torch.equal(twin.eval()(ids).logits, plain(ids).logits)
        assert torch.equal(twin.train()(ids).logits, quantized)
        assert not torch.equal(plain(ids).logits, quantized)


@both_modes
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(device, reentrant, linear):
    twin, batch = patched_twin(wide_model(device=device), linear=linear), make_batch(device)
    twin.set_attn_implementation("eager")  # a GPU's fused attention does not repeat bit for bit
    wanted = results(twin, batch)
    twin.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_match(results(twin, batch), wanted, 0)


def test_a_reentrant_checkpoints_first_pass_is_quantised_in_evaluation_mode():
    mlp = patched_twin(wide_model().model.layers[0].mlp, linear="int8").eval()
    x = torch.randn(5, 48, requires_grad=True)
    assert torch.equal(checkpoint(mlp, x, use_reentrant=True), mlp(x))


@both_modes
def test_compiles_as_one_graph_with_checkpoints_and_dynamic_shapes(linear):
    twin, batch = patched_twin(wide_model("qwen2"), linear=linear), make_batch()
    batch["use_cache"] = False
    wanted = results(twin, batch)
    twin.gradient_checkpointing_enable({"use_reentrant": False})
    torch.compiler.reset()
    twin.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    assert_match(results(twin, batch), wanted)


def test_compiled_layers_share_one_graph_and_notice_another_precision():
    graphs = []
    twin, backend = patched_twin(wide_model(num_hidden_layers=2), linear="int8"), recorder(graphs)
    for layer in twin.model.layers:
        layer.compile(fullgraph=True, backend=backend)
    first = twin(**make_batch(), use_cache=False).loss
    (graph,) = graphs
    assert all(f"int8_{name}_forward" in graph.code for name in ("linear", "qkv", "mlp"))
    stepfuse.hf.patch(twin, linear="int8-backward")
    assert twin(**make_batch(), use_cache=False).loss != first


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.register_forward_hook(lambda _, x, y: 2 * y),
        lambda layer: parametrize.register_parametrization(layer, "weight", nn.Softshrink(0.05)),
    ],
    ids=["hook", "parametrization"],
)
def test_a_layer_that_does_more_is_called_and_still_quantised(change):
    model = wide_model()
    twin = patched_twin(model, linear="int8")
    for block in (model.model.layers[0], twin.model.layers[0]):
        change(block.self_attn.v_proj)
        change(block.mlp.up_proj)
    assert int8_nodes(twin) == [7, 0, 0]
    assert_trains_alike(twin, model, bound=BOUNDS["int8"])


@pytest.mark.parametrize(("owner", "name"), [(nn.Linear, "forward"), (nn.functional, "linear")])
def test_code_replaced_for_every_model_is_run(monkeypatch, owner, name):
    model, function = wide_model(), getattr(owner, name)
    twin = patched_twin(model, linear="int8")
    monkeypatch.setattr(owner, name, lambda *args: function(*args) / 2)
    assert_trains_alike(twin, model)
    assert "linear" not in stepfuse.hf.patch(twin, linear="int8").replaced


@pytest.mark.parametrize("patch_first", [False, True])
def test_offloaded_weights_are_fetched_and_quantised(patch_first):
    plain, wanted = (patched_twin(wide_model(), linear=n)(**make_batch()) for n in (None, "int8"))
    ours = patched_twin(wide_model(), linear="int8") if patch_first else wide_model()
    accelerate.cpu_offload(ours, torch.device("cpu"))
    assert not stepfuse.hf.patch(ours, linear="int8").skipped
    error = abs(ours(**make_batch()).loss - wanted.loss)
    assert error < abs(plain.loss - wanted.loss) / 10


def test_float64_is_left_alone():
    model = wide_model(dtype=torch.float64)
    assert_trains_alike(patched_twin(model, linear="int8"), model, bound=1e-12)


def test_the_mlp_keeps_gate_and_up_and_an_8_bit_input():
    mlp = patched_twin(wide_model().model.layers[0].mlp, linear="int8")
    y = mlp(torch.randn(2, 5, 48))
    kept = [(t.dtype, *t.shape) for t in y.grad_fn.saved_tensors if type(t) is not nn.Parameter]
    assert kept == [(torch.float32, 10, 512), (torch.int8, 48, 256), (torch.float32, 48)]


def test_a_second_derivative_is_refused_even_with_frozen_weights():
    mlp = patched_twin(wide_model().model.layers[0].mlp, linear="int8").requires_grad_(False)
    x = torch.randn(5, 48, requires_grad=True)
    total = mlp(x).sum()
    (dx,) = torch.autograd.grad(total, x, create_graph=True)
    with pytest.raises(UnsupportedError, match="double backward is not supported"):
        (total + dx.square().sum()).backward()
