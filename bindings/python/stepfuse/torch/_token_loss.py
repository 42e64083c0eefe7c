"""What cross-entropy and linear cross-entropy share."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from stepfuse._indices import check_targets
from stepfuse.errors import InvalidArgumentError, UnsupportedError
from stepfuse.torch._arguments import (
    as_parameter,
    check_report,
    join_scalar,
    new_counter,
    split_scalar,
)
from stepfuse.torch._custom_op import fields
from stepfuse.torch._launch import empty_floats, is_readable

Reduction = Literal["mean", "sum", "none"]

# The first results of both forward operators.
LOSS_RESULTS = "loss lse z_loss prediction invalid_count"


class LossOptions(NamedTuple):
    target: Tensor
    class_weight: Tensor | None
    token_weight: Tensor | None
    ignore_index: int
    reduction: str
    label_smoothing: float
    z_loss_scale: float
    softcap: float | None
    denominator: float
    denominator_tensor: Tensor | None


def loss_options(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    token_weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    z_loss_scale: float,
    softcap: float | None,
    denominator: float | Tensor | None,
) -> tuple[Any, ...]:
    """The public arguments in the order of `LossOptions`."""
    if target.is_floating_point():
        raise UnsupportedError(
            f"target has dtype {target.dtype}, expected class indices:"
            " probabilities are not supported"
        )
    if reduction not in ("mean", "sum", "none"):
        raise InvalidArgumentError(f"reduction is {reduction!r}, expected mean, sum or none")
    if denominator is None:
        denominator = 0.0
    elif not isinstance(denominator, Tensor) and (torch.compiler.is_compiling() or not denominator):
        # The library reads the number 0 as "not given", and a graph would fix any number for good.
        denominator = input.new_ones((), dtype=torch.float32) * denominator
    return (
        target,
        as_parameter(weight, input),
        token_weight,
        ignore_index,
        reduction,
        label_smoothing,
        z_loss_scale,
        softcap,
        *split_scalar(denominator),
    )


def loss_fields(options: Sequence[Any]) -> dict[str, Any]:
    result = fields(LossOptions, options)
    result["denominator"] = join_scalar(result["denominator"], result.pop("denominator_tensor"))
    return result


def loss_outputs(input: Tensor, reduction: str, reports: Sequence[bool]) -> dict[str, Any]:
    """LOSS_RESULTS, by field. `reports` says which of the last three to make."""
    tokens = input.shape[:-1]
    reduced = reduction != "none"
    return {
        "loss" if reduced else "token_loss": empty_floats(input, () if reduced else tokens),
        "lse": empty_floats(input, tokens),
        "z_loss": empty_floats(input, ()) if reports[0] else None,
        "prediction": input.new_empty(tokens, dtype=torch.int64) if reports[1] else None,
        "invalid_count": new_counter(input, reports[2]),
    }


def refuse_invalid_targets(
    name: str, inputs: dict[str, Any], vocab: int, reports: Sequence[bool], most: int | None = None
) -> None:
    """On the CPU, unless the caller is counting them. At `most` so many tokens may be kept."""
    if not reports[2] and is_readable(inputs["target"]):
        check_targets(name, inputs["target"], vocab, inputs["ignore_index"], most)


def upstream_field(dloss: Tensor, reduction: str) -> dict[str, Any]:
    return {"dtoken_loss" if reduction == "none" else "dloss": dloss}


def wanted_reports(
    target: Tensor,
    z_loss_out: Tensor | None,
    prediction_out: Tensor | None,
    invalid_count: Tensor | None,
) -> list[bool]:
    if z_loss_out is None and prediction_out is None and invalid_count is None:
        return [False, False, False]
    return [
        check_report("z_loss_out", z_loss_out, target, ()),
        check_report("prediction_out", prediction_out, target, target.shape),
        check_report("invalid_count", invalid_count, target, ()),
    ]


def deliver(
    results: Sequence[Any],
    z_loss_out: Tensor | None,
    prediction_out: Tensor | None,
    invalid_count: Tensor | None,
) -> Tensor:
    """Returns the loss, having put the reports in the caller's tensors.

    The operators do not write these themselves, since one that mutates cannot have a derivative.
    """
    if z_loss_out is not None:
        z_loss_out.copy_(results[2])
    if prediction_out is not None:
        prediction_out.copy_(results[3])
    if invalid_count is not None:
        invalid_count.add_(results[4])
    loss: Tensor = results[0]
    return loss
