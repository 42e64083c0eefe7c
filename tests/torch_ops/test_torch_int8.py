import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import stepfuse.torch as sf
from reference.inputs import Maker
from reference.models import relative_error
from reference.quantize import int8_linear
from stepfuse import InvalidArgumentError, UnsupportedError
from torch_accuracy import assert_same, gradients, run, upstream_for
from torch_cases import all_dtypes
from torch_recording import library_calls

# Rounding two Gaussian operands to 8 bits gives about 1%.
BOUND = 0.015

both_modes = pytest.mark.parametrize("backward_only", [False, True], ids=["all", "backward only"])


def layer(backward_only):
    return lambda *inputs: sf.int8_linear(*inputs, backward_only=backward_only)


def make_inputs(device, dtype=torch.float32, tokens=(3, 14)):
    make = Maker(device, dtype)
    return [make.normal(*tokens, 72), make.normal(40, 72), make.normal(40)]


def assert_near_exact(function, inputs):
    y = function(*inputs)
    (dy,) = upstream_for([y])
    exact = [x.detach().double().requires_grad_() for x in inputs]
    expected = int8_linear(*exact)
    results = [y, *gradients([y], inputs, [dy])]
    wanted = [expected, *gradients([expected], exact, [dy.double()])]
    for actual, value in zip(results, wanted, strict=True):
        assert actual.shape == value.shape
        assert relative_error(actual, value) < BOUND
    return results


@both_modes
@all_dtypes
@pytest.mark.parametrize("tokens", [(), (3, 14), (300,)])
def test_results_and_gradients_are_near_the_exact_ones(device, dtype, tokens, backward_only):
    results = assert_near_exact(layer(backward_only), make_inputs(device, dtype, tokens))
    assert {result.dtype for result in results} == {dtype}


@all_dtypes
def test_the_modes_differ_in_the_forward_product_alone(device, dtype):
    inputs = make_inputs(device, dtype)
    (y, *first), (plain, *second) = (run(layer(mode), inputs) for mode in (False, True))
    assert torch.equal(plain, int8_linear(*inputs))
    assert not torch.equal(y, plain)
    assert_same(first, second)


def test_outlying_channels_cost_the_others_little(device):
    x, weight, _ = (t.detach() for t in make_inputs(device))
    x[..., 5] *= 100
    weight[:, 5] /= 100
    assert relative_error(sf.int8_linear(x, weight), x @ weight.T) < 2 * BOUND


@both_modes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_leaves_master_weights_in_fp32(device, dtype, backward_only):
    function = torch.autocast(device, dtype)(layer(backward_only))
    y, *results = assert_near_exact(function, make_inputs(device))
    assert y.dtype == dtype
    assert not torch.equal(results[1], results[1].to(dtype).float())


@both_modes
def test_any_layout_gives_the_same(device, backward_only):
    inputs = make_inputs(device)[:2]
    strided = [x.detach().transpose(0, -1).contiguous().transpose(0, -1) for x in inputs]
    results = []
    for x, weight in inputs, [x.requires_grad_() for x in strided]:
        y = layer(backward_only)(x, weight)
        results.append([y, *torch.autograd.grad(y.sum(), [x, weight])])
    torch.testing.assert_close(*results)


@both_modes
def test_an_empty_batch_has_zero_gradients(device, backward_only):
    inputs = make_inputs(device, tokens=(2, 0))
    assert_same(run(layer(backward_only), inputs), run(int8_linear, inputs))


@both_modes
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_is_not_hidden(device, value, backward_only):
    x, weight, _ = make_inputs(device, tokens=(9,))
    x.data[2, 7] = value
    y = layer(backward_only)(x, weight)
    dy = torch.ones_like(y)
    dy[4, 1] = value
    dx, dweight = torch.autograd.grad(y, [x, weight], dy)
    assert not any(part.isfinite().any() for part in (y[2], dx[4], dweight[1], dweight[:, 7]))
    assert y[3:].isfinite().all()


@both_modes
@pytest.mark.parametrize("trained", range(3), ids=["input", "weight", "bias"])
def test_only_what_a_gradient_needs_is_made_and_kept(device, trained, backward_only):
    inputs = make_inputs(device)
    expected = run(layer(backward_only), inputs)[1 + trained]
    inputs = [x.detach().requires_grad_(i == trained) for i, x in enumerate(inputs)]
    y = layer(backward_only)(*inputs)
    weight, *kept = (t for t in y.grad_fn.saved_tensors if t is not None)
    assert weight is inputs[1]
    copy = [(torch.int8, (72, 256)), (torch.float32, (72,))]
    assert [(t.dtype, t.shape) for t in kept] == (copy if trained == 1 else [])
    with library_calls() as calls:
        assert_same(gradients([y], inputs, upstream_for([y])), [expected])
    assert len(calls) == (0 if trained == 2 else 2)


def test_without_gradients_no_copy_is_made(device):
    inputs = make_inputs(device)
    with torch.no_grad(), library_calls() as calls:
        y = sf.int8_linear(*inputs)
    assert calls[0][:2] == ("int8_quantize", {"x", "q", "scale", "balance"})
    assert torch.equal(y, sf.int8_linear(*inputs))


@both_modes
def test_the_result_may_be_changed_in_place(backward_only):
    inputs, function = make_inputs("cpu"), layer(backward_only)
    assert_same(*(run(lambda *x, f=f: f(function(*x)), inputs) for f in (torch.relu_, torch.relu)))


@both_modes
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(device, reentrant, backward_only):
    inputs = make_inputs(device)
    y = checkpoint(layer(backward_only), *inputs, use_reentrant=reentrant)
    y.backward(upstream_for([y])[0])
    assert_same([y, *(x.grad for x in inputs)], run(layer(backward_only), inputs))


@both_modes
def test_one_compiled_graph_serves_every_length(device, backward_only):
    torch.compiler.reset()
    backend = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    function = torch.autocast(device, torch.bfloat16)(layer(backward_only))
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (5, 128, 300):
        inputs = make_inputs(device, tokens=(2, tokens))
        inputs[0] = inputs[0].detach().bfloat16().requires_grad_()
        assert_same(run(compiled, inputs), run(function, inputs))
    assert backend.frame_count == 1


def test_a_second_derivative_is_refused():
    x, weight, _ = make_inputs("cpu")
    total = sf.int8_linear(x, weight).sum()
    (dweight,) = torch.autograd.grad(total, weight, create_graph=True)
    # dweight depends on x only through its 8-bit copy.
    with pytest.raises(UnsupportedError, match="double backward is not supported"):
        torch.autograd.grad(total + dweight.square().sum(), x)


@both_modes
def test_the_module_is_a_linear_layer(device, backward_only):
    module = sf.Int8Linear(72, 40, device=device, backward_only=backward_only)
    module.load_state_dict(torch.nn.Linear(72, 40).state_dict())
    x = make_inputs(device)[0]
    assert torch.equal(module(x), layer(backward_only)(x, module.weight, module.bias))
    assert f"backward_only={backward_only}" in repr(module)


@both_modes
@pytest.mark.parametrize(
    ("index", "wrong", "error", "message"),
    [
        (0, torch.zeros(3, 70), InvalidArgumentError, r"shapes \[3, 70\] and \[40, 72\]"),
        (0, torch.zeros(()), InvalidArgumentError, r"shapes \[\] and"),
        (1, torch.zeros(72), InvalidArgumentError, r"and \[72\], expected"),
        (2, torch.zeros(1), InvalidArgumentError, r"bias has shape \[1\], expected \[40\]"),
        (0, torch.zeros(3, 72, dtype=torch.int64), UnsupportedError, "input has dtype torch.int64"),
        (1, torch.zeros(40, 72).double(), UnsupportedError, "weight has dtype torch.float64"),
    ],
)
def test_bad_arguments_are_named(index, wrong, error, message, backward_only):
    inputs = make_inputs("cpu")
    inputs[index] = wrong
    with pytest.raises(error, match=message):
        layer(backward_only)(*inputs)
