"""Module forms stand in for PyTorch's."""

import functools

import pytest
import torch
from torch import nn

import stepfuse.torch as sf
from reference import CASES
from reference.inputs import Maker
from reference.mlp import ACTIVATIONS
from torch_accuracy import assert_same
from torch_recording import library_calls

_CLASS_WEIGHT = torch.linspace(0.5, 2, 8)

MODULES = [
    ("RMSNorm", [(4, 8), 0.1], {}),
    ("RMSNorm", [8], {"elementwise_affine": False}),
    ("LayerNorm", [(4, 8), 0.1], {}),
    ("LayerNorm", [8], {"bias": False}),
    ("GroupNorm", [2, 4, 0.1], {}),
    ("GroupNorm", [2, 4], {"affine": False}),
    ("Softmax", [1], {}),
    ("LogSoftmax", [0], {}),
    ("Embedding", [8, 4], {"padding_idx": 2}),
    ("KLDivLoss", [], {"reduction": "batchmean", "log_target": True}),
    ("CrossEntropyLoss", [_CLASS_WEIGHT], {"ignore_index": 2, "label_smoothing": 0.1}),
]


@pytest.mark.parametrize(("name", "args", "options"), MODULES, ids=[entry[0] for entry in MODULES])
def test_takes_pytorchs_state_and_gives_its_result(name, args, options, device):
    make = Maker(device)
    theirs, ours = (getattr(home, name)(*args, **options).to(device) for home in (nn, sf))
    for parameter in theirs.parameters():
        parameter.data.copy_(make.draw(*parameter.shape))
    ours.load_state_dict(theirs.state_dict())
    x, ids = make.normal(3, 4, 8), make.indices(8, 3, 4)
    inputs = {"Embedding": [ids], "KLDivLoss": [x, -x], "CrossEntropyLoss": [x.mT, ids]}.get(
        name, [x]
    )
    result = ours(*inputs)
    torch.testing.assert_close(result, theirs(*inputs))
    with pytest.raises(NotImplementedError, match="stepfuse"):  # it is ours that ran
        ours.double()(*(t.double() if t.is_floating_point() else t for t in inputs))


def test_norms_start_with_a_gain_of_one_and_pass_their_options():
    make = Maker("cpu", torch.bfloat16)
    x, residual, weight = make.normal(3, 8), make.normal(3, 8), make.normal(8)
    options = {"eps": 0.1, "weight_offset": 1.0, "rounding": "llama"}
    norm, add_norm = (kind(8, dtype=x.dtype, **options) for kind in (sf.RMSNorm, sf.AddRMSNorm))
    assert torch.equal(norm(x), sf.rms_norm(x, 8, eps=0.1))
    for module in (norm, add_norm):
        module.load_state_dict({"weight": weight})
    assert torch.equal(norm(x), sf.rms_norm(x, 8, weight, **options))
    assert_same(add_norm(x, residual), sf.add_rms_norm(x, residual, 8, weight, **options))


@pytest.mark.parametrize(
    ("kind", "function", "options"),
    [
        (sf.SwiGLU, sf.swiglu, {"gate_multiplier": 2.0, "down_multiplier": 0.5}),
        (sf.GeGLU, sf.geglu, {"approximate": "tanh"}),
    ],
)
def test_a_gated_activation_takes_either_form(kind, function, options):
    x = Maker("cpu").normal(3, 8)
    module, expected = kind(**options), function(*x.chunk(2, -1), **options)
    assert_same([module(x), module(*x.chunk(2, -1))], [expected, expected])


def test_linear_loss_owns_its_head():
    make = Maker("cpu")
    options = {"weight": _CLASS_WEIGHT, "z_loss_scale": 0.1, "softcap": 2.0, "ignore_index": 2}
    fused, plain = (
        sf.LinearCrossEntropyLoss(4, 8, bias=True, **options),
        sf.CrossEntropyLoss(**options),
    )
    assert set(fused.state_dict()) == {"linear.weight", "linear.bias", "weight"}
    x, target = make.normal(6, 4), make.indices(8, 6)
    expected = sf.cross_entropy(fused.linear(x), target, denominator=9, **options)
    torch.testing.assert_close(fused(x, target, denominator=9), expected)
    assert torch.equal(plain(fused.linear(x), target, denominator=9), expected)


@pytest.mark.parametrize("tokens", [(6,), (2, 3)])
def test_linear_loss_calls_a_head_that_does_more(tokens):
    class Adapted(nn.Linear):
        def forward(self, x):
            return super().forward(x) + x.repeat_interleave(2, -1)

    make = Maker("cpu")
    loss = sf.LinearCrossEntropyLoss(4, 8, ignore_index=None, reduction="none")
    loss.linear = Adapted(4, 8)
    x, target = make.normal(*tokens, 4), make.indices(8, *tokens)
    logits = loss.linear(x).flatten(0, -2)
    expected = nn.functional.cross_entropy(logits, target.flatten(), reduction="none")
    torch.testing.assert_close(loss(x, target, max_workspace_bytes=2**20), expected.view(tokens))


@pytest.mark.parametrize("kind", [sf.LayerNorm, sf.RMSNorm])
def test_norms_take_modulations(kind):
    make, norm = Maker("cpu"), kind(8)
    x, scale, shift = make.normal(2, 3, 8), make.normal(2, 1, 8), make.normal(2, 1, 8)
    torch.testing.assert_close(norm(x, scale=scale, shift=shift), norm(x) * (1 + scale) + shift)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_tiled_mlp_calls_its_layers_only_if_one_does_more(activation):
    x, mlp = Maker("cpu").normal(3, 8, scale=4), sf.TiledMLP(8, 12, activation=activation)
    assert set(mlp.state_dict()) == {"gate_proj.weight", "up_proj.weight", "down_proj.weight"}
    expected = mlp.down_proj(ACTIVATIONS[activation](mlp.gate_proj(x)) * mlp.up_proj(x))
    with library_calls() as calls:
        torch.testing.assert_close(mlp(x), expected)
    assert [name for name, *_ in calls] == ["tiled_mlp_forward"]
    mlp.up_proj.register_forward_hook(lambda module, inputs, output: 2 * output)
    torch.testing.assert_close(mlp(x), 2 * expected)


@pytest.mark.parametrize("tool", ["method", "wrapper", "function", "global hook"])
def test_a_linear_layer_that_another_tool_changed_is_called(tool, monkeypatch, request):
    def doubled(function):
        return lambda *arguments: 2 * function(*arguments)

    x, target = Maker("cpu").normal(3, 8), torch.arange(3)
    mlp, loss = sf.TiledMLP(8, 12), sf.LinearCrossEntropyLoss(8, 5)
    if tool == "function":
        monkeypatch.setattr(nn.functional, "linear", doubled(nn.functional.linear))
    elif tool == "global hook":
        hook = nn.modules.module.register_module_forward_hook(
            lambda module, inputs, y: 2 * y if isinstance(module, nn.Linear) else y
        )
        request.addfinalizer(hook.remove)
    else:
        forward = doubled(nn.Linear.forward)
        if tool == "wrapper":
            functools.update_wrapper(forward, nn.Linear.forward)
        monkeypatch.setattr(nn.Linear, "forward", forward)
    torch.testing.assert_close(
        (mlp(x), loss(x, target)),
        (
            mlp.down_proj(nn.functional.silu(mlp.gate_proj(x)) * mlp.up_proj(x)),
            nn.functional.cross_entropy(loss.linear(x), target),
        ),
    )


def test_a_compiled_module_still_fuses_its_layers():
    compiled = torch.compile(sf.TiledMLP(8, 12), fullgraph=True, backend="eager")
    with library_calls() as calls:
        compiled(Maker("cpu").normal(3, 8))
    assert [name for name, *_ in calls] == ["tiled_mlp_forward"]


def test_multi_token_attention_takes_a_convolutions_state():
    options = {"stride": 2, "padding": (1, 2), "dilation": (1, 2), "groups": 2}
    ours, theirs = (
        sf.MultiTokenAttention(4, 6, 3, sparse=True, **options),
        nn.Conv2d(4, 6, 3, **options),
    )
    assert ours.weight.all()
    assert not ours.bias.any()
    ours.load_state_dict(theirs.state_dict())
    scores = Maker("cpu").normal(2, 4, 7, 7)
    torch.testing.assert_close(ours(scores), theirs(sf.sparsemax(scores, causal=True)).tril())


@pytest.mark.parametrize(
    ("name", "module", "keyword"),
    [
        ("sparsemax-middle-dim", sf.Sparsemax(1), None),
        ("jsd-beta-0.2", sf.JSDLoss(beta=0.2), None),
        ("jsd-mean-labels", sf.JSDLoss(reduction="mean", ignore_index=7), "labels"),
        ("tvd-mean-labels", sf.TVDLoss(reduction="mean", ignore_index=7), "labels"),
        ("linear_jsd-beta-0.2", sf.LinearJSDLoss(beta=0.2, temperature=2.0), None),
        ("linear_jsd-labels", sf.LinearJSDLoss(ignore_index=7), "labels"),
        ("linear_jsd-none", sf.LinearJSDLoss(reduction="none"), "row_mask"),
    ],
)
def test_modules_without_state_pass_their_options(name, module, keyword):
    inputs = CASES[name].inputs(Maker("cpu"))
    expected = CASES[name].ours(*inputs)
    extras = {keyword: inputs.pop()} if keyword else {}
    assert torch.equal(module(*inputs, **extras), expected)
