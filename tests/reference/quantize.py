"""FP8 and INT8. The generic tests, whose bounds are for wider dtypes, leave them out."""

from functools import reduce

import torch

from reference.case import Benchmark, Case

_STAGE = (1 - 2 * torch.eye(4, dtype=torch.float64).flip(0)) / 2
ROTATION = reduce(torch.kron, [_STAGE] * 4)


def fp8_rounded(x, dtype):
    """In float64. The scale is a power of 2 for E4M3, and of 16 for E5M2."""
    octaves = 1 if dtype == torch.float8_e4m3fn else 4
    scale = 2 ** (((x.abs().max() / torch.finfo(dtype).max).log2() / octaves).ceil() * octaves)
    return (x / scale).to(dtype).double() * scale


def rotate(x, rotation=ROTATION):
    return (x.view(-1, len(rotation)) @ rotation).view_as(x)


def conv_rot_quantize(x):
    rotated = rotate(x.double()).float()
    scale = rotated.abs().amax(-1) * (1 / 127)
    q = (rotated.to(x.dtype) / scale.to(x.dtype)[..., None]).round().clamp(-128, 127)
    return q.to(torch.int8), scale


def conv_rot_dequantize(q, scale, dtype=torch.float64, rotation=ROTATION):
    return rotate((q * scale[..., None]).to(dtype), rotation.to(dtype))


def int8_linear(input, weight, bias=None, *, backward_only=False):
    """What the quantised products stand for."""
    return torch.nn.functional.linear(input, weight, bias)


def _quantize_by_gemm(x, rotation):
    """One bf16 GEMM, which is quick but does not round as ConvRot does."""
    rotated = rotate(x, rotation).float()
    scale = (rotated.abs().amax(-1) / 127).clamp(min=1e-30)
    return (rotated / scale[:, None]).round().to(torch.int8), scale


def _dequantize_by_gemm(q, scale, rotation):
    return conv_rot_dequantize(q, scale, rotation.dtype, rotation)


def _rotation(maker):
    """An input for the peers alone."""
    return maker.put(ROTATION, grad=False)


def _large_quantize(*shape):
    return Case(
        conv_rot_quantize,
        via=lambda function, x, rotation: function(x),
        x=lambda maker: maker.normal(*shape, grad=False),
        rotation=_rotation,
    )


def _large_dequantize(*shape):
    return Case(
        conv_rot_dequantize,
        via=lambda function, q, scale, rotation: function(q, scale, rotation.dtype),
        q=lambda maker: torch.randint(-128, 128, shape, dtype=torch.int8, device=maker.device),
        scale=lambda maker: (1 + maker.draw(shape[0]) / 8).float() / 32,
        rotation=_rotation,
    )


_SHAPES = [(32768, 5376), (32768, 7168)]

BENCHMARKS = [
    Benchmark("conv_rot_quantize", _large_quantize, _SHAPES, peer=_quantize_by_gemm),
    Benchmark("conv_rot_dequantize", _large_dequantize, _SHAPES, peer=_dequantize_by_gemm),
]
