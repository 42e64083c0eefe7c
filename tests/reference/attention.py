"""Softmax, sparsemax and multi-token attention."""

from functools import partial

import torch
import torch.nn.functional as F

from reference.case import Benchmark, Case, error_scale_of
from reference.inputs import ROWS, normal
from reference.precision import (
    magnitude,
    round_both,
    round_value,
    rounds_intermediates,
    scaled,
    straight_through,
    upcast,
)


def _causal_mask(scores):
    """True where a key comes after its query."""
    queries, keys = scores.shape[-2:]
    places = torch.arange(keys, device=scores.device)
    return places > places[keys - queries :, None]


def _logits(scores, scale=1.0, causal=False):
    z = scaled(scores, scale)
    return z.masked_fill(_causal_mask(z), -torch.inf) if causal else z


def softmax(input, dim=-1, log=False, **options):
    z = _logits(input, **options)
    y = F.log_softmax(z, dim) if log else F.softmax(z, dim)
    if not rounds_intermediates():
        return y
    # The backward pass reads the rounded result.
    saved, dz = round_value(y).detach(), straight_through(torch.zeros_like(z), z.nan_to_num())
    p = saved.exp() if log else saved
    return saved + (dz - (p * dz).sum(dim, keepdim=True)) * (1 if log else p)


@error_scale_of(softmax)
def _softmax_scale(input, dim=-1, **options):
    z = _logits(input, **options)
    lse = z.logsumexp(dim, keepdim=True)
    return (z + straight_through(-lse, lse)).exp()


def log_softmax(input, dim=-1, **options):
    return softmax(input, dim, log=True, **options)


@error_scale_of(log_softmax)
def _(input, dim=-1, **options):
    z = _logits(input, **options)
    lse = z.logsumexp(dim, keepdim=True)
    return magnitude(z) + straight_through(lse.abs().clamp(min=1), lse)


def _support(z):
    """The sort only finds the support, so the backward pass does not go through it."""
    ordered = upcast(z.detach().sort(descending=True).values)
    ranks = torch.arange(1, z.shape[-1] + 1, device=z.device)
    count = (ranks * ordered > ordered.cumsum(-1) - 1).sum(-1, keepdim=True)
    return z >= ordered.gather(-1, count - 1), count


def sparsemax(input, dim=-1, causal=False):
    z = _logits(input, causal=causal).movedim(dim, -1)
    support, count = _support(z)
    kept = torch.where(support, upcast(z), 0)
    y = torch.where(support, kept - (kept.sum(-1, keepdim=True) - 1) / count, 0)
    return y.to(input.dtype).movedim(-1, dim)


@error_scale_of(sparsemax)
def _sparsemax_scale(input, dim=-1, causal=False):
    support, count = _support(_logits(input, causal=causal).movedim(dim, -1))
    kept = support * magnitude(input).movedim(dim, -1)
    return (support * (kept + (kept.sum(-1, keepdim=True) + 1) / count)).movedim(-1, dim)


def multi_token_attention(scores, weight, bias=None, sparse=False, **convolution):
    mask = _causal_mask(scores)
    probabilities = (sparsemax if sparse else softmax)(scores.masked_fill(mask, -torch.inf))
    y = F.conv2d(round_both(probabilities), weight, bias, **convolution)
    return y.masked_fill(mask if y.shape[-2:] == mask.shape else _causal_mask(y), 0)


@error_scale_of(multi_token_attention)
def _(scores, weight, bias=None, sparse=False, **convolution):
    probabilities = (_sparsemax_scale if sparse else _softmax_scale)(scores, causal=True)
    bias = bias if bias is None else magnitude(bias)
    return F.conv2d(probabilities, magnitude(weight), bias, **convolution).tril()


def _attention(label="", kernel=(3, 3), dtype=None, groups=1, **options):
    tensors = {"scores": normal(ROWS, 4, 9, 9)}
    tensors["weight"] = normal(6, 4 // groups, *kernel, dtype=dtype)
    tensors["bias"] = normal(6, dtype=dtype)
    return Case(multi_token_attention, label, **tensors | options, groups=groups)


_SOFTMAX = Case(softmax, input=normal(3, ROWS, 19, scale=2), dim=-1)
_LOG_SOFTMAX = Case(log_softmax, **_SOFTMAX.arguments)
_SPARSEMAX = Case(sparsemax, input=normal(3, ROWS, 19, scale=0.5))

PLAIN = [_SOFTMAX, _SPARSEMAX, _attention(padding=1)]

VARIANTS = [
    _SOFTMAX.variant("first-dim", dim=0),
    *(case.variant("scaled", scale=0.4) for case in (_SOFTMAX, _LOG_SOFTMAX)),
    _SOFTMAX.variant("causal-scaled", scale=0.4, causal=True),
    _LOG_SOFTMAX,
    _LOG_SOFTMAX.variant("middle-dim-scaled", dim=-2, scale=0.4),
    _SPARSEMAX.variant("middle-dim", dim=1),
    _SPARSEMAX.variant("causal", causal=True),
    _attention("sparse", sparse=True, bias=None),
    _attention("fp32-parameters", dtype=torch.float32, groups=2, stride=2),
    _attention("uneven", (2, 5), stride=(2, 1), padding=(1, 0)),
    _attention("dilated", (3, 2), padding=(1, 2), dilation=(1, 4)),
]


def _untied_scores(*shape):
    """Multiples of 3/32, whose differences never add up to 1.

    So none lies on sparsemax's threshold, where two right gradients can differ.
    """
    return lambda maker: maker.put(maker.draw(*shape).mul_(32 / 3).round_().mul_(3 / 32))


def _large_attention(batch, channels, length, groups, height, width, sparse=False):
    return Case(
        multi_token_attention,
        scores=_untied_scores(batch, channels, length, length),
        weight=normal(channels, channels // groups, height, width),
        # A bias larger than a probability would hide a wrong convolution from the check.
        bias=normal(channels, scale=1 / length),
        padding=(height // 2, width // 2),
        groups=groups,
        sparse=sparse,
    )


_DENSE, _DEPTHWISE = (2, 4, 4096, 1, 3, 3), (2, 16, 2048, 16, 5, 11)

BENCHMARKS = [
    Benchmark(
        "softmax",
        lambda *shape: _SOFTMAX.variant(input=normal(*shape)),
        [(16384, 4096), (4096, 32768), (1024, 151936)],
        headline=True,
    ),
    Benchmark(
        "sparsemax",
        lambda *shape: _SPARSEMAX.variant(input=_untied_scores(*shape)),
        [(16384, 4096), (1024, 151936)],
    ),
    Benchmark("multi_token_attention", _large_attention, [_DENSE, _DEPTHWISE]),
    Benchmark("sparse_multi_token_attention", partial(_large_attention, sparse=True), [_DENSE]),
]
