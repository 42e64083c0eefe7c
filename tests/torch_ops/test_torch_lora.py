"""What the shared tests leave out of `lora_linear`: its refusals, and all of its INT8 weight."""

import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import stepfuse.torch as sf
from reference.inputs import Maker
from reference.lora import lora_linear
from reference.models import relative_error
from stepfuse import InvalidArgumentError, UnsupportedError
from torch_accuracy import assert_same, gradients, run, upstream_for
from torch_cases import all_dtypes
from torch_recording import library_calls

# Three roundings of Gaussian operands to 8 bits, of 0.8% each, and a few to bf16.
BOUND = 0.015
INPUTS, OUTPUTS, RANK, SCALING = 200, 180, 8, 0.7

either_weight = pytest.mark.parametrize("hold", [torch.clone, sf.Int8Weight], ids=["float", "int8"])


def make_weight(device, dtype=torch.float32):
    return Maker(device, dtype, seed=7).normal(OUTPUTS, INPUTS, scale=0.07, grad=False)


def make_inputs(device, dtype=torch.float32, tokens=(3, 14)):
    """The input, fp32 adapters whose update is as large as the weight's product, and a bias."""
    make, wide = Maker(device, dtype), torch.float32
    a = make.normal(RANK, INPUTS, scale=0.07, dtype=wide)
    b = make.normal(OUTPUTS, RANK, scale=0.5, dtype=wide)
    return [make.normal(*tokens, INPUTS), a, b, make.normal(OUTPUTS)]


def layer(weight, function=sf.lora_linear):
    return lambda x, a, b, bias: function(x, weight, a, b, bias, scaling=SCALING)


def assert_near_exact(function, weight, inputs):
    y = function(*inputs)
    (dy,) = upstream_for([y])
    exact = [x.detach().double().requires_grad_() for x in inputs]
    expected = layer(weight.double(), lora_linear)(*exact)
    results = [y, *gradients([y], inputs, [dy])]
    wanted = [expected, *gradients([expected], exact, [dy.double()])]
    for actual, value in zip(results, wanted, strict=True):
        assert actual.shape == value.shape
        assert relative_error(actual, value) < BOUND
    return results


@all_dtypes
@pytest.mark.parametrize("tokens", [(), (3, 14), (300,)])
def test_int8_results_and_gradients_are_near_the_exact_ones(device, dtype, tokens):
    weight, inputs = make_weight(device, dtype), make_inputs(device, dtype, tokens)
    results = assert_near_exact(layer(sf.Int8Weight(weight)), weight, inputs)
    assert [t.dtype for t in results] == [dtype, dtype, torch.float32, torch.float32, dtype]


@either_weight
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_leaves_the_adapters_in_fp32(device, dtype, hold):
    weight = make_weight(device)
    function = torch.autocast(device, dtype)(layer(hold(weight)))
    y, _, da, db, _ = assert_near_exact(function, weight, make_inputs(device))
    assert y.dtype == dtype
    assert not any(torch.equal(g, g.to(dtype).float()) for g in (da, db))


@either_weight
def test_any_layout_gives_the_same(device, hold):
    weight, inputs = make_weight(device), make_inputs(device)

    def strided(x):
        return torch.stack([x.detach()] * 2, -1)[..., 0].requires_grad_(x.requires_grad)

    results = []
    for held, each in (hold(weight), inputs), (hold(strided(weight)), [*map(strided, inputs)]):
        y = layer(held)(*each)
        results.append([y, *torch.autograd.grad(y.sum(), each)])
    assert_same(*results)


@either_weight
def test_an_empty_batch_has_zero_gradients(device, hold):
    weight, inputs = make_weight(device), make_inputs(device, tokens=(2, 0))
    assert_same(run(layer(hold(weight)), inputs), run(layer(weight, lora_linear), inputs))


@either_weight
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_not_hidden(device, value, hold):
    weight = make_weight(device)
    weight[2, 7] = value
    y, dx, *_ = run(layer(hold(weight)), make_inputs(device))
    assert not any(part.isfinite().any() for part in (y[..., 2], dx[..., 7]))


KEPT = {
    torch.clone: [[], [(3, 14, INPUTS)], [(42, RANK)], []],
    sf.Int8Weight: [[], [(42, 256), (42,)], [(42, RANK)], []],
}
# The INT8 layer quantises dy, and for dx it restores the weight and quantises its transpose.
CALLS = {torch.clone: [1, 1, 1, 0], sf.Int8Weight: [4, 2, 2, 0]}


@either_weight
@pytest.mark.parametrize("trained", range(4), ids=["input", "a", "b", "bias"])
def test_only_what_a_gradient_needs_is_made_and_kept(device, trained, hold):
    weight, inputs = hold(make_weight(device)), make_inputs(device)
    expected = run(layer(weight), inputs)[1 + trained]
    inputs = [x.detach().requires_grad_(i == trained) for i, x in enumerate(inputs)]
    y = layer(weight)(*inputs)
    frozen = [weight] if torch.is_tensor(weight) else [*weight.parameters()]
    parameters = {t.data_ptr() for t in (*frozen, *inputs[1:])}
    kept = [t for t in y.grad_fn.saved_tensors if t is not None and t.data_ptr() not in parameters]
    assert [t.shape for t in kept] == KEPT[hold][trained]
    with library_calls() as calls:
        assert_same(gradients([y], inputs, upstream_for([y])), [expected])
    assert len(calls) == CALLS[hold][trained]
    if calls:
        assert calls[-1][1] & {"dx", "da", "db"} == {["dx", "da", "db"][trained]}


@either_weight
def test_the_result_may_be_changed_in_place(hold):
    inputs, function = make_inputs("cpu"), layer(hold(make_weight("cpu")))
    assert_same(*(run(lambda *x, f=f: f(function(*x)), inputs) for f in (torch.relu_, torch.relu)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_an_int8_layer_changes_no_bit(device, reentrant):
    inputs, function = make_inputs(device), layer(sf.Int8Weight(make_weight(device)))
    y = checkpoint(function, *inputs, use_reentrant=reentrant)
    y.backward(upstream_for([y])[0])
    assert_same([y, *(x.grad for x in inputs)], run(function, inputs))


@either_weight
def test_one_compiled_graph_serves_every_length_under_autocast(device, hold):
    torch.compiler.reset()
    backend = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    function = torch.autocast(device, torch.bfloat16)(layer(hold(make_weight(device))))
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    counts = set()
    for tokens in (5, 128, 300):
        inputs = make_inputs(device, torch.bfloat16, (2, tokens))
        assert_same(run(compiled, inputs), run(function, inputs))
        # The first call may trace twice, to find that `scaling` must be a constant.
        counts.add(backend.frame_count)
    assert len(counts) == 1


@either_weight
def test_a_second_derivative_is_refused(hold):
    x, a, b, bias = make_inputs("cpu")
    total = layer(hold(make_weight("cpu")))(x, a.detach(), b, bias).sum()
    (db,) = torch.autograd.grad(total, b, create_graph=True)
    # db depends on x only through its projection.
    with pytest.raises(UnsupportedError, match="double backward is not supported"):
        torch.autograd.grad(total + db.square().sum(), x)


@pytest.mark.parametrize("autocasts", [False, True])
def test_a_weight_that_requires_a_gradient_is_refused(autocasts):
    weight, inputs = make_weight("cpu").requires_grad_(), make_inputs("cpu")
    function = torch.autocast("cpu", enabled=autocasts)(layer(weight))
    with pytest.raises(UnsupportedError, match="weight requires a gradient"):
        function(*inputs)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="weight requires a gradient"):
        torch.compile(function, fullgraph=True, backend="aot_eager")(*inputs)
    with pytest.raises(UnsupportedError, match="weight requires a gradient"):
        sf.Int8Weight(weight)
    with torch.no_grad():
        assert function(*inputs).isfinite().all()


def test_an_int8_weight_keeps_only_int8(device):
    weight = make_weight(device)
    held, original = sf.Int8Weight(weight), weakref.ref(weight.untyped_storage())
    assert relative_error(held.dequantize(), weight) < BOUND / 3**0.5
    del weight
    assert original() is None
    assert sum(t.nbytes for t in held.state_dict().values()) == OUTPUTS * (256 + 4)
    assert repr(held) == f"Int8Weight(shape=[{OUTPUTS}, {INPUTS}])"


def test_an_int8_weight_survives_casting_moving_and_loading(device):
    held = sf.Int8Weight(make_weight("cpu"))
    expected = held.dequantize()
    loaded = sf.Int8Weight(torch.empty(OUTPUTS, INPUTS, device="meta")).to_empty(device=device)
    loaded.load_state_dict(held.to(device, torch.bfloat16).half().state_dict())
    assert torch.equal(loaded.dequantize().cpu(), expected)
    with pytest.raises(RuntimeError, match="size mismatch"):
        sf.Int8Weight(torch.zeros(OUTPUTS, INPUTS + 1)).load_state_dict(held.state_dict())


def test_an_int8_weight_is_a_matrix():
    with pytest.raises(InvalidArgumentError, match=r"weight has shape \[8\]"):
        sf.Int8Weight(torch.zeros(8))


@either_weight
@pytest.mark.parametrize(
    ("name", "wrong", "error", "message"),
    [
        ("input", torch.zeros(3, 199), InvalidArgumentError, r"\[3, 199\] and \[180, 200\]"),
        ("input", torch.zeros(()), InvalidArgumentError, r"shapes \[\] and"),
        ("a", torch.zeros(8, 199), InvalidArgumentError, r"a and b have shapes \[8, 199\]"),
        ("a", torch.zeros(()), InvalidArgumentError, r"a and b have shapes \[\]"),
        ("b", torch.zeros(8, 180), InvalidArgumentError, r"expected \[rank, 200\] and \[180, rank"),
        ("bias", torch.zeros(1), InvalidArgumentError, r"bias has shape \[1\], expected \[180\]"),
        ("input", torch.zeros(3, 200).long(), UnsupportedError, "input has dtype torch.int64"),
        ("a", torch.zeros(8, 200).double(), UnsupportedError, "a has dtype torch.float64"),
        ("scaling", torch.ones(()), UnsupportedError, "scaling is a tensor"),
        ("scaling", torch.inf, InvalidArgumentError, "scaling is inf"),
    ],
)
def test_bad_arguments_are_named(name, wrong, error, message, hold):
    arguments = dict(zip(["input", "a", "b", "bias"], make_inputs("cpu"), strict=True))
    with pytest.raises(error, match=message):
        sf.lora_linear(weight=hold(make_weight("cpu")), **arguments | {name: wrong})
