import pytest
import torch

import stepfuse.torch as sf
from reference.quantize import fp8_rounded
from stepfuse import InvalidArgumentError


def draw(*shape, device):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("tokens", [(32,), (3, 7)])
def test_each_product_is_that_of_its_rounded_operands(device, tokens, compiled):
    x, dy = draw(*tokens, 48, device=device).requires_grad_(), draw(*tokens, 32, device=device)
    layer = sf.FP8Linear(48, 32, device=device)
    layer.weight.data = draw(32, 48, device=device) / 50
    y = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x)
    y.backward(dy)

    x8, weight8 = (fp8_rounded(t.detach(), torch.float8_e4m3fn) for t in (x, layer.weight))
    dy8 = fp8_rounded(dy, torch.float8_e5m2)
    # Tensor cores keep about 14 bits of a running sum.
    bound = 1e-5 if device == "cpu" else 1e-3
    for actual, expected in [
        (y, x8 @ weight8.T + layer.bias),
        (x.grad, dy8 @ weight8),
        (layer.weight.grad, dy8.flatten(0, -2).T @ x8.flatten(0, -2)),
        (layer.bias.grad, dy.flatten(0, -2).sum(0)),
    ]:
        assert (actual - expected).norm() <= bound * expected.norm()


@pytest.mark.parametrize(("tokens", "first"), [(16, 0.0), (16, 1e30), (0, 0.0)])
def test_zeros_an_outlier_and_no_tokens_give_no_nan(device, tokens, first):
    x = torch.zeros(tokens, 16, device=device)
    x[:1, 0] = first
    weight = draw(16, 16, device=device).requires_grad_()
    y = sf.fp8_linear(x.requires_grad_(), weight)
    y.sum().backward()
    assert all(t.isfinite().all() for t in (y, x.grad, weight.grad))
    assert y.any() == weight.grad.any() == bool(first)


def test_other_sizes_are_refused():
    with pytest.raises(InvalidArgumentError, match="multiples of 16"):
        sf.fp8_linear(torch.zeros(16, 24), torch.zeros(16, 24))
