"""Outputs of the array functions whose shape or layout the headers' comments cannot describe."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from stepfuse._call import Call
from stepfuse._shapes import common_shape, convolved_length, shape_of
from stepfuse._types import Array, DType, MaybeArray, Output


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class CrossEntropyResult:
    """The outputs of any cross-entropy's forward pass. Those not asked for are None.

    Attributes:
        loss: One float32, which includes `z_loss`. With reduction "none" it is `token_loss`.
        z_loss: One float32.
        token_loss: [...] float32.
        lse: [...] float32: each token's log-sum-exp, for a backward pass that is given logits.
        target_sum: [...] float32: each token's weighted class probabilities, summed, likewise.
        prediction: [...], of target's dtype: the largest logit's index, or -1 if ignored.
        dlogits, dx, dweight, dbias: The gradients of `dloss * sum(loss)`.
    """

    loss: MaybeArray
    z_loss: MaybeArray
    token_loss: MaybeArray
    lse: MaybeArray
    target_sum: MaybeArray = None
    prediction: MaybeArray = None
    dlogits: MaybeArray = None
    dx: MaybeArray = None
    dweight: MaybeArray = None
    dbias: MaybeArray = None


def token_losses(
    call: Call, reduction: str, loss: Output, token_loss: Output, shape: Sequence[int] | None = None
) -> tuple[MaybeArray, MaybeArray]:
    """Cross-entropy's `loss` and `token_loss`, which with no reduction are the same array.

    `shape` is the tokens', where that is not the target's.
    """
    target = call["target"]
    if reduction == "none" and loss is True:
        wanted = True if token_loss is False else token_loss
        losses = call.optional("token_loss", wanted, target, shape, "float32")
        return losses, losses
    total = call.optional("loss", loss, target, (), "float32")
    return total, call.optional("token_loss", token_loss, target, shape, "float32")


def distillation_losses(
    call: Call, reduction: str, loss: Output, token_loss: Array | None
) -> tuple[MaybeArray, MaybeArray]:
    """As `token_losses`, but `token_loss` is allocated only to stand for the loss."""
    x = call["x"]
    if reduction == "none" and loss is True:
        losses = call.output("token_loss", token_loss, x, shape_of(x)[:-1], "float32")
        return losses, losses
    total = call.optional("loss", loss, x, (), "float32")
    return total, call.output("token_loss", token_loss, None)


def broadcast_result(call: Call, out: Array | None, dtype: DType | None, *inputs: str) -> Array:
    """The result of an element-by-element operator, to which its inputs are broadcast."""
    shapes = [shape_of(call[field]) for field in inputs]
    shape = common_shape(*shapes) if len(shapes) > 1 else None
    out = call.output("out", out, call[inputs[0]], shape, dtype)
    for field in inputs:
        call.broadcast(field, shape_of(out))
    return out


def product(
    call: Call, out: Array | None, transpose_a: bool, transpose_b: bool, dtype: DType | None
) -> Array:
    """A matrix product's result. The operands' leading axes and the addend are broadcast."""
    a, b, shape = call["a"], call["b"], None
    if min(len(shape_of(a)), len(shape_of(b))) >= 2:
        batch = common_shape(a.shape[:-2], b.shape[:-2])
        shape = (*batch, a.shape[-1 if transpose_a else -2], b.shape[-2 if transpose_b else -1])
        call.broadcast("a", batch + a.shape[-2:])
        call.broadcast("b", batch + b.shape[-2:])
        call.broadcast("addend", shape)
    return call.output("out", out, a, shape, dtype)


def convolved(call: Call, out: Array | None, stride: int, padding: int, dilation: int) -> Array:
    """Multi-token attention's result, which is square, so the heights decide its size."""
    scores, weight, shape = call["scores"], call["weight"], None
    if len(shape_of(scores)) == len(shape_of(weight)) == 4:
        outputs = convolved_length(
            scores.shape[2],
            weight.shape[2],
            call.count("stride_height", stride, least=1),
            call.count("padding_height", padding),
            call.count("dilation_height", dilation, least=1),
        )
        shape = (len(scores), len(weight), outputs, outputs)
    return call.output("y", out, scores, shape)


def table_gradient(call: Call, dweight: Array | None, weight: Array | None) -> Array:
    """An embedding's gradient, for which only `weight` can give the size of the vocabulary."""
    if dweight is None:
        call.check("weight", weight)
    return call.output("dweight", dweight, weight)


def input_gradient(call: Call, dx: Output) -> MaybeArray:
    """A linear layer's, which is wanted even where its x is not given."""
    shape = (*shape_of(call["dy"])[:1], *shape_of(call["weight"])[-1:])
    return call.optional("dx", dx, call["dy"], shape)


def rope_tables(
    call: Call, cos: Array | None, sin: Array | None, rotary_dim: int, dtype: DType
) -> tuple[Array, Array]:
    """The library has no rotary_dim but the tables' width, so given tables are checked here."""
    positions = call["positions"]
    call.check("positions", positions)
    shape = (*positions.shape, call.count("rotary_dim", rotary_dim, multiple_of=2) // 2)
    cos = call.output("cos", cos, positions, shape, dtype)
    sin = call.output("sin", sin, positions, shape, dtype)
    if cos.shape != shape:
        raise call.error("cos", f"has shape {list(cos.shape)}, expected {list(shape)}")
    return cos, sin


def group_norm_result(call: Call, out: Array | None) -> Array:
    """Stored as x is, with channels first or last."""
    if out is None and _has_channels_last(call["x"]):
        out = _empty_channels_last(call, call["x"])
    return call.output("y", out, call["x"])


def group_norm_gradients(call: Call, dx: Output, dbias: Output) -> tuple[MaybeArray, MaybeArray]:
    """`dy` and `dx` are stored as x is. A new `dbias` has weight's dtype, or else x's."""
    x, dy, weight = call["x"], call["dy"], call["weight"]
    if _has_channels_last(x):
        if shape_of(dy) == x.shape and not _has_channels_last(dy):
            call.copy_to("dy", _empty_channels_last(call, dy))
        if dx is True:
            dx = _empty_channels_last(call, x)
    dx = call.optional("dx", dx, x)
    return dx, call.optional("dbias", dbias, x if weight is None else weight, shape_of(x)[1:2])


def _has_channels_last(x: Array | None) -> bool:
    """Whether each sample is dense with its channels innermost, and in no other order."""
    if x is None or x.ndim < 3 or x.size == 0:
        return False
    sample = x[0]
    return (
        not sample.flags.c_contiguous
        and sample.transpose(*range(1, sample.ndim), 0).flags.c_contiguous
    )


def _empty_channels_last(call: Call, like: Array) -> Array:
    batch, channels, *positions = like.shape
    stored = call.empty((batch, *positions, channels), like.dtype)
    return stored.transpose(0, like.ndim - 1, *range(1, like.ndim - 1))
