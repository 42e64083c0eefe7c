"""Embedding, matmul, and the operators that only move or scale values."""

import torch
import torch.nn.functional as F

from reference.case import Benchmark, Case
from reference.inputs import ROWS, indices, normal, positive
from reference.norm import FLUX, FP32
from reference.precision import round_gradient, scaled


def embedding(input, weight, padding_idx=None, dtype=None):
    return F.embedding(input, weight, padding_idx)


def matmul(input, other, addend=None, alpha=1.0, beta=1.0, dtype=None):
    a, b = input, other
    broadcasts = min(a.dim(), b.dim()) > 2 and a.shape[:-2] != b.shape[:-2]
    if broadcasts:  # Each repeat's gradient is rounded before autograd sums them.
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (round_gradient(x.expand(*batch, -1, -1)) for x in (a, b))
    y = scale_add(a @ b, addend, alpha, beta)
    return round_gradient(y) if broadcasts or dtype else y


def copy(input, dtype=None):
    return input.clone()


def scale_add(input, other=None, alpha=1.0, beta=1.0, dtype=None):
    return scaled(input, alpha) if other is None else scaled(input, alpha) + scaled(other, beta)


def concat(tensors, dim=0):
    return torch.cat(tensors, dim)


def split(tensor, split_size_or_sections, dim=0):
    return tuple(piece.contiguous() for piece in tensor.split(split_size_or_sections, dim))


def _matmul(label, a, b, **options):
    return Case(matmul, label, input=normal(*a), other=normal(*b), **options)


def _transposed(function, input, other):
    return function(input, other.mT)


def _concat(label, dim, *pieces):
    named = {f"piece{i}": piece for i, piece in enumerate(pieces)}
    return Case(concat, label, via=lambda f, **given: f(tuple(given.values()), dim), **named)


def _split(whole, share):
    """Cuts the tokens in two, with one part in `share` going first."""

    def via(function, tensor):
        first = tensor.shape[1] // share
        return function(tensor, [first, tensor.shape[1] - first], 1)

    return Case(split, via=via, tensor=whole)


def _times_the_rows(times):
    return lambda maker: maker.normal(2, times * maker.rows, 3, 8)


_X = normal(ROWS, 9)
_EMBEDDING = Case(embedding, weight=normal(6, 12), input=indices(6, 3, ROWS))

PLAIN = [
    _EMBEDDING,
    _matmul("", (2, ROWS, 8), (16, 8), via=_transposed),
    Case(copy, input=_X),
    Case(scale_add, input=_X, other=_X, alpha=0.3, beta=positive(dtype=FP32)),
    _concat("", 1, _times_the_rows(1), _times_the_rows(2)),
    _split(_times_the_rows(3), 3),
]

VARIANTS = [
    _EMBEDDING.variant("padding", padding_idx=-2),
    _EMBEDDING.variant("rounded-table", weight=normal(6, 12, dtype=FP32), dtype=torch.bfloat16),
    _matmul("batched", (3, ROWS, 8), (3, 8, 7)),
    _matmul("rank-4", (2, 3, ROWS, 8), (2, 3, 7, 8), via=_transposed),
    _matmul("broadcast", (2, 1, ROWS, 8), (3, 8, 7)),
    _matmul("vector-matrix", (8,), (8, ROWS)),
    _matmul("matrix-vector", (3, ROWS, 8), (8,)),
    _matmul("dot", (8,), (8,)),
    _matmul("addend", (ROWS, 8), (8, 7), addend=normal(7), alpha=0.3, beta=0.5),
    _matmul("fp32-result", (ROWS, 8), (8, 7), dtype=FP32),
    Case(copy, "cast", input=_X, dtype=torch.float16),
    Case(scale_add, "one-input", input=_X, alpha=positive(dtype=FP32), dtype=FP32),
    _concat("first-dim", 0, normal(ROWS, 7)),
    _concat("last-dim", -1, normal(ROWS, 7), normal(ROWS, 0), normal(ROWS, 2)),
    Case(split, "equal-pieces", tensor=_times_the_rows(3), split_size_or_sections=3, dim=-1),
]

# FLUX has 512 tokens of text among 4,608.
_TEXT_SHARE = 9


def _large_concat(batch, tokens, width):
    text = tokens // _TEXT_SHARE
    return _concat("", 1, normal(batch, text, width), normal(batch, tokens - text, width))


BENCHMARKS = [
    Benchmark("scale", lambda *shape: Case(scale_add, input=normal(*shape), alpha=0.3), FLUX),
    Benchmark("concat", _large_concat, FLUX),
    Benchmark("split", lambda *shape: _split(normal(*shape), _TEXT_SHARE), FLUX),
    Benchmark(
        "batched_matmul",
        lambda *shape: _matmul("", shape[:-1], shape[:-3] + shape[-2:]),
        [(96, 1024, 128, 1024), (4, 24, 1024, 1024, 128)],  # batch sizes, m, k, n
    ),
]
