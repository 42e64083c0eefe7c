"""Holding results and gradients to the accuracy bar of docs/architecture.md."""

import torch

from reference.case import as_tuple
from reference.inputs import Maker
from reference.precision import simulate


def upstream_for(outputs, seed=1):
    """A loss gets a power of two, which scales gradients made in the forward pass exactly."""
    make = Maker(outputs[0].device, seed=seed)
    return [
        make.put(make.draw(*y.shape), y.dtype, grad=False) if y.dim() else torch.full_like(y, 4)
        for y in outputs
    ]


def gradients(outputs, inputs, upstream, **options):
    """An upstream gradient of None leaves that output unused."""
    used = [(y, dy) for y, dy in zip(outputs, upstream, strict=True) if dy is not None]
    ys, dys = zip(*[(y, dy) for y, dy in used if y.requires_grad], strict=True)
    leaves = [x for x in inputs if x.requires_grad]
    return torch.autograd.grad(ys, leaves, dys, allow_unused=True, **options)


def _in_float64(function, inputs, upstream):
    inputs = [
        x.detach().cpu().double().requires_grad_(x.requires_grad)
        if x.is_floating_point()
        else x.cpu()
        for x in inputs
    ]
    outputs = as_tuple(function(*inputs))
    upstream = [dy if dy is None else dy.cpu().double() for dy in upstream]
    return [
        t if t is None else t.detach() for t in (*outputs, *gradients(outputs, inputs, upstream))
    ]


def _ulp(values, dtype):
    info = torch.finfo(dtype)
    return info.eps * 2 ** values.abs().clamp(min=info.tiny).log2().floor()


def assert_elements_close(actual, exact, scale, label=""):
    error = (actual.detach().cpu().double() - exact).abs()
    bound = _ulp(exact, actual.dtype) / 2 + 1e-5 * scale + 1e-30
    assert (error <= bound).all(), f"{label} is {(error / bound).max():.3g} times its bound"


def _assert_norms_close(actual, exact, rounded, scale, label):
    own_error = rounded.to(actual.dtype).double() - exact
    error = actual.detach().cpu().double() - exact
    ulp = _ulp(exact.abs().max(), actual.dtype)
    assert error.norm() <= 2 * own_error.norm() + 1e-5 * scale.norm() + ulp, label
    if exact.dim() > 1:
        share = own_error.norm() / (exact.numel() / exact.shape[-1]) ** 0.5
        bound = 4 * own_error.norm(dim=-1).clamp(min=share) + 1e-5 * scale.norm(dim=-1) + ulp
        assert (error.norm(dim=-1) <= bound).all(), f"a row of {label}"


def check(case, inputs, dtype=torch.float32, function=None, upstream=upstream_for):
    """Runs `function`, or the case's own, forward and backward. Returns results, then gradients."""
    outputs = as_tuple((function or case.ours)(*inputs))
    dys = upstream(outputs)
    results = [*outputs, *gradients(outputs, inputs, dys)]

    with simulate(dtype, intermediates=False):
        exact = _in_float64(case.reference, inputs, dys)
    with simulate(dtype, intermediates=dtype != torch.float32) as simulation:
        rounded = _in_float64(case.reference, inputs, dys)
    scales = _in_float64(case.error_scale, inputs, [dy if dy is None else dy.abs() for dy in dys])
    for i, (actual, expected, scale) in enumerate(zip(results, exact, scales, strict=True)):
        label = f"{case}: " + (
            f"output {i}" if i < len(outputs) else f"gradient {i - len(outputs)}"
        )
        if expected is None:
            assert actual is None, label
            continue
        assert actual.shape == expected.shape, label
        if simulation.rounded:
            _assert_norms_close(actual, expected, rounded[i], scale, label)
        else:
            assert_elements_close(actual, expected, scale, label)
    return results


def run(function, inputs):
    """Results, then gradients, with no check."""
    outputs = as_tuple(function(*inputs))
    return [*outputs, *gradients(outputs, inputs, upstream_for(outputs))]


def assert_same(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)
