"""Each token's log-probability under a linear head, for losses such as DPO's and GRPO's."""

from typing import Literal, TypedDict, overload

from torch import Tensor
from typing_extensions import Unpack

from stepfuse.torch._operators import raw
from stepfuse.torch._operators.loss_arguments import as_head
from stepfuse.torch._runtime.arguments import as_parameter, autocast, check_report


class _Options(TypedDict, total=False):
    linear_bias: Tensor | None
    temperature: float
    softcap: float | None
    ignore_index: int
    max_kept_tokens: int | None
    max_workspace_bytes: int | None
    invalid_count: Tensor | None


@overload
def token_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_entropy: Literal[False] = False,
    return_prediction: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def token_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_entropy: Literal[True],
    return_prediction: bool = False,
    **options: Unpack[_Options],
) -> tuple[Tensor, ...]: ...
@overload
def token_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_entropy: bool = False,
    return_prediction: bool = False,
    **options: Unpack[_Options],
) -> Tensor | tuple[Tensor, ...]: ...
def token_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    return_prediction: bool = False,
    max_kept_tokens: int | None = None,
    max_workspace_bytes: int | None = None,
    invalid_count: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """`log_softmax(linear(input, linear_weight, linear_bias) / temperature)` at each `target`.

    `input` is [..., hidden], and `target` and the fp32 result are [...]. The logits are made a
    piece at a time, in both passes. With either `return_` option the result is a tuple: the
    log-probabilities, then the entropies, then the predictions.

    A target out of range is an `IndexError`. On a GPU, which is not waited for, or with
    `invalid_count`, it makes that token's results NaN.

    Args:
        softcap: takes the logits as `softcap * tanh(logits / softcap)`, before the temperature.
        ignore_index: a token with this target has log-probability 0, entropy 0 and no gradient.
        return_entropy: also gives the entropy of each token's distribution, in nats and in fp32.
            It has a gradient too.
        return_prediction: also gives each token's likeliest class, or -1 if the token is ignored
            or its results are NaN.
        max_kept_tokens: a bound on the targets that are not ignored, so that no GEMM work goes to
            the rest. Any more count as out of range.
        max_workspace_bytes: a limit on scratch memory, which sets the size of the pieces.
        invalid_count: has the number of targets out of range added to it.
    """
    input, linear_weight = autocast(input), as_head(linear_weight)
    counts_invalid = check_report("invalid_count", invalid_count, target, ())
    log_prob, entropy, prediction, invalid = raw.token_log_probs_forward(
        input,
        linear_weight,
        target,
        as_parameter(linear_bias, input),
        temperature,
        softcap,
        ignore_index,
        max_kept_tokens,
        (return_entropy, return_prediction, counts_invalid),
        max_workspace_bytes,
    )
    if invalid_count is not None:
        invalid_count.add_(invalid)
    extras = [extra for extra in (entropy, prediction) if extra is not None]
    return (log_prob, *extras) if extras else log_prob
