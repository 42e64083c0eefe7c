"""Argument handling that several functions share."""

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from stepfuse.errors import InvalidArgumentError, UnsupportedError

HALF_DTYPES = (torch.bfloat16, torch.float16)


def refuse(function: str, **given: bool) -> None:
    """Raises for the first of PyTorch's arguments that was given but cannot be honoured."""
    for name, is_given in given.items():
        if is_given:
            raise UnsupportedError(f"stepfuse.torch.{function} does not support {name}")


def check_tensors(required: dict[str, object], **optional: object) -> None:
    """Names the first argument that is no tensor. For after a failure, to spare valid calls."""
    given = {name: value for name, value in optional.items() if value is not None}
    for name, value in (required | given).items():
        if not isinstance(value, Tensor):
            problem = f"{name} has type {type(value).__name__}, expected a tensor"
            raise InvalidArgumentError(problem) from None


@overload
def as_parameter(parameter: Tensor, activation: Tensor) -> Tensor: ...
@overload
def as_parameter(parameter: Tensor | None, activation: Tensor) -> Tensor | None: ...
def as_parameter(parameter: Tensor | None, activation: Tensor) -> Tensor | None:
    """The library takes the activation's dtype or fp32; any other 16-bit dtype is widened."""
    if parameter is None or parameter.dtype == activation.dtype:
        return parameter
    return parameter.float() if parameter.dtype in HALF_DTYPES else parameter


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype of matrix products, if autocast is on for this tensor."""
    device = "cuda" if tensor.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and tensor.dtype in (torch.float32, *HALF_DTYPES):
        return torch.get_autocast_dtype(device)
    return None


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as autocast would pass it to a matrix product."""
    dtype = autocast_dtype(tensor)
    return tensor if dtype is None else tensor.to(dtype)


def split_scalar(value: float | Tensor) -> tuple[float, Tensor | None]:
    """A schema has no type for "number or tensor", so operators take one of each."""
    return (0.0, value) if isinstance(value, Tensor) else (float(value), None)


def join_scalar(number: float, tensor: Tensor | None) -> float | Tensor:
    return number if tensor is None else tensor


def check_report(
    name: str, report: Tensor | None, like: Tensor, shape: Sequence[int], *, whole: bool = True
) -> bool:
    """Whether the caller gave this tensor to write a report to. One number may have any rank."""
    if report is None:
        return False
    if report.device != like.device:
        raise InvalidArgumentError(f"{name} is on {report.device}, expected {like.device}")
    if (report.shape != shape) if shape else (report.numel() != 1):
        raise InvalidArgumentError(f"{name} has shape {list(report.shape)}, expected {list(shape)}")
    # Copying would round or wrap the result in silence.
    if (report.element_size() < 4) if whole else not report.is_floating_point():
        expected = "32 or 64 bits" if whole else "a floating one"
        raise InvalidArgumentError(f"{name} has dtype {report.dtype}, expected {expected}")
    return True


def check_dim(dim: int, rank: int) -> int:
    """The dimension, counted from the front."""
    if not -rank <= dim < rank:
        raise InvalidArgumentError(f"dim is {dim}, expected {-rank} to {rank - 1}")
    return dim % rank


def promote(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Both in the dtype that PyTorch's arithmetic on them would have."""
    if first.dtype == second.dtype:
        return first, second
    dtype = torch.promote_types(first.dtype, second.dtype)
    return first.to(dtype), second.to(dtype)
