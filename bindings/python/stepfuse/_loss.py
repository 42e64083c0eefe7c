"""Cross-entropy, of logits or fused with the linear layer that makes them: loss.h."""

from __future__ import annotations

from dataclasses import dataclass

from stepfuse._call import Call
from stepfuse._types import Array, MaybeArray, Output, Reduction, Scalar


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class CrossEntropyResult:
    """The outputs of either cross-entropy's forward pass. Those not asked for are None.

    Attributes:
        loss: One float32, which includes `z_loss`. With reduction "none" it is `token_loss`.
        z_loss: One float32.
        token_loss: [...] float32.
        lse: [...] float32: each token's log-sum-exp, for the backward pass.
        prediction: [...], of target's dtype: the largest logit's index, or -1 if ignored.
        dlogits, dx, dweight, dbias: The gradients of `dloss * sum(loss)`.
    """

    loss: MaybeArray
    z_loss: MaybeArray
    token_loss: MaybeArray
    lse: MaybeArray
    prediction: MaybeArray
    dlogits: MaybeArray = None
    dx: MaybeArray = None
    dweight: MaybeArray = None
    dbias: MaybeArray = None


def cross_entropy_forward(
    logits: Array,
    target: Array,
    *,
    class_weight: Array | None = None,
    token_weight: Array | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss_scale: float = 0.0,
    softcap: float | None = None,
    reduction: Reduction = "mean",
    denominator: Scalar | None = None,
    loss: Output = True,
    z_loss: Output = False,
    token_loss: Output = False,
    lse: Output = True,
    prediction: Output = False,
    invalid_count: Array | None = None,
    dloss: Scalar = 1.0,
    dlogits: Output = False,
) -> CrossEntropyResult:
    """Cross-entropy over the last axis, and with `dlogits`, its gradient in the same pass.

    A mean over no kept tokens is 0. A target outside [0, vocab) that is not `ignore_index` is
    invalid. That is an error, or on a GPU or with `invalid_count`, makes the loss NaN.

    Args:
        logits: [..., vocab].
        target: [...] int32 or int64.
        class_weight: [vocab]. A mean divides by the sum of the kept targets' weights.
        token_weight: [...]. Multiplies each token's loss, and leaves a mean's divisor alone.
        z_loss_scale: Adds `z_loss_scale * logsumexp(logits)**2` to each token's loss.
        softcap: Replaces the logits with `softcap * tanh(logits / softcap)`.
        denominator: Replaces a mean's divisor, as with the kept tokens of all micro-batches.
        invalid_count: One int32, to which the number of invalid targets is added.
        dlogits: May be `logits`.
    """
    call = Call(
        "cross_entropy_forward",
        logits=logits,
        target=target,
        class_weight=class_weight,
        token_weight=token_weight,
    )
    call.scalars(denominator=denominator, dloss=dloss)
    call.write(invalid_count=invalid_count)
    result = CrossEntropyResult(
        **_loss_outputs(call, reduction, loss, z_loss, token_loss, lse, prediction),
        dlogits=call.optional("dlogits", dlogits, logits),
    )
    call.indices("target", "logits", -1)
    call.run(
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss_scale=z_loss_scale,
        softcap=softcap,
        reduction=reduction,
    )
    return result


def cross_entropy_backward(
    logits: Array,
    target: Array,
    *,
    lse: Array,
    class_weight: Array | None = None,
    token_weight: Array | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss_scale: float = 0.0,
    softcap: float | None = None,
    reduction: Reduction = "mean",
    denominator: Scalar | None = None,
    dloss: Scalar = 1.0,
    dtoken_loss: Array | None = None,
    dlogits: Array | None = None,
) -> Array:
    """Returns `dlogits`, the gradient of `dloss * loss`. It may be `logits`.

    Args:
        dtoken_loss: [...]. With reduction "none", each token's upstream gradient.
    """
    call = Call(
        "cross_entropy_backward",
        logits=logits,
        target=target,
        class_weight=class_weight,
        token_weight=token_weight,
        lse=lse,
        dtoken_loss=dtoken_loss,
    )
    call.scalars(denominator=denominator, dloss=dloss)
    dlogits = call.output("dlogits", dlogits, logits)
    call.run(
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss_scale=z_loss_scale,
        softcap=softcap,
        reduction=reduction,
    )
    return dlogits


def linear_cross_entropy_forward(
    x: Array,
    weight: Array,
    target: Array,
    *,
    bias: Array | None = None,
    class_weight: Array | None = None,
    token_weight: Array | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss_scale: float = 0.0,
    softcap: float | None = None,
    reduction: Reduction = "mean",
    denominator: Scalar | None = None,
    max_kept_tokens: int | None = None,
    loss: Output = True,
    z_loss: Output = False,
    token_loss: Output = False,
    lse: Output = True,
    prediction: Output = False,
    invalid_count: Array | None = None,
    dloss: Scalar = 1.0,
    dx: Output = False,
    dweight: Output = False,
    dbias: Output = False,
    accumulate: bool = False,
    max_workspace_bytes: int | None = None,
) -> CrossEntropyResult:
    """`cross_entropy_forward` of `x @ weight.T + bias`, which makes the logits a piece at a time.

    Asking for the gradients here takes three GEMMs in all; a separate backward pass makes it four.

    Args:
        x: [..., hidden].
        weight: [vocab, hidden].
        bias: [vocab].
        max_kept_tokens: A bound on the tokens that are not ignored, which spares the GEMMs the
            rest. Kept tokens beyond it are invalid.
        accumulate: Adds to `dweight` and `dbias`.
        max_workspace_bytes: The most scratch memory to allocate. Less means smaller, slower pieces.
    """
    call = Call(
        "linear_cross_entropy_forward",
        x=x,
        weight=weight,
        bias=bias,
        target=target,
        class_weight=class_weight,
        token_weight=token_weight,
    )
    call.scalars(denominator=denominator, dloss=dloss)
    call.write(invalid_count=invalid_count)
    result = CrossEntropyResult(
        **_loss_outputs(call, reduction, loss, z_loss, token_loss, lse, prediction),
        dx=call.optional("dx", dx, x),
        dweight=call.optional("dweight", dweight, weight),
        dbias=call.optional("dbias", dbias, bias),
    )
    call.indices("target", "weight", 0)
    call.accumulate(accumulate, "dweight", "dbias")
    call.run(
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss_scale=z_loss_scale,
        softcap=softcap,
        reduction=reduction,
        max_kept_tokens=max_kept_tokens,
        max_workspace_bytes=max_workspace_bytes,
    )
    return result


def linear_cross_entropy_backward(
    x: Array,
    weight: Array,
    target: Array,
    *,
    lse: Array,
    bias: Array | None = None,
    class_weight: Array | None = None,
    token_weight: Array | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss_scale: float = 0.0,
    softcap: float | None = None,
    reduction: Reduction = "mean",
    denominator: Scalar | None = None,
    max_kept_tokens: int | None = None,
    dloss: Scalar = 1.0,
    dtoken_loss: Array | None = None,
    dx: Output = True,
    dweight: Output = True,
    dbias: Output = True,
    accumulate: bool = False,
    max_workspace_bytes: int | None = None,
) -> tuple[MaybeArray, MaybeArray, MaybeArray]:
    """Returns `(dx, dweight, dbias)`. `dloss` and `dtoken_loss` are `cross_entropy_backward`'s."""
    call = Call(
        "linear_cross_entropy_backward",
        x=x,
        weight=weight,
        bias=bias,
        target=target,
        class_weight=class_weight,
        token_weight=token_weight,
        lse=lse,
        dtoken_loss=dtoken_loss,
    )
    call.scalars(denominator=denominator, dloss=dloss)
    gradients = (
        call.optional("dx", dx, x),
        call.optional("dweight", dweight, weight),
        call.optional("dbias", dbias, bias),
    )
    call.accumulate(accumulate, "dweight", "dbias")
    call.run(
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss_scale=z_loss_scale,
        softcap=softcap,
        reduction=reduction,
        max_kept_tokens=max_kept_tokens,
        max_workspace_bytes=max_workspace_bytes,
    )
    return gradients


def _loss_outputs(
    call: Call,
    reduction: Reduction,
    loss: Output,
    z_loss: Output,
    token_loss: Output,
    lse: Output,
    prediction: Output,
) -> dict[str, MaybeArray]:
    target = call["target"]
    per_token = reduction == "none" and loss is True
    if per_token:
        loss, token_loss = False, True if token_loss is False else token_loss
    outputs = {
        "loss": call.optional("loss", loss, target, (), "float32"),
        "z_loss": call.optional("z_loss", z_loss, target, (), "float32"),
        "token_loss": call.optional("token_loss", token_loss, target, dtype="float32"),
        "lse": call.optional("lse", lse, target, dtype="float32"),
        "prediction": call.optional("prediction", prediction, target),
    }
    if per_token:
        outputs["loss"] = outputs["token_loss"]
    return outputs
