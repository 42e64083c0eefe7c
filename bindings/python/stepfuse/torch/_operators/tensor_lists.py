"""Concatenating and splitting, with one strided copy for each piece.

These operators take or give a list, which `backward_of` cannot, so their autograd is written out:
once for the dispatcher, which passes lists whole, and once for eager calls, which spread them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepfuse.errors import InvalidArgumentError
from stepfuse.torch._runtime.arguments import check_dim
from stepfuse.torch._runtime.custom_op import custom_op
from stepfuse.torch._runtime.launch import launch
from stepfuse.torch._runtime.outputs import empty_as
from stepfuse.torch._runtime.private import is_plain_eager


@custom_op(returns="whole")
def concat_forward(pieces: Sequence[Tensor], dim: int) -> Tensor:
    sizes = [piece.shape[dim] for piece in pieces]
    shape, dtype = list(pieces[0].shape), pieces[0].dtype
    shape[dim] = sum(sizes)
    for piece in pieces:
        if piece.dtype != dtype:
            dtype = torch.promote_types(dtype, piece.dtype)
    whole = pieces[0].new_empty(shape, dtype=dtype)
    for piece, place in zip(pieces, whole.split_with_sizes(sizes, dim), strict=True):
        # The library converts only between floats.
        source = piece if piece.is_floating_point() else piece.to(dtype)
        launch("copy", {"out": place}, max_workspace_bytes=0, x=source)
    return whole


@custom_op(returns="pieces[]")
def split_forward(whole: Tensor, sizes: Sequence[int], dim: int) -> list[Tensor]:
    pieces = []
    for place in whole.split_with_sizes(sizes, dim):
        pieces.append(empty_as(place))
        launch("copy", {"out": pieces[-1]}, max_workspace_bytes=0, x=place)
    return pieces


def _save_sizes(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    pieces, ctx.dim = inputs
    ctx.sizes = [piece.shape[ctx.dim] for piece in pieces]


def _save_dim(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.dim = inputs[-1]


def _concat_backward(ctx: Any, dwhole: Tensor) -> Any:
    """Views, which cost nothing where the next operator takes their strides."""
    return list(dwhole.split_with_sizes(ctx.sizes, ctx.dim)), None


def _split_backward(ctx: Any, dpieces: Sequence[Tensor]) -> Any:
    return _joined(dpieces, ctx.dim), None, None


concat_forward.save, concat_forward.backward = _save_sizes, _concat_backward
split_forward.save, split_forward.backward = _save_dim, _split_backward


class _Concat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dim: int, *pieces: Tensor) -> Tensor:
        _save_sizes(ctx, (pieces, dim), None)
        return concat_forward.function(pieces, dim)

    @staticmethod
    def backward(ctx: Any, dwhole: Tensor) -> Any:
        return None, *_concat_backward(ctx, dwhole)[0]


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, sizes: Sequence[int], dim: int) -> tuple[Tensor, ...]:
        ctx.dim = dim
        return tuple(split_forward.function(whole, sizes, dim))

    @staticmethod
    def backward(ctx: Any, *dpieces: Tensor) -> Any:
        return _split_backward(ctx, dpieces)


def _joined(pieces: Sequence[Tensor], dim: int) -> Tensor:
    whole: Tensor
    if is_plain_eager(pieces):
        whole = _Concat.apply(dim, *pieces)  # type: ignore[no-untyped-call]
    else:
        whole = concat_forward.overload(list(pieces), dim)
    return whole


def concat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat`. The result is contiguous."""
    if not tensors:
        raise InvalidArgumentError("tensors is empty, expected at least one")
    first = tensors[0]
    dim = check_dim(dim, first.dim())
    others = first.shape[:dim] + first.shape[dim + 1 :]
    for index, piece in enumerate(tensors):
        if piece.dim() != first.dim() or piece.shape[:dim] + piece.shape[dim + 1 :] != others:
            raise InvalidArgumentError(
                f"tensor {index} has shape {list(piece.shape)},"
                f" expected the first's {list(first.shape)} but for dimension {dim}"
            )
        if piece.device != first.device:
            raise InvalidArgumentError(
                f"tensor {index} is on {piece.device}, expected the first's {first.device}"
            )
    return _joined(tensors, dim)


def split(
    tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0
) -> tuple[Tensor, ...]:
    """`torch.split`, but each piece is a contiguous copy and not a view."""
    dim = check_dim(dim, tensor.dim())
    sizes = _sizes(split_size_or_sections, tensor.shape[dim])
    if is_plain_eager((tensor,)):
        return tuple(_Split.apply(tensor, sizes, dim))  # type: ignore[no-untyped-call]
    return tuple(split_forward.overload(tensor, sizes, dim))


def _sizes(given: int | Sequence[int], length: int) -> list[int]:
    if isinstance(given, Sequence):
        if given and sum(given) == length and all(size >= 0 for size in given):
            return list(given)
    elif given > 0:
        return [min(given, length - start) for start in range(0, max(length, 1), given)]
    raise InvalidArgumentError(
        f"split_size_or_sections is {given}, expected a positive size or sizes that add up to"
        f" {length}"
    )
