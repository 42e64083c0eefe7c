# Generated from the headers by `make bindings`; do not edit.
"""The operators as functions of NumPy and CuPy arrays."""

# ruff: noqa: E501
from __future__ import annotations

from typing import Literal

from stepfuse import _special_outputs as special
from stepfuse._call import Call
from stepfuse._shapes import halved, padded, shape_of
from stepfuse._special_outputs import CrossEntropyResult
from stepfuse._types import Array, DType, MaybeArray, Output, Scalar


def swiglu_forward(
    gate: Array,
    up: Array,
    *,
    gate_multiplier: float = 1.0,
    down_multiplier: float = 1.0,
    out: Array | None = None,
) -> Array:
    """Runs `stepfuse_swiglu_forward`, and returns `y`.

    SwiGLU:   u = gate_multiplier * gate      y = u * sigmoid(u) * up * down_multiplier

    Give gate and up, or gate_up alone.

    Args:
        gate: [..., width] float
        up: like gate
        gate_multiplier: default 1
        down_multiplier: default 1
        out: out [..., width] T; may be gate or up
    """
    call = Call("swiglu_forward", gate=gate, up=up)
    y = call.output("y", out, gate)
    call.run(gate_multiplier=gate_multiplier, down_multiplier=down_multiplier)
    return y


def packed_swiglu_forward(
    gate_up: Array,
    *,
    gate_multiplier: float = 1.0,
    down_multiplier: float = 1.0,
    out: Array | None = None,
) -> Array:
    """Runs `stepfuse_swiglu_forward`, and returns `y`.

    SwiGLU:   u = gate_multiplier * gate      y = u * sigmoid(u) * up * down_multiplier

    Give gate and up, or gate_up alone.

    Args:
        gate_up: [..., 2 * width] float; packs gate and up
        gate_multiplier: default 1
        down_multiplier: default 1
        out: out [..., width] T; may be gate or up
    """
    call = Call("swiglu_forward", gate_up=gate_up)
    y = call.output("y", out, gate_up, (*shape_of(gate_up)[:-1], *halved(shape_of(gate_up)[-1:])))
    call.run(gate_multiplier=gate_multiplier, down_multiplier=down_multiplier)
    return y


def swiglu_backward(
    dy: Array,
    gate: Array,
    up: Array,
    *,
    gate_multiplier: float = 1.0,
    down_multiplier: float = 1.0,
    dgate: Output = True,
    dup: Output = True,
    y: Array | None = None,
) -> tuple[MaybeArray, MaybeArray]:
    """Runs `stepfuse_swiglu_backward`, and returns `dgate, dup`.

      e = dy * down_multiplier      s = sigmoid(u)
      dup = e * u * s               dgate = e * up * gate_multiplier * (s + u * s * (1 - s))

    Ask for either or both of dgate and dup, or for dgate_up, whichever form the inputs take.

    Args:
        dy: [..., width] T
        gate: [..., width] float
        up: like gate
        gate_multiplier: default 1
        down_multiplier: default 1
        dgate: optional out, like dy; may be gate or dy
        dup: optional out, like dy; may be up or dy
        y: optional out, like dy; may be dy: the forward result, rebuilt
    """
    call = Call("swiglu_backward", dy=dy, gate=gate, up=up)
    call.write(y=y)
    dgate = call.optional("dgate", dgate, gate)
    dup = call.optional("dup", dup, up)
    call.run(gate_multiplier=gate_multiplier, down_multiplier=down_multiplier)
    return dgate, dup


def packed_swiglu_backward(
    dy: Array,
    gate_up: Array,
    *,
    gate_multiplier: float = 1.0,
    down_multiplier: float = 1.0,
    dgate_up: Array | None = None,
    y: Array | None = None,
) -> Array:
    """Runs `stepfuse_swiglu_backward`, and returns `dgate_up`.

      e = dy * down_multiplier      s = sigmoid(u)
      dup = e * u * s               dgate = e * up * gate_multiplier * (s + u * s * (1 - s))

    Ask for either or both of dgate and dup, or for dgate_up, whichever form the inputs take.

    Args:
        dy: [..., width] T
        gate_up: [..., 2 * width] float; packs gate and up
        gate_multiplier: default 1
        down_multiplier: default 1
        dgate_up: optional out [..., 2 * width] T; packs dgate and dup; may be gate_up
        y: optional out, like dy; may be dy: the forward result, rebuilt
    """
    call = Call("swiglu_backward", dy=dy, gate_up=gate_up)
    call.write(y=y)
    dgate_up = call.output("dgate_up", dgate_up, gate_up)
    call.run(gate_multiplier=gate_multiplier, down_multiplier=down_multiplier)
    return dgate_up


def geglu_forward(
    gate: Array,
    up: Array,
    *,
    approximate: Literal["none", "tanh"] = "none",
    out: Array | None = None,
) -> Array:
    """Runs `stepfuse_geglu_forward`, and returns `y`.

    GeGLU:   y = gelu(gate) * up

    Give gate and up, or gate_up alone.

    Args:
        gate: [..., width] float
        up: like gate
        approximate: default NONE
        out: out [..., width] T; may be gate or up
    """
    call = Call("geglu_forward", gate=gate, up=up)
    y = call.output("y", out, gate)
    call.run(approximate=approximate)
    return y


def packed_geglu_forward(
    gate_up: Array, *, approximate: Literal["none", "tanh"] = "none", out: Array | None = None
) -> Array:
    """Runs `stepfuse_geglu_forward`, and returns `y`.

    GeGLU:   y = gelu(gate) * up

    Give gate and up, or gate_up alone.

    Args:
        gate_up: [..., 2 * width] float; packs gate and up
        approximate: default NONE
        out: out [..., width] T; may be gate or up
    """
    call = Call("geglu_forward", gate_up=gate_up)
    y = call.output("y", out, gate_up, (*shape_of(gate_up)[:-1], *halved(shape_of(gate_up)[-1:])))
    call.run(approximate=approximate)
    return y


def geglu_backward(
    dy: Array,
    gate: Array,
    up: Array,
    *,
    approximate: Literal["none", "tanh"] = "none",
    dgate: Output = True,
    dup: Output = True,
    y: Array | None = None,
) -> tuple[MaybeArray, MaybeArray]:
    """Runs `stepfuse_geglu_backward`, and returns `dgate, dup`.

      dup = dy * gelu(gate)      dgate = dy * up * gelu'(gate)

    Ask for either or both of dgate and dup, or for dgate_up, whichever form the inputs take.

    Args:
        dy: [..., width] T
        gate: [..., width] float
        up: like gate
        approximate: default NONE
        dgate: optional out, like dy; may be gate or dy
        dup: optional out, like dy; may be up or dy
        y: optional out, like dy; may be dy: the forward result, rebuilt
    """
    call = Call("geglu_backward", dy=dy, gate=gate, up=up)
    call.write(y=y)
    dgate = call.optional("dgate", dgate, gate)
    dup = call.optional("dup", dup, up)
    call.run(approximate=approximate)
    return dgate, dup


def packed_geglu_backward(
    dy: Array,
    gate_up: Array,
    *,
    approximate: Literal["none", "tanh"] = "none",
    dgate_up: Array | None = None,
    y: Array | None = None,
) -> Array:
    """Runs `stepfuse_geglu_backward`, and returns `dgate_up`.

      dup = dy * gelu(gate)      dgate = dy * up * gelu'(gate)

    Ask for either or both of dgate and dup, or for dgate_up, whichever form the inputs take.

    Args:
        dy: [..., width] T
        gate_up: [..., 2 * width] float; packs gate and up
        approximate: default NONE
        dgate_up: optional out [..., 2 * width] T; packs dgate and dup; may be gate_up
        y: optional out, like dy; may be dy: the forward result, rebuilt
    """
    call = Call("geglu_backward", dy=dy, gate_up=gate_up)
    call.write(y=y)
    dgate_up = call.output("dgate_up", dgate_up, gate_up)
    call.run(approximate=approximate)
    return dgate_up


def multi_token_attention_forward(
    scores: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    sparse: bool = False,
    groups: int = 1,
    stride_height: int = 1,
    stride_width: int = 1,
    padding_height: int = 0,
    padding_width: int = 0,
    dilation_height: int = 1,
    dilation_width: int = 1,
    out: Array | None = None,
    probabilities: Output = True,
) -> tuple[Array, MaybeArray]:
    """Runs `stepfuse_multi_token_attention_forward`, and returns `y, probabilities`.

    Without `probabilities`, they are kept in the workspace.

    Multi-token attention: a convolution over attention weights. core.h has the rules that all
    operators share.

      probabilities = round(causal softmax, or causal sparsemax, of each row of scores)
      y = conv2d(probabilities, weight) + bias where column <= row, and 0 elsewhere

    conv2d is PyTorch's cross-correlation, and its result must be square, of a size `outputs` that is
    at least 1. Padding is symmetric, so an output row can read later rows. Scores and dy are never
    used where column > row. Every tensor is dense. Strides, paddings and dilations are at most 2^24.
    On CUDA, a probability that is not finite may reach a few more columns than the filter covers.

    Args:
        scores: [batch, channels, length, length] float
        weight: [out_channels, channels / groups, height, width] parameter
        bias: optional [out_channels] parameter
        sparse: sparsemax in place of softmax
        groups: divides both channel counts; default 1
        stride_height: default 1
        stride_width: default 1
        padding_height: zeros on either side; default 0
        padding_width: default 0
        dilation_height: default 1
        dilation_width: default 1
        out: out [batch, out_channels, outputs, outputs] T
        probabilities: optional out, like scores; may be scores: for the backward pass
    """
    call = Call("multi_token_attention_forward", scores=scores, weight=weight, bias=bias)
    y = special.convolved(call, out, stride_height, padding_height, dilation_height)
    probabilities = call.optional("probabilities", probabilities, scores)
    call.run(
        sparse=sparse,
        groups=groups,
        stride_height=stride_height,
        stride_width=stride_width,
        padding_height=padding_height,
        padding_width=padding_width,
        dilation_height=dilation_height,
        dilation_width=dilation_width,
    )
    return y, probabilities


def multi_token_attention_backward(
    dy: Array,
    probabilities: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    sparse: bool = False,
    groups: int = 1,
    stride_height: int = 1,
    stride_width: int = 1,
    padding_height: int = 0,
    padding_width: int = 0,
    dilation_height: int = 1,
    dilation_width: int = 1,
    dscores: Output = True,
    dweight: Output = True,
    dbias: Output = True,
    accumulate: bool = False,
) -> tuple[MaybeArray, MaybeArray, MaybeArray]:
    """Runs `stepfuse_multi_token_attention_backward`, and returns `dscores, dweight, dbias`.

    The gradient of the probabilities may be rounded to T on its way to dscores.

    Args:
        dy: [batch, out_channels, outputs, outputs] T
        probabilities: [batch, channels, length, length] float: from the forward pass
        weight: [out_channels, channels / groups, height, width] parameter
        bias: gives a new dbias its shape and dtype
        sparse: sparsemax in place of softmax
        groups: divides both channel counts; default 1
        stride_height: default 1
        stride_width: default 1
        padding_height: zeros on either side; default 0
        padding_width: default 0
        dilation_height: default 1
        dilation_width: default 1
        dscores: optional out, like probabilities
        dweight: optional out [out_channels, channels / groups, height, width] parameter
        dbias: optional out [out_channels] parameter
        accumulate: add to dweight and dbias
    """
    call = Call("multi_token_attention_backward", dy=dy, probabilities=probabilities, weight=weight)
    dscores = call.optional("dscores", dscores, probabilities)
    dweight = call.optional("dweight", dweight, weight)
    dbias = call.optional("dbias", dbias, call.model("bias", bias))
    call.accumulate(accumulate, "dweight", "dbias")
    call.run(
        sparse=sparse,
        groups=groups,
        stride_height=stride_height,
        stride_width=stride_width,
        padding_height=padding_height,
        padding_width=padding_width,
        dilation_height=dilation_height,
        dilation_width=dilation_width,
    )
    return dscores, dweight, dbias


def kl_div_forward(
    x: Array,
    target: Array,
    *,
    row_mask: Array | None = None,
    log_target: bool = False,
    reduction: Literal["mean", "sum", "none", "batchmean"] = "mean",
    out: Array | None = None,
) -> Array:
    """Runs `stepfuse_kl_div_forward`, and returns `loss`.

    KL divergence, as torch.nn.functional.kl_div has it. With p = target, or exp(target) with
    log_target, each element is p * (log(p) - x), and exactly 0 where p is 0, whatever x holds.

    SUM adds the elements, MEAN divides that by their number, and BATCHMEAN by x's first size. With a
    row_mask, a dropped row is never read, has elements and gradients of 0 and is not counted, and
    BATCHMEAN's divisor shrinks by the share of rows dropped: at rank 2 it is the rows kept. A mean
    over nothing is 0.

    Args:
        x: [..., width] float: log-probabilities
        target: like x
        row_mask: optional [...] U8 or index: at any one constant stride; 0 drops the row
        log_target: target holds log-probabilities
        reduction: default MEAN
        out: out, one F32; with NONE, like x; may be x or target
    """
    call = Call("kl_div_forward", x=x, target=target, row_mask=row_mask)
    loss = call.loss("loss", out, x, reduction)
    call.run(log_target=log_target, reduction=reduction)
    return loss


def kl_div_backward(
    x: Array | None,
    target: Array,
    *,
    row_mask: Array | None = None,
    log_target: bool = False,
    reduction: Literal["mean", "sum", "none", "batchmean"] = "mean",
    dloss: Scalar = 1.0,
    delement_loss: Array | None = None,
    dx: Output = True,
    dtarget: Output = False,
) -> tuple[MaybeArray, MaybeArray]:
    """Runs `stepfuse_kl_div_backward`, and returns `dx, dtarget`.

      dx = -g p      dtarget = g (log(p) + 1 - x), times p with log_target, and 0 where p is 0

    g is dloss over the reduction's divisor, times the element's delement_loss.

    Args:
        x: like target; needed only for dtarget
        target: [..., width] float
        row_mask: optional [...] U8 or index: at any one constant stride; 0 drops the row
        log_target: target holds log-probabilities
        reduction: default MEAN
        dloss: default 1
        delement_loss: optional, like target; NONE only
        dx: optional out, like target; may be x or delement_loss
        dtarget: optional out, like target; may be target or delement_loss
    """
    call = Call(
        "kl_div_backward", x=x, target=target, row_mask=row_mask, delement_loss=delement_loss
    )
    call.scalars(dloss=dloss)
    dx = call.optional("dx", dx, target)
    dtarget = call.optional("dtarget", dtarget, target)
    call.run(log_target=log_target, reduction=reduction)
    return dx, dtarget


def jsd_forward(
    x: Array,
    target: Array,
    *,
    row_mask: Array | None = None,
    beta: float = 0.5,
    reduction: Literal["mean", "sum", "none", "batchmean"] = "batchmean",
    out: Array | None = None,
) -> Array:
    """Runs `stepfuse_jsd_forward`, and returns `loss`.

    The generalised Jensen-Shannon divergence. With Q = exp(x), P = exp(target) and
    M = beta P + (1 - beta) Q, each element is

      beta P (target - log M) + (1 - beta) Q (x - log M)

    except at the ends: P (target - x) at beta 0, which is KL(P || Q), and Q (x - target) at beta 1.
    A term whose P or Q is 0 is exactly 0. Reductions and row_mask are as for KL divergence, except
    that BATCHMEAN divides by the rows kept at any rank.

    Args:
        x: [..., width] float: the student's log-probabilities
        target: like x: the teacher's
        row_mask: optional [...] U8 or index: at any one constant stride; 0 drops the row
        beta: in [0, 1]; default 0.5
        reduction: default BATCHMEAN
        out: out, one F32; with NONE, like x; may be x or target
    """
    call = Call("jsd_forward", x=x, target=target, row_mask=row_mask)
    loss = call.loss("loss", out, x, reduction)
    call.run(beta=beta, reduction=reduction)
    return loss


def jsd_backward(
    x: Array,
    target: Array,
    *,
    row_mask: Array | None = None,
    beta: float = 0.5,
    reduction: Literal["mean", "sum", "none", "batchmean"] = "batchmean",
    dloss: Scalar = 1.0,
    delement_loss: Array | None = None,
    dx: Output = True,
    dtarget: Output = False,
) -> tuple[MaybeArray, MaybeArray]:
    """Runs `stepfuse_jsd_backward`, and returns `dx, dtarget`.

      beta       dx / g                       dtarget / g
      0          -P                           P (target - x + 1)
      between    (1 - beta) Q (x - log M)     beta P (target - log M)
      1          Q (x - target + 1)           -Q

    g is as for KL divergence, and a gradient whose P or Q is 0 is exactly 0.

    Args:
        x: [..., width] float
        target: like x
        row_mask: optional [...] U8 or index: at any one constant stride; 0 drops the row
        beta: default 0.5
        reduction: default BATCHMEAN
        dloss: default 1
        delement_loss: optional, like x; NONE only
        dx: optional out, like x; may be x or delement_loss
        dtarget: optional out, like x; may be target or delement_loss
    """
    call = Call("jsd_backward", x=x, target=target, row_mask=row_mask, delement_loss=delement_loss)
    call.scalars(dloss=dloss)
    dx = call.optional("dx", dx, x)
    dtarget = call.optional("dtarget", dtarget, target)
    call.run(beta=beta, reduction=reduction)
    return dx, dtarget


def tvd_forward(
    x: Array,
    target: Array,
    *,
    row_mask: Array | None = None,
    reduction: Literal["mean", "sum", "none", "batchmean"] = "batchmean",
    out: Array | None = None,
) -> Array:
    """Runs `stepfuse_tvd_forward`, and returns `loss`.

    Total variation distance: each element is |x - target| / 2. Reductions and row_mask are as for
    JSD.

    Args:
        x: [..., width] float: probabilities
        target: like x
        row_mask: optional [...] U8 or index: at any one constant stride; 0 drops the row
        reduction: default BATCHMEAN
        out: out, one F32; with NONE, like x; may be x or target
    """
    call = Call("tvd_forward", x=x, target=target, row_mask=row_mask)
    loss = call.loss("loss", out, x, reduction)
    call.run(reduction=reduction)
    return loss


def tvd_backward(
    x: Array,
    target: Array,
    *,
    row_mask: Array | None = None,
    reduction: Literal["mean", "sum", "none", "batchmean"] = "batchmean",
    dloss: Scalar = 1.0,
    delement_loss: Array | None = None,
    dx: Output = True,
    dtarget: Output = False,
) -> tuple[MaybeArray, MaybeArray]:
    """Runs `stepfuse_tvd_backward`, and returns `dx, dtarget`.

    dx = g sign(x - target) / 2, which is 0 at a tie, and dtarget = -dx. g is as for KL divergence.

    Args:
        x: [..., width] float
        target: like x
        row_mask: optional [...] U8 or index: at any one constant stride; 0 drops the row
        reduction: default BATCHMEAN
        dloss: default 1
        delement_loss: optional, like x; NONE only
        dx: optional out, like x; may be x or delement_loss
        dtarget: optional out, like x; may be target or delement_loss
    """
    call = Call("tvd_backward", x=x, target=target, row_mask=row_mask, delement_loss=delement_loss)
    call.scalars(dloss=dloss)
    dx = call.optional("dx", dx, x)
    dtarget = call.optional("dtarget", dtarget, target)
    call.run(reduction=reduction)
    return dx, dtarget


def linear_jsd_forward(
    x: Array,
    weight: Array,
    teacher_x: Array,
    teacher_weight: Array,
    *,
    row_mask: Array | None = None,
    beta: float = 0.5,
    temperature: float = 1.0,
    reduction: Literal["sum", "none", "batchmean"] = "batchmean",
    loss: Output = True,
    token_loss: Array | None = None,
    dloss: Scalar = 1.0,
    dx: Output = False,
    dweight: Output = False,
    accumulate: bool = False,
    max_workspace_bytes: int | None = None,
) -> tuple[MaybeArray, MaybeArray, MaybeArray]:
    """Runs `stepfuse_linear_jsd_forward`, and returns `loss, dx, dweight`.

    Distillation from hidden states. A token's loss is the sum of JSD's elements (so KL divergence at
    beta 0 or 1) between

      log_softmax(round(x weight^T) / temperature)   and the same of the teacher's pair,

    with no factor of temperature^2. BATCHMEAN divides the sum by the tokens kept, at any rank, and
    is 0 if none is. A dropped token has token_loss 0 and zero gradient. The teacher gets no
    gradient.

    Both models' logits are made a chunk at a time in the workspace, which picks the plan, and
    dweight is rounded at most 8 times, all as in stepfuse_linear_cross_entropy_forward. Given dx or
    dweight, it writes the gradients of dloss * loss (with NONE, of dloss * sum(token_loss)) in the
    same pass of four GEMMs, or eight where it must walk the vocabulary. Every output is optional.

    Args:
        x: [..., hidden] float
        weight: [vocab, hidden] parameter
        teacher_x: [..., teacher_hidden] T
        teacher_weight: [vocab, teacher_hidden] parameter
        row_mask: optional [...] U8 or index: at any one constant stride; 0 drops the row
        beta: in [0, 1]; default 0.5
        temperature: positive; default 1
        reduction: default BATCHMEAN; not MEAN
        loss: optional out, one F32; not with NONE
        token_loss: optional out [...] F32
        dloss: default 1
        dx: optional out, like x
        dweight: optional out [vocab, hidden] parameter
        accumulate: add to dweight
        max_workspace_bytes: a limit on scratch. Less means smaller pieces
    """
    call = Call(
        "linear_jsd_forward",
        x=x,
        weight=weight,
        teacher_x=teacher_x,
        teacher_weight=teacher_weight,
        row_mask=row_mask,
    )
    call.scalars(dloss=dloss)
    loss, token_loss = special.distillation_losses(call, reduction, loss, token_loss)
    dx = call.optional("dx", dx, x)
    dweight = call.optional("dweight", dweight, weight)
    call.accumulate(accumulate, "dweight")
    call.run(
        beta=beta,
        temperature=temperature,
        reduction=reduction,
        max_workspace_bytes=max_workspace_bytes,
    )
    return loss, dx, dweight


def linear_jsd_backward(
    x: Array,
    weight: Array,
    teacher_x: Array,
    teacher_weight: Array,
    *,
    row_mask: Array | None = None,
    beta: float = 0.5,
    temperature: float = 1.0,
    reduction: Literal["sum", "none", "batchmean"] = "batchmean",
    dloss: Scalar = 1.0,
    dtoken_loss: Array | None = None,
    dx: Output = True,
    dweight: Output = True,
    accumulate: bool = False,
    max_workspace_bytes: int | None = None,
) -> tuple[MaybeArray, MaybeArray]:
    """Runs `stepfuse_linear_jsd_backward`, and returns `dx, dweight`.

    Makes the logits again and takes any upstream gradient. The fields from x to reduction are as in
    the forward pass.

    Args:
        x: [..., hidden] float
        weight: [vocab, hidden] parameter
        teacher_x: [..., teacher_hidden] T
        teacher_weight: [vocab, teacher_hidden] parameter
        row_mask: optional [...] U8 or index: at any one constant stride; 0 drops the row
        beta: in [0, 1]; default 0.5
        temperature: positive; default 1
        reduction: default BATCHMEAN; not MEAN
        dloss: default 1
        dtoken_loss: optional [...] float; NONE only
        dx: optional out, like x
        dweight: optional out [vocab, hidden] parameter
        accumulate: add to dweight
        max_workspace_bytes: a limit on scratch. Less means smaller pieces
    """
    call = Call(
        "linear_jsd_backward",
        x=x,
        weight=weight,
        teacher_x=teacher_x,
        teacher_weight=teacher_weight,
        row_mask=row_mask,
        dtoken_loss=dtoken_loss,
    )
    call.scalars(dloss=dloss)
    dx = call.optional("dx", dx, x)
    dweight = call.optional("dweight", dweight, weight)
    call.accumulate(accumulate, "dweight")
    call.run(
        beta=beta,
        temperature=temperature,
        reduction=reduction,
        max_workspace_bytes=max_workspace_bytes,
    )
    return dx, dweight


def copy(x: Array, *, dtype: DType | None = None, out: Array | None = None) -> Array:
    """Runs `stepfuse_copy`, and returns `out`.

    out = x: bit for bit at the same dtype, and rounded between two float dtypes.

    Element-by-element operators. core.h has the rules that all operators share, but these take any
    strides at any rank. Shapes must be equal; stride 0 broadcasts an input.

    Random bits are a hash of (seed, first_index + i), where i counts the output's elements in
    row-major order. A tensor therefore gets the same bits whole or in pieces, on any device.

    Args:
        x: [...] of any dtype
        dtype: of a new result; default x's
        out: out [...] of any dtype; may be x
    """
    call = Call("copy", x=x)
    out = special.broadcast_result(call, out, dtype, "x")
    call.run()
    return out


def scale_add(
    x: Array,
    y: Array | None = None,
    *,
    alpha: Scalar = 1.0,
    beta: Scalar = 1.0,
    stochastic_rounding: bool = False,
    seed: int = 0,
    first_index: int = 0,
    dtype: DType | None = None,
    out: Array | None = None,
) -> Array:
    """Runs `stepfuse_scale_add`, and returns `out`.

    out = alpha * x + beta * y, or alpha * x. Each tensor has its own float dtype.

    Element-by-element operators. core.h has the rules that all operators share, but these take any
    strides at any rank. Shapes must be equal; stride 0 broadcasts an input.

    Random bits are a hash of (seed, first_index + i), where i counts the output's elements in
    row-major order. A tensor therefore gets the same bits whole or in pieces, on any device.

    Args:
        x: [...] float
        y: optional [...] float
        alpha: default 1
        beta: default 1
        stochastic_rounding: without bias, so small terms add up; out must be BF16
        seed: of the random bits
        first_index: where the output starts in the random bits
        dtype: of a new result; default x's
        out: out [...] float; may be x or y
    """
    call = Call("scale_add", x=x, y=y)
    call.scalars(alpha=alpha, beta=beta)
    out = special.broadcast_result(call, out, dtype, "x", "y")
    call.run(stochastic_rounding=stochastic_rounding, seed=seed, first_index=first_index)
    return out


def fill(
    out: Array,
    distribution: Literal["constant", "uniform", "normal"] = "constant",
    *,
    shift: float = 0.0,
    scale: float = 1.0,
    seed: int = 0,
    first_index: int = 0,
) -> Array:
    """Runs `stepfuse_fill`, and returns `out`.

    out = shift + scale * draw. The back ends agree to fp32 rounding.

    Element-by-element operators. core.h has the rules that all operators share, but these take any
    strides at any rank. Shapes must be equal; stride 0 broadcasts an input.

    Random bits are a hash of (seed, first_index + i), where i counts the output's elements in
    row-major order. A tensor therefore gets the same bits whole or in pieces, on any device.

    Args:
        out: out [...] float: with CONSTANT, an integer dtype too, if it holds shift
        distribution: default CONSTANT
        shift: default 0
        scale: default 1
        seed: of the random bits
        first_index: where the output starts in the random bits
    """
    call = Call("fill")
    call.write(out=out)
    call.run(
        distribution=distribution, shift=shift, scale=scale, seed=seed, first_index=first_index
    )
    return out


def embedding_forward(
    ids: Array,
    weight: Array,
    *,
    invalid_count: Array | None = None,
    dtype: DType | None = None,
    out: Array | None = None,
) -> Array:
    """Runs `stepfuse_embedding_forward`, and returns `y`.

    y[i] = weight[ids[i]]. An id outside [0, vocab) gives a row of NaN and adds 1 to invalid_count.

    Args:
        ids: [...] index; below vocab: at any one constant stride
        weight: [vocab, width] float: of y's dtype or F32
        invalid_count: optional in and out, one I32: added to
        dtype: of a new result; default weight's
        out: out [..., width] float
    """
    call = Call("embedding_forward", ids=ids, weight=weight)
    call.write(invalid_count=invalid_count)
    y = call.output("y", out, weight, (*shape_of(ids), *shape_of(weight)[-1:]), dtype=dtype)
    call.indices("ids", "weight", 0)
    call.run()
    return y


def embedding_backward(
    dy: Array,
    ids: Array,
    weight: Array | None = None,
    *,
    padding_index: int | None = None,
    dweight: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """Runs `stepfuse_embedding_backward`, and returns `dweight`.

    dweight[v] = the sum of dy[i] over ids[i] = v, taken in the order of i. Ids outside [0, vocab)
    add nothing.

    Args:
        dy: [..., width] float
        ids: [...] index
        weight: gives a new dweight its shape and dtype
        padding_index: an id that adds nothing; default -1, which means none
        dweight: optional out [vocab, width] parameter
        accumulate: add to dweight: touches only the rows that ids name
    """
    call = Call("embedding_backward", dy=dy, ids=ids)
    dweight = special.table_gradient(call, dweight, weight)
    call.accumulate(accumulate, "dweight")
    call.run(padding_index=padding_index)
    return dweight


def flash_norm_fold_forward(
    weight: Array, norm_weight: Array, *, weight_offset: float = 0.0, out: Array | None = None
) -> Array:
    """Runs `stepfuse_flash_norm_fold_forward`, and returns `folded`.

    folded = weight * (weight_offset + norm_weight)

    FlashNorm: RMSNorm and the linear layer after it, without storing the normalised input.

      (x * rstd * g) weight^T = rstd * (x folded^T),   where folded = weight * g, column by column

    Fold once, for as long as the weights stay the same. core.h has the rules that all operators
    share.

    Args:
        weight: [outputs, inputs] float
        norm_weight: [inputs] parameter
        weight_offset: default 0; Gemma has 1
        out: out, like weight; may be weight
    """
    call = Call("flash_norm_fold_forward", weight=weight, norm_weight=norm_weight)
    folded = call.output("folded", out, weight)
    call.run(weight_offset=weight_offset)
    return folded


def flash_norm_fold_backward(
    dfolded: Array,
    weight: Array | None,
    norm_weight: Array,
    *,
    weight_offset: float = 0.0,
    dweight: Output = True,
    dnorm_weight: Output = True,
    accumulate: bool = False,
) -> tuple[MaybeArray, MaybeArray]:
    """Runs `stepfuse_flash_norm_fold_backward`, and returns `dweight, dnorm_weight`.

      dweight = dfolded * (weight_offset + norm_weight)
      dnorm_weight = sum over rows of dfolded * weight

    Args:
        dfolded: [outputs, inputs] float
        weight: like dfolded; needed only for dnorm_weight
        norm_weight: [inputs] parameter
        weight_offset: default 0; Gemma has 1
        dweight: optional out, like dfolded; may be dfolded
        dnorm_weight: optional out [inputs] parameter
        accumulate: add to dweight and dnorm_weight
    """
    call = Call("flash_norm_fold_backward", dfolded=dfolded, weight=weight, norm_weight=norm_weight)
    dweight = call.optional("dweight", dweight, dfolded)
    dnorm_weight = call.optional("dnorm_weight", dnorm_weight, norm_weight)
    call.accumulate(accumulate, "dweight", "dnorm_weight")
    call.run(weight_offset=weight_offset)
    return dweight, dnorm_weight


def flash_norm_linear_forward(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    eps: float = 2.0**-23,
    out: Array | None = None,
    rstd: Output = True,
) -> tuple[Array, MaybeArray]:
    """Runs `stepfuse_flash_norm_linear_forward`, and returns `y, rstd`.

      rstd = 1 / sqrt(mean(x^2) + eps)      y = rstd * (x weight^T) + bias

    In BF16 the product may be rounded before it is scaled. In F16, where it could overflow, it is
    kept as F32 in the workspace, some rows at a time. There is at least one input, and the rows of a
    matrix must not overlap (no stride 0).

    FlashNorm: RMSNorm and the linear layer after it, without storing the normalised input.

      (x * rstd * g) weight^T = rstd * (x folded^T),   where folded = weight * g, column by column

    Fold once, for as long as the weights stay the same. core.h has the rules that all operators
    share.

    Args:
        x: [..., inputs] float
        weight: [outputs, inputs] T: folded
        bias: optional [outputs] parameter
        eps: default 2^-23
        out: out [..., outputs] T
        rstd: optional out [...] F32: for the backward pass
    """
    call = Call("flash_norm_linear_forward", x=x, weight=weight, bias=bias)
    y = call.output("y", out, x, (*shape_of(x)[:-1], *shape_of(weight)[:1]))
    rstd = call.optional("rstd", rstd, x, shape_of(x)[:-1], dtype="float32")
    call.run(eps=eps)
    return y, rstd


def flash_norm_linear_backward(
    dy: Array,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    rstd: Array,
    dx: Output = True,
    dweight: Output = True,
    dbias: Output = True,
    accumulate: bool = False,
) -> tuple[MaybeArray, MaybeArray, MaybeArray]:
    """Runs `stepfuse_flash_norm_linear_backward`, and returns `dx, dweight, dbias`.

      h = x * rstd      m = dy weight      dx = rstd * (m - h * mean(m * h))
      dweight = dy^T round(h)      dbias = sum over rows of dy

    m is rounded to T. h is rebuilt in dx, or without dx in the workspace.

    Args:
        dy: [..., outputs] T
        x: [..., inputs] float
        weight: [outputs, inputs] T: folded
        bias: gives a new dbias its shape and dtype
        rstd: [...] F32
        dx: optional out, like x
        dweight: optional out [outputs, inputs] parameter
        dbias: optional out [outputs] parameter
        accumulate: add to dweight and dbias
    """
    call = Call("flash_norm_linear_backward", dy=dy, x=x, weight=weight, rstd=rstd)
    dx = call.optional("dx", dx, x)
    dweight = call.optional("dweight", dweight, weight)
    dbias = call.optional("dbias", dbias, call.model("bias", bias))
    call.accumulate(accumulate, "dweight", "dbias")
    call.run()
    return dx, dweight, dbias


def abs_max(x: Array, *, amax: Array | None = None) -> Array:
    """Runs `stepfuse_abs_max`, and returns `amax`.

    amax = the largest magnitude in x: 0 if it is empty, and NaN if it holds one.

    FP8 matrix products, with one scale for each tensor. core.h has the rules that all operators
    share. "FP8" is E4M3 or E5M2, which no other operator takes but stepfuse_copy, bit for bit.

    A product takes two steps, neither of which reads a value on the host: quantise each operand, and
    multiply.

    Args:
        x: [..., width] float
        amax: out, one F32
    """
    call = Call("abs_max", x=x)
    amax = call.output("amax", amax, x, (), dtype="float32")
    call.run()
    return amax


def fp8_quantize(
    x: Array,
    dtype: DType,
    *,
    amax: Array | None = None,
    guess: Array | None = None,
    q: Output = True,
    q_transposed: Output = False,
    scale: Array | None = None,
) -> tuple[MaybeArray, MaybeArray, Array]:
    """Runs `stepfuse_fp8_quantize`, and returns `q, q_transposed, scale`.

    q = round(x / scale), to nearest even and saturating. scale is the least power of 2 (for E5M2, of
    16) from 2^-100 up at which amax fits the dtype, so dividing by it rounds nothing. If amax is not
    finite, scale and q are NaN. Both back ends give the same bits.

    Without amax, the call reads x twice, to measure it and to quantise it. `guess` is a delayed
    scale, such as the last step's: if it turns out to be right, x is read only once. It changes no
    result, so it may hold anything, and 0 wastes the least time when nothing is known.

    FP8 matrix products, with one scale for each tensor. core.h has the rules that all operators
    share. "FP8" is E4M3 or E5M2, which no other operator takes but stepfuse_copy, bit for bit.

    A product takes two steps, neither of which reads a value on the host: quantise each operand, and
    multiply.

    Args:
        x: [rows, width] float
        dtype: ml_dtypes' float8_e4m3fn or float8_e5m2
        amax: optional, one F32: x's largest magnitude
        guess: optional, one F32: not with amax
        q: optional out [rows, width] FP8
        q_transposed: optional out [width, rows] FP8: of q's dtype. Needed without q
        scale: out, one F32; may be guess
    """
    call = Call("fp8_quantize", x=x, amax=amax, guess=guess)
    q = call.optional("q", q, x, dtype=dtype)
    q_transposed = call.optional(
        "q_transposed", q_transposed, x, (*shape_of(x)[-1:], *shape_of(x)[:1]), dtype=dtype
    )
    scale = call.output("scale", scale, x, (), dtype="float32")
    call.run()
    return q, q_transposed, scale


def fp8_swiglu_forward(
    gate_up: Array,
    dtype: DType,
    *,
    guess: Array | None = None,
    q: Output = True,
    q_transposed: Output = False,
    scale: Array | None = None,
) -> tuple[MaybeArray, MaybeArray, Array]:
    """Runs `stepfuse_fp8_swiglu_forward`, and returns `q, q_transposed, scale`.

    stepfuse_fp8_quantize of SwiGLU's y = silu(gate) * up, which goes straight from fp32 to FP8.

    FP8 matrix products, with one scale for each tensor. core.h has the rules that all operators
    share. "FP8" is E4M3 or E5M2, which no other operator takes but stepfuse_copy, bit for bit.

    A product takes two steps, neither of which reads a value on the host: quantise each operand, and
    multiply.

    Args:
        gate_up: [rows, 2 * width] float: gate, then up
        dtype: ml_dtypes' float8_e4m3fn or float8_e5m2
        guess: optional, one F32
        q: optional out [rows, width] FP8
        q_transposed: optional out [width, rows] FP8: of q's dtype. Needed without q
        scale: out, one F32; may be guess
    """
    call = Call("fp8_swiglu_forward", gate_up=gate_up, guess=guess)
    q = call.optional(
        "q", q, gate_up, (*shape_of(gate_up)[:1], *halved(shape_of(gate_up)[-1:])), dtype=dtype
    )
    q_transposed = call.optional(
        "q_transposed",
        q_transposed,
        gate_up,
        (*halved(shape_of(gate_up)[-1:]), *shape_of(gate_up)[:1]),
        dtype=dtype,
    )
    scale = call.output("scale", scale, gate_up, (), dtype="float32")
    call.run()
    return q, q_transposed, scale


def fp8_swiglu_backward(
    dy: Array,
    gate_up: Array,
    dtype: DType,
    *,
    guess: Array | None = None,
    y_scale: Array | None = None,
    q: Output = True,
    q_transposed: Output = False,
    scale: Array | None = None,
    y_transposed: Array | None = None,
) -> tuple[MaybeArray, MaybeArray, Array]:
    """Runs `stepfuse_fp8_swiglu_backward`, and returns `q, q_transposed, scale`.

    stepfuse_fp8_quantize of SwiGLU's dgate_up. It can also rebuild y, for the weight gradient of the
    layer that reads y.

    Args:
        dy: [rows, width] T
        gate_up: [rows, 2 * width] float: gate, then up
        dtype: ml_dtypes' float8_e4m3fn or float8_e5m2
        guess: optional, one F32
        y_scale: optional, one F32: the forward pass's scale
        q: optional out [rows, 2 * width] FP8
        q_transposed: optional out [2 * width, rows] FP8: as in the forward pass
        scale: out, one F32; may be guess
        y_transposed: optional out [width, rows] FP8; needs y_scale
    """
    call = Call("fp8_swiglu_backward", dy=dy, gate_up=gate_up, guess=guess, y_scale=y_scale)
    call.write(y_transposed=y_transposed)
    q = call.optional("q", q, gate_up, dtype=dtype)
    q_transposed = call.optional(
        "q_transposed",
        q_transposed,
        gate_up,
        (*shape_of(gate_up)[-1:], *shape_of(gate_up)[:1]),
        dtype=dtype,
    )
    scale = call.output("scale", scale, gate_up, (), dtype="float32")
    call.run()
    return q, q_transposed, scale


def scaled_matmul(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    addend: Array | None = None,
    *,
    fast_sums: bool = False,
    dtype: DType = "float32",
    out: Array | None = None,
) -> Array:
    """Runs `stepfuse_scaled_matmul`, and returns `out`.

    out = a_scale * b_scale * a b^T + addend. Products are exact and are summed in fp32 on the CPU. A
    GPU's tensor cores keep fewer bits: in each short run of a sum, or with fast_sums in all of it.

    n and k are multiples of 16, k is not 0, and a and b are not both E5M2. A matrix's rows do not
    overlap, and each starts on 16 bytes. On CUDA it needs compute capability 8.9.

    FP8 matrix products, with one scale for each tensor. core.h has the rules that all operators
    share. "FP8" is E4M3 or E5M2, which no other operator takes but stepfuse_copy, bit for bit.

    A product takes two steps, neither of which reads a value on the host: quantise each operand, and
    multiply.

    Args:
        a: [m, k] FP8
        b: [n, k] FP8
        a_scale: one F32
        b_scale: one F32
        addend: optional, like out
        fast_sums: default 0
        dtype: of a new result
        out: out [m, n] float; may be addend: to accumulate
    """
    call = Call("scaled_matmul", a=a, b=b, a_scale=a_scale, b_scale=b_scale, addend=addend)
    out = call.output("out", out, a, (*shape_of(a)[:1], *shape_of(b)[:1]), dtype=dtype)
    call.run(fast_sums=fast_sums)
    return out


def int8_quantize(
    x: Array,
    *,
    q: Output = True,
    scale: Array | None = None,
    balance: Output = False,
    q_transposed: Output = False,
    scale_transposed: Array | None = None,
) -> tuple[MaybeArray, MaybeArray, MaybeArray, MaybeArray, MaybeArray]:
    """Runs `stepfuse_int8_quantize`, and returns `q, scale, balance, q_transposed, scale_transposed`.

    Rotates and quantises a matrix along its rows, its columns or both.

    INT8 matrix products and linear layers. core.h has the rules that all operators share.

    A product's operands are both rotated along the summed axis, which spreads their outliers and
    cancels in the sum. A row is padded with zeros to a multiple of 256 ("padded" in the comments
    below) and rounded to BF16. Each run of 256 goes through the stages that quantize.h describes,
    with s = 1 and 16, a rounding to BF16, then s = 4 and 64. With v the result:

      scale = max(max |v|, 2^-100) / 127      q = v / scale, to the nearest integer

    If a row or its rotation holds a NaN or an infinity, its scale is NaN and its q means nothing.
    The back ends add in different orders, so they can rarely differ by 1 in q, or by 1% in a scale.

    Tensor cores sum only along rows, so a sum down columns takes q_transposed, which is the
    matrix's transpose quantised in the same way. Each row of an I8 matrix starts on 16 bytes.

    balance evens out the columns before q is made. It is sqrt(scale_transposed), or 1 where that is
    NaN. If it is asked for, q stands for x / balance, and the linear layer multiplies its weight to
    match. x is rounded to BF16 before that too, and the weight is not. Each row's q then depends a
    little on the other rows.

    Args:
        x: [rows, width] float
        q: optional out [rows, padded width] I8; needs scale
        scale: optional out [rows] F32; needs q
        balance: optional out [width] F32
        q_transposed: optional out [width, padded rows] I8; needs scale_transposed
        scale_transposed: optional out [width] F32; needs q_transposed
    """
    call = Call("int8_quantize", x=x)
    q = call.optional("q", q, x, (*shape_of(x)[:1], *padded(shape_of(x)[-1:])), dtype="int8")
    scale = call.output("scale", scale, q, shape_of(x)[:1], dtype="float32")
    balance = call.optional("balance", balance, x, shape_of(x)[-1:], dtype="float32")
    q_transposed = call.optional(
        "q_transposed", q_transposed, x, (*shape_of(x)[-1:], *padded(shape_of(x)[:1])), dtype="int8"
    )
    scale_transposed = call.output(
        "scale_transposed", scale_transposed, q_transposed, shape_of(x)[-1:], dtype="float32"
    )
    call.run()
    return q, scale, balance, q_transposed, scale_transposed


def int8_rms_norm(
    x: Array,
    weight: Array,
    *,
    eps: float = 2.0**-23,
    weight_offset: float = 0.0,
    rounding: Literal["once", "llama"] = "once",
    q: Output = True,
    scale: Array | None = None,
    balance: Output = False,
    q_transposed: Output = False,
    scale_transposed: Array | None = None,
    rstd: Array | None = None,
) -> tuple[MaybeArray, MaybeArray, MaybeArray, MaybeArray, MaybeArray, Array]:
    """Runs `stepfuse_int8_rms_norm`, and returns `q, scale, balance, q_transposed, scale_transposed, rstd`.

    stepfuse_int8_quantize of RMSNorm's y, which goes straight from fp32 to BF16 and is not stored.
    stepfuse_rms_norm_backward is its backward pass.

    INT8 matrix products and linear layers. core.h has the rules that all operators share.

    A product's operands are both rotated along the summed axis, which spreads their outliers and
    cancels in the sum. A row is padded with zeros to a multiple of 256 ("padded" in the comments
    below) and rounded to BF16. Each run of 256 goes through the stages that quantize.h describes,
    with s = 1 and 16, a rounding to BF16, then s = 4 and 64. With v the result:

      scale = max(max |v|, 2^-100) / 127      q = v / scale, to the nearest integer

    If a row or its rotation holds a NaN or an infinity, its scale is NaN and its q means nothing.
    The back ends add in different orders, so they can rarely differ by 1 in q, or by 1% in a scale.

    Tensor cores sum only along rows, so a sum down columns takes q_transposed, which is the
    matrix's transpose quantised in the same way. Each row of an I8 matrix starts on 16 bytes.

    balance evens out the columns before q is made. It is sqrt(scale_transposed), or 1 where that is
    NaN. If it is asked for, q stands for x / balance, and the linear layer multiplies its weight to
    match. x is rounded to BF16 before that too, and the weight is not. Each row's q then depends a
    little on the other rows.

    Args:
        x: [rows, width] float
        weight: [width] parameter
        eps: default 2^-23
        weight_offset: default 0; Gemma has 1
        rounding: default ONCE
        q: optional out [rows, padded width] I8; needs scale
        scale: optional out [rows] F32; needs q
        balance: optional out [width] F32
        q_transposed: optional out [width, padded rows] I8; needs scale_transposed
        scale_transposed: optional out [width] F32; needs q_transposed
        rstd: out [rows] F32
    """
    call = Call("int8_rms_norm", x=x, weight=weight)
    q = call.optional("q", q, x, (*shape_of(x)[:1], *padded(shape_of(x)[-1:])), dtype="int8")
    scale = call.output("scale", scale, q, shape_of(x)[:1], dtype="float32")
    balance = call.optional("balance", balance, x, shape_of(x)[-1:], dtype="float32")
    q_transposed = call.optional(
        "q_transposed", q_transposed, x, (*shape_of(x)[-1:], *padded(shape_of(x)[:1])), dtype="int8"
    )
    scale_transposed = call.output(
        "scale_transposed", scale_transposed, q_transposed, shape_of(x)[-1:], dtype="float32"
    )
    rstd = call.output("rstd", rstd, x, shape_of(x)[:1], dtype="float32")
    call.run(eps=eps, weight_offset=weight_offset, rounding=rounding)
    return q, scale, balance, q_transposed, scale_transposed, rstd


def int8_swiglu_forward(
    gate_up: Array,
    *,
    q: Output = True,
    scale: Array | None = None,
    balance: Output = False,
    q_transposed: Output = False,
    scale_transposed: Array | None = None,
) -> tuple[MaybeArray, MaybeArray, MaybeArray, MaybeArray, MaybeArray]:
    """Runs `stepfuse_int8_swiglu_forward`, and returns `q, scale, balance, q_transposed, scale_transposed`.

    stepfuse_int8_quantize of SwiGLU's y = silu(gate) * up, which is not stored.

    INT8 matrix products and linear layers. core.h has the rules that all operators share.

    A product's operands are both rotated along the summed axis, which spreads their outliers and
    cancels in the sum. A row is padded with zeros to a multiple of 256 ("padded" in the comments
    below) and rounded to BF16. Each run of 256 goes through the stages that quantize.h describes,
    with s = 1 and 16, a rounding to BF16, then s = 4 and 64. With v the result:

      scale = max(max |v|, 2^-100) / 127      q = v / scale, to the nearest integer

    If a row or its rotation holds a NaN or an infinity, its scale is NaN and its q means nothing.
    The back ends add in different orders, so they can rarely differ by 1 in q, or by 1% in a scale.

    Tensor cores sum only along rows, so a sum down columns takes q_transposed, which is the
    matrix's transpose quantised in the same way. Each row of an I8 matrix starts on 16 bytes.

    balance evens out the columns before q is made. It is sqrt(scale_transposed), or 1 where that is
    NaN. If it is asked for, q stands for x / balance, and the linear layer multiplies its weight to
    match. x is rounded to BF16 before that too, and the weight is not. Each row's q then depends a
    little on the other rows.

    Args:
        gate_up: [rows, 2 * width] float: gate, then up
        q: optional out [rows, padded width] I8; needs scale
        scale: optional out [rows] F32; needs q
        balance: optional out [width] F32
        q_transposed: optional out [width, padded rows] I8; needs scale_transposed
        scale_transposed: optional out [width] F32; needs q_transposed
    """
    call = Call("int8_swiglu_forward", gate_up=gate_up)
    q = call.optional(
        "q",
        q,
        gate_up,
        (*shape_of(gate_up)[:1], *padded(halved(shape_of(gate_up)[-1:]))),
        dtype="int8",
    )
    scale = call.output("scale", scale, q, shape_of(gate_up)[:1], dtype="float32")
    balance = call.optional(
        "balance", balance, gate_up, halved(shape_of(gate_up)[-1:]), dtype="float32"
    )
    q_transposed = call.optional(
        "q_transposed",
        q_transposed,
        gate_up,
        (*halved(shape_of(gate_up)[-1:]), *padded(shape_of(gate_up)[:1])),
        dtype="int8",
    )
    scale_transposed = call.output(
        "scale_transposed",
        scale_transposed,
        q_transposed,
        halved(shape_of(gate_up)[-1:]),
        dtype="float32",
    )
    call.run()
    return q, scale, balance, q_transposed, scale_transposed


def int8_swiglu_backward(
    dy: Array,
    gate_up: Array,
    *,
    q: Output = True,
    scale: Array | None = None,
    balance: Output = False,
    q_transposed: Output = False,
    scale_transposed: Array | None = None,
    y_transposed: Output = False,
    y_scale: Array | None = None,
) -> tuple[MaybeArray, MaybeArray, MaybeArray, MaybeArray, MaybeArray, MaybeArray, MaybeArray]:
    """Runs `stepfuse_int8_swiglu_backward`, and returns `q, scale, balance, q_transposed, scale_transposed, y_transposed, y_scale`.

    stepfuse_int8_quantize of SwiGLU's dgate_up, which is not stored. It can also make the forward
    pass's q_transposed, for the weight gradient of the layer that reads y.

    Args:
        dy: [rows, width] T
        gate_up: [rows, 2 * width] float: gate, then up
        q: optional out [rows, padded 2 * width] I8; needs scale
        scale: optional out [rows] F32; needs q
        balance: optional out [2 * width] F32
        q_transposed: optional out [2 * width, padded rows] I8; needs scale_transposed
        scale_transposed: optional out [2 * width] F32; needs q_transposed
        y_transposed: optional out [width, padded rows] I8; needs y_scale
        y_scale: optional out [width] F32; needs y_transposed
    """
    call = Call("int8_swiglu_backward", dy=dy, gate_up=gate_up)
    q = call.optional(
        "q", q, gate_up, (*shape_of(gate_up)[:1], *padded(shape_of(gate_up)[-1:])), dtype="int8"
    )
    scale = call.output("scale", scale, q, shape_of(gate_up)[:1], dtype="float32")
    balance = call.optional("balance", balance, gate_up, shape_of(gate_up)[-1:], dtype="float32")
    q_transposed = call.optional(
        "q_transposed",
        q_transposed,
        gate_up,
        (*shape_of(gate_up)[-1:], *padded(shape_of(gate_up)[:1])),
        dtype="int8",
    )
    scale_transposed = call.output(
        "scale_transposed", scale_transposed, q_transposed, shape_of(gate_up)[-1:], dtype="float32"
    )
    y_transposed = call.optional(
        "y_transposed",
        y_transposed,
        gate_up,
        (*shape_of(dy)[-1:], *padded(shape_of(gate_up)[:1])),
        dtype="int8",
    )
    y_scale = call.output("y_scale", y_scale, y_transposed, shape_of(dy)[-1:], dtype="float32")
    call.run()
    return q, scale, balance, q_transposed, scale_transposed, y_transposed, y_scale


def int8_matmul(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    bias: Array | None = None,
    addend: Array | None = None,
    *,
    dtype: DType = "float32",
    out: Array | None = None,
) -> Array:
    """Runs `stepfuse_int8_matmul`, and returns `out`.

    out[i, j] = a_scale[i] * b_scale[j] * sum(a[i] * b[j]) + bias[j] + addend[i, j]. The sum is
    exact. So that it stays within 32 bits, a longer k is cut into pieces of 130,816, and out is
    rounded after each.

    k is a multiple of 16. A matrix's rows do not overlap, and those of a and b start on 16 bytes. On
    Hopper it is fastest if n is a multiple of 32, and b_scale and the rows of out and addend start
    on 16 bytes too.

    INT8 matrix products and linear layers. core.h has the rules that all operators share.

    A product's operands are both rotated along the summed axis, which spreads their outliers and
    cancels in the sum. A row is padded with zeros to a multiple of 256 ("padded" in the comments
    below) and rounded to BF16. Each run of 256 goes through the stages that quantize.h describes,
    with s = 1 and 16, a rounding to BF16, then s = 4 and 64. With v the result:

      scale = max(max |v|, 2^-100) / 127      q = v / scale, to the nearest integer

    If a row or its rotation holds a NaN or an infinity, its scale is NaN and its q means nothing.
    The back ends add in different orders, so they can rarely differ by 1 in q, or by 1% in a scale.

    Tensor cores sum only along rows, so a sum down columns takes q_transposed, which is the
    matrix's transpose quantised in the same way. Each row of an I8 matrix starts on 16 bytes.

    balance evens out the columns before q is made. It is sqrt(scale_transposed), or 1 where that is
    NaN. If it is asked for, q stands for x / balance, and the linear layer multiplies its weight to
    match. x is rounded to BF16 before that too, and the weight is not. Each row's q then depends a
    little on the other rows.

    Args:
        a: [m, k] I8
        b: [n, k] I8
        a_scale: [m] F32
        b_scale: [n] F32
        bias: optional [n] float
        addend: optional, like out
        dtype: of a new result
        out: out [m, n] float; may be addend: to accumulate
    """
    call = Call("int8_matmul", a=a, b=b, a_scale=a_scale, b_scale=b_scale, bias=bias, addend=addend)
    out = call.output("out", out, a, (*shape_of(a)[:1], *shape_of(b)[:1]), dtype=dtype)
    call.run()
    return out


def int8_linear_forward(
    q: Array,
    scale: Array,
    balance: Array | None,
    weight: Array,
    bias: Array | None = None,
    addend: Array | None = None,
    *,
    unbalanced: bool = False,
    dtype: DType | None = None,
    out: Array | None = None,
) -> Array:
    """Runs `stepfuse_int8_linear_forward`, and returns `y`.

    y = x weight^T + bias + addend, where x is given as one of the operators above quantised it. The
    weight is quantised in the workspace.

    INT8 matrix products and linear layers. core.h has the rules that all operators share.

    A product's operands are both rotated along the summed axis, which spreads their outliers and
    cancels in the sum. A row is padded with zeros to a multiple of 256 ("padded" in the comments
    below) and rounded to BF16. Each run of 256 goes through the stages that quantize.h describes,
    with s = 1 and 16, a rounding to BF16, then s = 4 and 64. With v the result:

      scale = max(max |v|, 2^-100) / 127      q = v / scale, to the nearest integer

    If a row or its rotation holds a NaN or an infinity, its scale is NaN and its q means nothing.
    The back ends add in different orders, so they can rarely differ by 1 in q, or by 1% in a scale.

    Tensor cores sum only along rows, so a sum down columns takes q_transposed, which is the
    matrix's transpose quantised in the same way. Each row of an I8 matrix starts on 16 bytes.

    balance evens out the columns before q is made. It is sqrt(scale_transposed), or 1 where that is
    NaN. If it is asked for, q stands for x / balance, and the linear layer multiplies its weight to
    match. x is rounded to BF16 before that too, and the weight is not. Each row's q then depends a
    little on the other rows.

    Args:
        q: [rows, padded inputs] I8
        scale: [rows] F32
        balance: optional [inputs] F32: given exactly if unbalanced is not set
        weight: [outputs, inputs] float
        bias: optional [outputs] float
        addend: optional, like y
        unbalanced: q was made with no balance, which is faster. Gradients need none
        dtype: of a new result; default weight's
        out: out [rows, outputs] float; may be addend
    """
    call = Call(
        "int8_linear_forward",
        q=q,
        scale=scale,
        balance=balance,
        weight=weight,
        bias=bias,
        addend=addend,
    )
    y = call.output("y", out, weight, (*shape_of(q)[:1], *shape_of(weight)[:1]), dtype=dtype)
    call.run(unbalanced=unbalanced)
    return y


def int8_linear_backward(
    q: Array,
    scale: Array,
    balance: Array | None,
    q_transposed: Array | None,
    scale_transposed: Array | None,
    x_transposed: Array | None,
    x_scale: Array | None,
    weight: Array,
    *,
    dsum: Array | None = None,
    unbalanced: bool = False,
    dtype: DType | None = None,
    dx: Output = True,
    dweight: Output = True,
    dweight_norm: Array | None = None,
    accumulate: bool = False,
) -> tuple[MaybeArray, MaybeArray]:
    """Runs `stepfuse_int8_linear_backward`, and returns `dx, dweight`.

      dx = dy weight + dsum      dweight = dy^T x

    The first five tensors are dy, quantised. x_transposed and x_scale are x's q_transposed and
    scale_transposed. The bias's gradient is the sum of dy's rows, as stepfuse_modulate_backward
    gives it in dshift. dweight_norm is the L2 norm of dweight before it is rounded, which saves
    reading it again to clip the gradient. It is refused with an F16 dweight, which can overflow.

    Args:
        q: [rows, padded outputs] I8
        scale: [rows] F32
        balance: optional [outputs] F32: given exactly if unbalanced is not set
        q_transposed: [outputs, padded rows] I8; needed only for dweight
        scale_transposed: [outputs] F32; needed only for dweight
        x_transposed: [inputs, padded rows] I8; needed only for dweight
        x_scale: [inputs] F32; needed only for dweight
        weight: [outputs, inputs] float
        dsum: optional, like dx: the gradient that reaches x by other paths
        unbalanced: q was made with no balance, which is faster. Gradients need none
        dtype: of a new result; default weight's
        dx: optional out [rows, inputs] float; may be dsum
        dweight: optional out [outputs, inputs] float
        dweight_norm: optional out, one F32; needs dweight
        accumulate: add to dweight
    """
    call = Call(
        "int8_linear_backward",
        q=q,
        scale=scale,
        balance=balance,
        q_transposed=q_transposed,
        scale_transposed=scale_transposed,
        x_transposed=x_transposed,
        x_scale=x_scale,
        weight=weight,
        dsum=dsum,
    )
    call.write(dweight_norm=dweight_norm)
    dx = call.optional("dx", dx, weight, (*shape_of(q)[:1], *shape_of(weight)[-1:]), dtype=dtype)
    dweight = call.optional("dweight", dweight, weight)
    call.accumulate(accumulate, "dweight")
    call.run(unbalanced=unbalanced)
    return dx, dweight


def token_log_probs_forward(
    x: Array,
    weight: Array,
    target: Array,
    *,
    bias: Array | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    max_kept_tokens: int | None = None,
    log_prob: Array | None = None,
    entropy: Output = False,
    prediction: Output = False,
    invalid_count: Array | None = None,
    max_workspace_bytes: int | None = None,
) -> tuple[Array, MaybeArray, MaybeArray]:
    """Runs `stepfuse_token_log_probs_forward`, and returns `log_prob, entropy, prediction`.

    One GEMM. It saves nothing for the backward pass.

    Log-probabilities of given tokens, for DPO, GRPO and scoring. core.h has the rules that all
    operators share.

    For a token with logits u = round(x weight^T) + bias and target t:

      z = softcap * tanh(u / softcap) / temperature, or u / temperature      p = softmax(z)
      log_prob = log p_t                     entropy = -sum_j p_j log p_j,   where 0 log 0 is 0

    So without a softcap, a bias of -inf rules a class out. The logits are made a piece at a time in
    the workspace, which picks the plan as it does for stepfuse_linear_cross_entropy_forward. The
    same values are rounded, and the same layouts are refused.

    A token whose target is ignore_index has log_prob 0, entropy 0, prediction -1 and zero gradient.
    Any other target outside [0, vocab) is invalid: it makes that token's log_prob, entropy and
    gradient NaN and adds 1 to invalid_count, with no stray access. Where the entropy would be NaN,
    for that reason or another, the prediction is -1.

    Per-token tensors have x's leading shape [...], at any one constant stride. A call takes fewer
    than 2^31 tokens.

    Args:
        x: [..., hidden] float
        weight: [vocab, hidden] parameter
        target: [...] index; below vocab: or ignore_index
        bias: optional [vocab] parameter
        temperature: positive and finite; default 1
        softcap: default 0, which means no cap
        ignore_index: default -100
        max_kept_tokens: An upper bound on the tokens that are not ignored. They are packed on the
            device and no GEMM work goes to the rest. If more are kept, the last of them are
            invalid; default -1, which means no bound
        log_prob: out [...] F32
        entropy: optional out [...] F32: in nats
        prediction: optional out [...] index: argmax z, the lowest on a tie
        invalid_count: optional in and out, one I32: added to
        max_workspace_bytes: a limit on scratch. Less means smaller pieces
    """
    call = Call("token_log_probs_forward", x=x, weight=weight, target=target, bias=bias)
    call.write(invalid_count=invalid_count)
    log_prob = call.output("log_prob", log_prob, x, shape_of(x)[:-1], dtype="float32")
    entropy = call.optional("entropy", entropy, x, shape_of(x)[:-1], dtype="float32")
    prediction = call.optional("prediction", prediction, target)
    call.indices("target", "weight", 0)
    call.run(
        temperature=temperature,
        softcap=softcap,
        ignore_index=ignore_index,
        max_kept_tokens=max_kept_tokens,
        max_workspace_bytes=max_workspace_bytes,
    )
    return log_prob, entropy, prediction


def token_log_probs_backward(
    x: Array,
    weight: Array,
    target: Array,
    *,
    bias: Array | None = None,
    dlog_prob: Array | None = None,
    dentropy: Array | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    max_kept_tokens: int | None = None,
    dx: Output = True,
    dweight: Output = True,
    dbias: Output = True,
    accumulate: bool = False,
    max_workspace_bytes: int | None = None,
) -> tuple[MaybeArray, MaybeArray, MaybeArray]:
    """Runs `stepfuse_token_log_probs_backward`, and returns `dx, dweight, dbias`.

    The gradients of sum(dlog_prob * log_prob + dentropy * entropy). One of the two upstream
    gradients may be absent, and is then 0. It makes the logits again, so it takes one GEMM and one
    more for each of dx and dweight. The fields from x to max_kept_tokens are as in the forward
    pass.

    Args:
        x: [..., hidden] float
        weight: [vocab, hidden] parameter
        target: [...] index; below vocab: or ignore_index
        bias: optional [vocab] parameter
        dlog_prob: optional [...] float
        dentropy: optional [...] float
        temperature: positive and finite; default 1
        softcap: default 0, which means no cap
        ignore_index: default -100
        max_kept_tokens: An upper bound on the tokens that are not ignored. They are packed on the
            device and no GEMM work goes to the rest. If more are kept, the last of them are
            invalid; default -1, which means no bound
        dx: optional out, like x
        dweight: optional out [vocab, hidden] parameter
        dbias: optional out [vocab] parameter; needs bias
        accumulate: add to dweight and dbias
        max_workspace_bytes: a limit on scratch. Less means smaller pieces
    """
    call = Call(
        "token_log_probs_backward",
        x=x,
        weight=weight,
        target=target,
        bias=bias,
        dlog_prob=dlog_prob,
        dentropy=dentropy,
    )
    dx = call.optional("dx", dx, x)
    dweight = call.optional("dweight", dweight, weight)
    dbias = call.optional("dbias", dbias, bias)
    call.accumulate(accumulate, "dweight", "dbias")
    call.run(
        temperature=temperature,
        softcap=softcap,
        ignore_index=ignore_index,
        max_kept_tokens=max_kept_tokens,
        max_workspace_bytes=max_workspace_bytes,
    )
    return dx, dweight, dbias


def lora_linear_forward(
    x: Array,
    weight: Array,
    a: Array,
    b: Array,
    bias: Array | None = None,
    addend: Array | None = None,
    *,
    projection: Array | None = None,
    scaling: float = 1.0,
    second_start: int | None = None,
    third_start: int | None = None,
    unadapted: int = 0,
    out: Array | None = None,
    projected: Array | None = None,
) -> tuple[Array, Array]:
    """Runs `stepfuse_lora_linear_forward`, and returns `y, projected`.

    On Hopper, a BF16 layer's update is part of the weight's product, if y is large enough to fill
    the GPU, outputs is a multiple of 32, and every row starts on 16 bytes. Otherwise it is a product
    of its own, which is rounded to T together with the bias and the addend.

    Linear layers with a frozen weight and LoRA adapters. core.h has the rules that all operators
    share.

      projected = x a^T      y = x weight^T + scaling * projected b^T + bias + addend

    a and scaling * b are rounded to the dtype of projected before they are used.

    The weight may be up to three layers that share x, stacked, such as q, k and v. second_start and
    third_start are then the outputs at which the later ones begin. Each layer has an adapter of its
    own, all of one rank, unless its bit is set in `unadapted`. a and b stack those that exist, so
    `ranks` is their number times the rank, and `adapted` is the sum of their layers' outputs. The
    rank is at most 4,096.

    With dropout, the adapters read another input than the weight does. The caller then multiplies
    that by a^T and passes the result as `projection`, and takes its gradient from `dprojected`.

    Args:
        x: [rows, inputs] float
        weight: [outputs, inputs] T
        a: [ranks, inputs] float
        b: [adapted, rank] float
        bias: optional [outputs] T
        addend: optional, like y
        projection: optional [rows, ranks] float: takes the place of x a^T
        scaling: default 1; PEFT's is alpha / rank
        second_start: default 0, which means that there is one layer
        third_start: default 0, which means that there are fewer than three
        unadapted: 1, 2 and 4 stand for the three layers
        out: out [rows, outputs] T; may be addend
        projected: out [rows, ranks] T
    """
    call = Call(
        "lora_linear_forward",
        x=x,
        weight=weight,
        a=a,
        b=b,
        bias=bias,
        addend=addend,
        projection=projection,
    )
    y = call.output("y", out, x, (*shape_of(x)[:1], *shape_of(weight)[:1]))
    projected = call.output("projected", projected, x, (*shape_of(x)[:1], *shape_of(a)[:1]))
    call.run(
        scaling=scaling, second_start=second_start, third_start=third_start, unadapted=unadapted
    )
    return y, projected


def lora_linear_backward(
    dy: Array,
    x: Array | None,
    weight: Array,
    a: Array,
    b: Array,
    projected: Array | None,
    *,
    dsum: Array | None = None,
    scaling: float = 1.0,
    second_start: int | None = None,
    third_start: int | None = None,
    unadapted: int = 0,
    dx: Output = True,
    da: Output = True,
    db: Output = True,
    dprojected: Output = False,
    accumulate: bool = False,
) -> tuple[MaybeArray, MaybeArray, MaybeArray, MaybeArray]:
    """Runs `stepfuse_lora_linear_backward`, and returns `dx, da, db, dprojected`.

      dprojected = scaling * dy b, rounded as projected is      dx = dy weight + dprojected a + dsum
      da = dprojected^T x      db = scaling * dy^T projected

    The update is part of the weight's product as in the forward pass, with dx for y.

    Args:
        dy: [rows, outputs] float
        x: [rows, inputs] T; needed only for da
        weight: [outputs, inputs] T
        a: [ranks, inputs] float
        b: [adapted, rank] float
        projected: [rows, ranks] T; needed only for db
        dsum: optional, like dx: the gradient that reaches x by other paths
        scaling: default 1; PEFT's is alpha / rank
        second_start: default 0, which means that there is one layer
        third_start: default 0, which means that there are fewer than three
        unadapted: 1, 2 and 4 stand for the three layers
        dx: optional out [rows, inputs] T; may be dsum
        da: optional out, like a
        db: optional out, like b
        dprojected: optional out [rows, ranks] T: dx then lacks its term
        accumulate: add to da and db
    """
    call = Call(
        "lora_linear_backward", dy=dy, x=x, weight=weight, a=a, b=b, projected=projected, dsum=dsum
    )
    dx = special.input_gradient(call, dx)
    da = call.optional("da", da, a)
    db = call.optional("db", db, b)
    dprojected = call.optional("dprojected", dprojected, dy, (*shape_of(dy)[:1], *shape_of(a)[:1]))
    call.accumulate(accumulate, "da", "db")
    call.run(
        scaling=scaling, second_start=second_start, third_start=third_start, unadapted=unadapted
    )
    return dx, da, db, dprojected


def int8_lora_linear_forward(
    q: Array,
    scale: Array,
    weight_q: Array,
    weight_scale: Array,
    a: Array,
    b: Array,
    bias: Array | None = None,
    addend: Array | None = None,
    *,
    projection: Array | None = None,
    scaling: float = 1.0,
    second_start: int | None = None,
    third_start: int | None = None,
    unadapted: int = 0,
    dtype: DType = "bfloat16",
    out: Array | None = None,
    projected: Array | None = None,
) -> tuple[Array, Array]:
    """Runs `stepfuse_int8_lora_linear_forward`, and returns `y, projected`.

    The same layer on a weight that is kept in INT8. x and the weight are given as int8.h's operators
    quantise them, with no balance. The adapters read x from q too, and are rounded after they have
    been rotated to match. The update is always part of the weight's product.

    Linear layers with a frozen weight and LoRA adapters. core.h has the rules that all operators
    share.

      projected = x a^T      y = x weight^T + scaling * projected b^T + bias + addend

    a and scaling * b are rounded to the dtype of projected before they are used.

    The weight may be up to three layers that share x, stacked, such as q, k and v. second_start and
    third_start are then the outputs at which the later ones begin. Each layer has an adapter of its
    own, all of one rank, unless its bit is set in `unadapted`. a and b stack those that exist, so
    `ranks` is their number times the rank, and `adapted` is the sum of their layers' outputs. The
    rank is at most 4,096.

    With dropout, the adapters read another input than the weight does. The caller then multiplies
    that by a^T and passes the result as `projection`, and takes its gradient from `dprojected`.

    Args:
        q: [rows, padded inputs] I8
        scale: [rows] F32
        weight_q: [outputs, padded inputs] I8
        weight_scale: [outputs] F32
        a: [ranks, inputs] float
        b: [adapted, rank] float
        bias: optional [outputs] float
        addend: optional, like y
        projection: optional [rows, ranks] float: takes the place of x a^T
        scaling: default 1; PEFT's is alpha / rank
        second_start: default 0, which means that there is one layer
        third_start: default 0, which means that there are fewer than three
        unadapted: 1, 2 and 4 stand for the three layers
        dtype: of a new result
        out: out [rows, outputs] float; may be addend
        projected: out [rows, ranks] BF16
    """
    call = Call(
        "int8_lora_linear_forward",
        q=q,
        scale=scale,
        weight_q=weight_q,
        weight_scale=weight_scale,
        a=a,
        b=b,
        bias=bias,
        addend=addend,
        projection=projection,
    )
    y = call.output("y", out, a, (*shape_of(q)[:1], *shape_of(weight_q)[:1]), dtype=dtype)
    projected = call.output(
        "projected", projected, a, (*shape_of(q)[:1], *shape_of(a)[:1]), dtype="bfloat16"
    )
    call.run(
        scaling=scaling, second_start=second_start, third_start=third_start, unadapted=unadapted
    )
    return y, projected


def int8_lora_linear_backward(
    q: Array,
    scale: Array,
    x_q: Array | None,
    x_scale: Array | None,
    weight_transposed: Array | None,
    weight_scale: Array | None,
    a: Array,
    b: Array,
    projected: Array | None,
    *,
    dsum: Array | None = None,
    scaling: float = 1.0,
    second_start: int | None = None,
    third_start: int | None = None,
    unadapted: int = 0,
    dtype: DType = "bfloat16",
    dx: Output = True,
    da: Output = True,
    db: Output = True,
    dprojected: Output = False,
    accumulate: bool = False,
) -> tuple[MaybeArray, MaybeArray, MaybeArray, MaybeArray]:
    """Runs `stepfuse_int8_lora_linear_backward`, and returns `dx, da, db, dprojected`.

    q and scale are dy, and x_q and x_scale the forward pass's q and scale. weight_transposed and
    weight_scale are the weight's q_transposed and scale_transposed. To make those from weight_q
    alone, give stepfuse_int8_quantize the first `inputs` columns of stepfuse_conv_rot_dequantize's
    result. In da and db, the thin factor is rounded to BF16 after it has taken the rows' scales.

    Args:
        q: [rows, padded outputs] I8
        scale: [rows] F32
        x_q: [rows, padded inputs] I8; needed only for da
        x_scale: [rows] F32; needed only for da
        weight_transposed: [inputs, padded outputs] I8; needed only for dx
        weight_scale: [inputs] F32; needed only for dx
        a: [ranks, inputs] float
        b: [adapted, rank] float
        projected: [rows, ranks] BF16; needed only for db
        dsum: optional, like dx: the gradient that reaches x by other paths
        scaling: default 1; PEFT's is alpha / rank
        second_start: default 0, which means that there is one layer
        third_start: default 0, which means that there are fewer than three
        unadapted: 1, 2 and 4 stand for the three layers
        dtype: of a new result
        dx: optional out [rows, inputs] float; may be dsum
        da: optional out, like a
        db: optional out, like b
        dprojected: optional out [rows, ranks] BF16: dx then lacks its term
        accumulate: add to da and db
    """
    call = Call(
        "int8_lora_linear_backward",
        q=q,
        scale=scale,
        x_q=x_q,
        x_scale=x_scale,
        weight_transposed=weight_transposed,
        weight_scale=weight_scale,
        a=a,
        b=b,
        projected=projected,
        dsum=dsum,
    )
    dx = call.optional("dx", dx, a, (*shape_of(q)[:1], *shape_of(a)[-1:]), dtype=dtype)
    da = call.optional("da", da, a)
    db = call.optional("db", db, b)
    dprojected = call.optional(
        "dprojected", dprojected, a, (*shape_of(q)[:1], *shape_of(a)[:1]), dtype="bfloat16"
    )
    call.accumulate(accumulate, "da", "db")
    call.run(
        scaling=scaling, second_start=second_start, third_start=third_start, unadapted=unadapted
    )
    return dx, da, db, dprojected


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
    reduction: Literal["mean", "sum", "none"] = "mean",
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
    """Runs `stepfuse_cross_entropy_forward`, and returns `CrossEntropyResult`.

    Cross-entropy of logits. Given dlogits, it also writes the gradient of dloss * loss (with NONE,
    of dloss * sum(token_loss)) while each row is on chip.

    Losses. core.h has the rules that all operators share.

    Both cross-entropy operators compute, for a token with logits x, target t and token weight a:

      z = softcap * tanh(x / softcap), or x      L = logsumexp(z)      w = class_weight, or all 1
      nll = (1 - e) w_t (L - z_t) + (e / vocab) sum_j w_j (L - z_j),   e = label_smoothing
      token_loss = a * (nll + z_loss_scale * L^2)
      loss = sum(a * nll) / Z + z_loss           z_loss = sum(a * z_loss_scale * L^2) / n

    For MEAN, n counts the kept tokens and Z sums their w_t, unless `denominator` replaces both.
    Otherwise both are 1. A mean over no kept tokens, or over a denominator tensor that holds 0, is 0
    and has zero gradients.

    A token whose target is ignore_index has token_loss 0, lse 0, prediction -1 and zero gradient.
    Any other target outside [0, vocab) is invalid: it makes that token's loss and gradient NaN and
    adds 1 to invalid_count, with no stray access. The other outputs of such a call mean nothing.

    Per-token tensors have the input's leading shape [...], at any one constant stride. A call takes
    fewer than 2^31 tokens. Every output is optional.

    Args:
        logits: [..., vocab] float
        target: [...] index; below vocab: or ignore_index
        class_weight: optional [vocab] parameter
        token_weight: optional [...] float: not counted in Z or n
        ignore_index: default -100
        label_smoothing: in [0, 1]; default 0
        z_loss_scale: default 0
        softcap: default 0, which means no cap
        reduction: default MEAN; not BATCHMEAN
        denominator: MEAN only; default 0, which means Z and n
        loss: optional out, one F32; not with NONE
        z_loss: optional out, one F32; not with NONE
        token_loss: optional out [...] F32
        lse: optional out [...] F32: L, for the backward pass
        prediction: optional out [...] index: argmax z, the lowest on a tie
        invalid_count: optional in and out, one I32: added to, so one can serve a step
        dloss: default 1
        dlogits: optional out, like logits; may be logits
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
    loss, token_loss = special.token_losses(call, reduction, loss, token_loss)
    z_loss = call.optional("z_loss", z_loss, logits, (), dtype="float32")
    lse = call.optional("lse", lse, logits, shape_of(logits)[:-1], dtype="float32")
    prediction = call.optional("prediction", prediction, target)
    dlogits = call.optional("dlogits", dlogits, logits)
    call.indices("target", "logits", -1)
    call.run(
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss_scale=z_loss_scale,
        softcap=softcap,
        reduction=reduction,
    )
    return CrossEntropyResult(
        loss=loss,
        z_loss=z_loss,
        token_loss=token_loss,
        lse=lse,
        prediction=prediction,
        dlogits=dlogits,
    )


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
    reduction: Literal["mean", "sum", "none"] = "mean",
    denominator: Scalar | None = None,
    dloss: Scalar = 1.0,
    dtoken_loss: Array | None = None,
    dlogits: Array | None = None,
) -> Array:
    """Runs `stepfuse_cross_entropy_backward`, and returns `dlogits`.

    The gradient from the saved lse. Each token's is multiplied by dloss and by its dtoken_loss. The
    fields from logits to denominator are as in the forward pass.

    Args:
        logits: [..., vocab] float
        target: [...] index; below vocab: or ignore_index
        lse: [...] F32
        class_weight: optional [vocab] parameter
        token_weight: optional [...] float: not counted in Z or n
        ignore_index: default -100
        label_smoothing: in [0, 1]; default 0
        z_loss_scale: default 0
        softcap: default 0, which means no cap
        reduction: default MEAN; not BATCHMEAN
        denominator: MEAN only; default 0, which means Z and n
        dloss: default 1
        dtoken_loss: optional [...] float; NONE only
        dlogits: optional out, like logits; may be logits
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
    reduction: Literal["mean", "sum", "none"] = "mean",
    denominator: Scalar | None = None,
    max_kept_tokens: int | None = None,
    int8_dweight: bool = False,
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
    """Runs `stepfuse_linear_cross_entropy_forward`, and returns `CrossEntropyResult`.

    Cross-entropy of the logits round(x weight^T) + bias, made a piece at a time in the workspace.
    Given dx, dweight or dbias, it writes the gradients too, in one pass of three GEMMs. Use that
    form when dloss is known beforehand; otherwise call the backward operator.

    The workspace picks the plan. With room, tokens go in the largest chunks that fit. A 16-bit
    dweight is rounded once a chunk and at most 8 times: where chunks would be more, it is summed in
    fp32 in the workspace, or the vocabulary is walked instead at the price of a fourth GEMM. Logits
    and their gradients are rounded to T. An F32 weight beside a 16-bit x is rounded to T in the
    workspace. Rows of x, weight and their gradients must not overlap (no stride 0).

    The fields that stepfuse_cross_entropy_forward_args has too mean the same here.

    Losses. core.h has the rules that all operators share.

    Both cross-entropy operators compute, for a token with logits x, target t and token weight a:

      z = softcap * tanh(x / softcap), or x      L = logsumexp(z)      w = class_weight, or all 1
      nll = (1 - e) w_t (L - z_t) + (e / vocab) sum_j w_j (L - z_j),   e = label_smoothing
      token_loss = a * (nll + z_loss_scale * L^2)
      loss = sum(a * nll) / Z + z_loss           z_loss = sum(a * z_loss_scale * L^2) / n

    For MEAN, n counts the kept tokens and Z sums their w_t, unless `denominator` replaces both.
    Otherwise both are 1. A mean over no kept tokens, or over a denominator tensor that holds 0, is 0
    and has zero gradients.

    A token whose target is ignore_index has token_loss 0, lse 0, prediction -1 and zero gradient.
    Any other target outside [0, vocab) is invalid: it makes that token's loss and gradient NaN and
    adds 1 to invalid_count, with no stray access. The other outputs of such a call mean nothing.

    Per-token tensors have the input's leading shape [...], at any one constant stride. A call takes
    fewer than 2^31 tokens. Every output is optional.

    Args:
        x: [..., hidden] float
        weight: [vocab, hidden] parameter
        target: [...] index; below vocab: or ignore_index
        bias: optional [vocab] parameter
        class_weight: optional [vocab] parameter
        token_weight: optional [...] float: not counted in Z or n
        ignore_index: default -100
        label_smoothing: in [0, 1]; default 0
        z_loss_scale: default 0
        softcap: default 0, which means no cap
        reduction: default MEAN; not BATCHMEAN
        denominator: MEAN only; default 0, which means Z and n
        max_kept_tokens: An upper bound on the tokens that are not ignored. They are packed on the
            device and no GEMM work goes to the rest. If more are kept, the last of them are
            invalid; default -1, which means no bound
        int8_dweight: Makes dweight as stepfuse_int8_linear_backward does. The other results are as
            without it, for the same plan. The workspace holds an INT8 copy of each piece
        loss: optional out, one F32; not with NONE
        z_loss: optional out, one F32; not with NONE
        token_loss: optional out [...] F32
        lse: optional out [...] F32: L
        prediction: optional out [...] index: argmax z, the lowest on a tie
        invalid_count: optional in and out, one I32: added to
        dloss: default 1
        dx: optional out, like x
        dweight: optional out [vocab, hidden] parameter
        dbias: optional out [vocab] parameter; needs bias
        accumulate: add to dweight and dbias
        max_workspace_bytes: a limit on scratch. Less means smaller pieces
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
    loss, token_loss = special.token_losses(call, reduction, loss, token_loss)
    z_loss = call.optional("z_loss", z_loss, x, (), dtype="float32")
    lse = call.optional("lse", lse, x, shape_of(x)[:-1], dtype="float32")
    prediction = call.optional("prediction", prediction, target)
    dx = call.optional("dx", dx, x)
    dweight = call.optional("dweight", dweight, weight)
    dbias = call.optional("dbias", dbias, bias)
    call.indices("target", "weight", 0)
    call.accumulate(accumulate, "dweight", "dbias")
    call.run(
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss_scale=z_loss_scale,
        softcap=softcap,
        reduction=reduction,
        max_kept_tokens=max_kept_tokens,
        int8_dweight=int8_dweight,
        max_workspace_bytes=max_workspace_bytes,
    )
    return CrossEntropyResult(
        loss=loss,
        z_loss=z_loss,
        token_loss=token_loss,
        lse=lse,
        prediction=prediction,
        dx=dx,
        dweight=dweight,
        dbias=dbias,
    )


def linear_cross_entropy_backward(
    x: Array,
    weight: Array,
    target: Array,
    *,
    lse: Array | None = None,
    bias: Array | None = None,
    class_weight: Array | None = None,
    token_weight: Array | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss_scale: float = 0.0,
    softcap: float | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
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
    """Runs `stepfuse_linear_cross_entropy_backward`, and returns `dx, dweight, dbias`.

    Makes the logits and L again, and takes any upstream gradient. The fields are those of the
    linear forward pass and of stepfuse_cross_entropy_backward_args.

    Args:
        x: [..., hidden] float
        weight: [vocab, hidden] parameter
        target: [...] index; below vocab: or ignore_index
        lse: optional [...] F32: not read
        bias: optional [vocab] parameter
        class_weight: optional [vocab] parameter
        token_weight: optional [...] float: not counted in Z or n
        ignore_index: default -100
        label_smoothing: in [0, 1]; default 0
        z_loss_scale: default 0
        softcap: default 0, which means no cap
        reduction: default MEAN; not BATCHMEAN
        denominator: MEAN only; default 0, which means Z and n
        max_kept_tokens: An upper bound on the tokens that are not ignored. They are packed on the
            device and no GEMM work goes to the rest. If more are kept, the last of them are
            invalid; default -1, which means no bound
        dloss: default 1
        dtoken_loss: optional [...] float; NONE only
        dx: optional out, like x
        dweight: optional out [vocab, hidden] parameter
        dbias: optional out [vocab] parameter; needs bias
        accumulate: add to dweight and dbias
        max_workspace_bytes: a limit on scratch. Less means smaller pieces
    """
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
    dx = call.optional("dx", dx, x)
    dweight = call.optional("dweight", dweight, weight)
    dbias = call.optional("dbias", dbias, bias)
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
    return dx, dweight, dbias


def matmul(
    a: Array,
    b: Array,
    addend: Array | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
    beta: float = 1.0,
    dtype: DType | None = None,
    out: Array | None = None,
) -> Array:
    """Runs `stepfuse_matmul`, and returns `out`.

    out = alpha * a b + beta * addend, summed in fp32. F32 inputs get full fp32, never TF32. The
    backward pass is two more calls: da = dout b^T and db = a^T dout.

    All tensors have one rank, from 2 up, and the same leading (batch) shape, with any batch strides;
    stride 0 repeats an input. In a and b, either of the last two dimensions has stride 1, so a
    transposed view needs no copy. In out and addend the last one has. A matrix's rows must not
    overlap, and each of m, n, k and the row strides is below 2^31.

    Adding in place to a 16-bit result, the CUDA back end may take a beta of 1 as 1 + 2^-23. That is
    within the error of the fp32 sum, but can decide an exact tie.

    Args:
        a: [..., m, k] float
        b: [..., k, n] T
        addend: optional, like out
        transpose_a: a is given as [..., k, m]
        transpose_b: b is given as [..., n, k], as a linear layer's weight is
        alpha: default 1
        beta: default 1; at 0 the addend is not read
        dtype: of a new result; default a's
        out: out [..., m, n] T or F32; may be addend: to accumulate
    """
    call = Call("matmul", a=a, b=b, addend=addend)
    out = special.product(call, out, transpose_a, transpose_b, dtype)
    call.run(transpose_a=transpose_a, transpose_b=transpose_b, alpha=alpha, beta=beta)
    return out


def tiled_mlp_forward(
    x: Array,
    gate_weight: Array,
    up_weight: Array,
    down_weight: Array,
    *,
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu",
    tile_rows: int | None = None,
    out: Array | None = None,
    max_workspace_bytes: int | None = None,
) -> Array:
    """Runs `stepfuse_tiled_mlp_forward`, and returns `y`.

    The forward pass saves nothing.

    A gated MLP that keeps only its input. core.h has the rules that all operators share.

      y = (activation(x gate_weight^T) * (x up_weight^T)) down_weight^T

    Rows go through in tiles whose intermediate results, each rounded to T, live in the workspace:
    the largest equal tiles that fit, up to tile_rows. hidden and intermediate are at least 1, and
    the rows of a matrix must not overlap (no stride 0).

    Args:
        x: [..., hidden] float
        gate_weight: [intermediate, hidden] T
        up_weight: like gate_weight
        down_weight: [hidden, intermediate] T
        activation: default SILU
        tile_rows: default 0, which means the library's choice
        out: out, like x; may be x
        max_workspace_bytes: a limit on scratch. Less means smaller pieces
    """
    call = Call(
        "tiled_mlp_forward",
        x=x,
        gate_weight=gate_weight,
        up_weight=up_weight,
        down_weight=down_weight,
    )
    y = call.output("y", out, x)
    call.run(activation=activation, tile_rows=tile_rows, max_workspace_bytes=max_workspace_bytes)
    return y


def tiled_mlp_backward(
    dy: Array,
    x: Array,
    gate_weight: Array,
    up_weight: Array,
    down_weight: Array,
    *,
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu",
    tile_rows: int | None = None,
    dx: Output = True,
    dgate_weight: Output = True,
    dup_weight: Output = True,
    ddown_weight: Output = True,
    accumulate: bool = False,
    max_workspace_bytes: int | None = None,
) -> tuple[MaybeArray, MaybeArray, MaybeArray, MaybeArray]:
    """Runs `stepfuse_tiled_mlp_backward`, and returns `dx, dgate_weight, dup_weight, ddown_weight`.

    Makes each tile's gate and up again. A 16-bit weight gradient is rounded once a tile, so with one
    the tiles are never more than 8, whatever tile_rows says. F32 gradients set no such limit. dx is
    the sum of two GEMMs, and is rounded after each.

    Args:
        dy: like x
        x: [..., hidden] float
        gate_weight: [intermediate, hidden] T
        up_weight: like gate_weight
        down_weight: [hidden, intermediate] T
        activation: default SILU
        tile_rows: default 0, which means the library's choice
        dx: optional out, like x; may be dy
        dgate_weight: optional out [intermediate, hidden] parameter
        dup_weight: optional out [intermediate, hidden] parameter
        ddown_weight: optional out [hidden, intermediate] parameter
        accumulate: add to dgate_weight, dup_weight and ddown_weight
        max_workspace_bytes: a limit on scratch. Less means smaller pieces
    """
    call = Call(
        "tiled_mlp_backward",
        dy=dy,
        x=x,
        gate_weight=gate_weight,
        up_weight=up_weight,
        down_weight=down_weight,
    )
    dx = call.optional("dx", dx, x)
    dgate_weight = call.optional("dgate_weight", dgate_weight, gate_weight)
    dup_weight = call.optional("dup_weight", dup_weight, up_weight)
    ddown_weight = call.optional("ddown_weight", ddown_weight, down_weight)
    call.accumulate(accumulate, "dgate_weight", "dup_weight", "ddown_weight")
    call.run(activation=activation, tile_rows=tile_rows, max_workspace_bytes=max_workspace_bytes)
    return dx, dgate_weight, dup_weight, ddown_weight


def modulate_forward(
    x: Array, scale: Array | None = None, shift: Array | None = None, *, out: Array | None = None
) -> Array:
    """Runs `stepfuse_modulate_forward`, and returns `y`.

    y = x * (1 + scale) + shift. With shift alone it is a broadcast add.

    The glue of diffusion transformers. core.h has the rules that all operators share. Scaling by a
    number is stepfuse_scale_add; concatenating and splitting are stepfuse_copy to and from slices.

    A "modulation" of x [..., width] is a parameter with one row for each sample, which serves all of
    that sample's rows. Its shape is x's first few sizes, then width: beside x [batch, tokens, width]
    it is usually [batch, width], and may be [width] or [batch, tokens, width]. Its rows may lie at
    any constant stride, so the pieces of one AdaLN projection need no copy. The modulations of one
    call and their gradients have one shape. Such a gradient is T or F32, is summed over the sample's
    rows in fp32 or better in a fixed order, and is always overwritten. On CUDA, with many samples,
    it takes up to 16 bytes of workspace an element.

    Args:
        x: [..., width] float
        scale: optional modulation
        shift: optional modulation
        out: out, like x; may be x
    """
    call = Call("modulate_forward", x=x, scale=scale, shift=shift)
    y = call.output("y", out, x)
    call.modulations("x", "scale", "shift")
    call.run()
    return y


def modulate_backward(
    dy: Array,
    x: Array | None,
    scale: Array | None = None,
    shift: Array | None = None,
    *,
    dx: Output = True,
    dscale: Output = True,
    dshift: Output = True,
) -> tuple[MaybeArray, MaybeArray, MaybeArray]:
    """Runs `stepfuse_modulate_backward`, and returns `dx, dscale, dshift`.

    dx = dy * (1 + scale)      dscale = sum(dy * x)      dshift = sum(dy)

    Args:
        dy: [..., width] float
        x: like dy; needed only for dscale
        scale: optional modulation
        shift: gives a new dshift its shape and dtype
        dx: optional out, like dy; may be dy
        dscale: optional out modulation; needs scale
        dshift: optional out modulation
    """
    call = Call("modulate_backward", dy=dy, x=x, scale=scale)
    dx = call.optional("dx", dx, dy)
    dscale = call.optional("dscale", dscale, scale)
    dshift = call.optional("dshift", dshift, call.model("shift", shift))
    call.modulations("dy", "scale", "dscale", "dshift")
    call.run()
    return dx, dscale, dshift


def gated_residual_forward(
    residual: Array, gate: Array, value: Array, *, out: Array | None = None
) -> Array:
    """Runs `stepfuse_gated_residual_forward`, and returns `y`.

    y = residual + gate * value

    The glue of diffusion transformers. core.h has the rules that all operators share. Scaling by a
    number is stepfuse_scale_add; concatenating and splitting are stepfuse_copy to and from slices.

    A "modulation" of x [..., width] is a parameter with one row for each sample, which serves all of
    that sample's rows. Its shape is x's first few sizes, then width: beside x [batch, tokens, width]
    it is usually [batch, width], and may be [width] or [batch, tokens, width]. Its rows may lie at
    any constant stride, so the pieces of one AdaLN projection need no copy. The modulations of one
    call and their gradients have one shape. Such a gradient is T or F32, is summed over the sample's
    rows in fp32 or better in a fixed order, and is always overwritten. On CUDA, with many samples,
    it takes up to 16 bytes of workspace an element.

    Args:
        residual: like value
        gate: modulation
        value: [..., width] float
        out: out, like value; may be residual or value
    """
    call = Call("gated_residual_forward", residual=residual, gate=gate, value=value)
    y = call.output("y", out, value)
    call.modulations("value", "gate")
    call.run()
    return y


def gated_residual_backward(
    dy: Array, gate: Array, value: Array | None, *, dgate: Output = True, dvalue: Output = True
) -> tuple[MaybeArray, MaybeArray]:
    """Runs `stepfuse_gated_residual_backward`, and returns `dgate, dvalue`.

    dvalue = dy * gate      dgate = sum(dy * value)      The residual's gradient is dy itself.

    Args:
        dy: [..., width] float
        gate: modulation
        value: like dy; needed only for dgate
        dgate: optional out modulation
        dvalue: optional out, like dy; may be dy
    """
    call = Call("gated_residual_backward", dy=dy, gate=gate, value=value)
    dgate = call.optional("dgate", dgate, gate)
    dvalue = call.optional("dvalue", dvalue, dy)
    call.modulations("dy", "gate", "dgate")
    call.run()
    return dgate, dvalue


def rms_norm_forward(
    x: Array,
    weight: Array | None = None,
    *,
    scale: Array | None = None,
    shift: Array | None = None,
    eps: float = 2.0**-23,
    weight_offset: float = 0.0,
    rounding: Literal["once", "llama"] = "once",
    out: Array | None = None,
    rstd: Output = True,
    amax: Array | None = None,
) -> tuple[Array, MaybeArray]:
    """Runs `stepfuse_rms_norm_forward`, and returns `y, rstd`.

    RMSNorm over the last dimension, with an optional residual add before it:

      s = round(x + residual), or x      rstd = 1 / sqrt(mean(s^2) + eps)      h = s * rstd
      g = weight_offset + weight, or 1   y = h * g * (1 + scale) + shift

    Args:
        x: [..., width] float
        weight: optional [width] parameter
        scale: optional modulation
        shift: optional modulation
        eps: default 2^-23
        weight_offset: default 0; Gemma has 1
        rounding: default ONCE
        out: out, like x; may be x
        rstd: optional out [...] F32: for the backward pass
        amax: optional out, one F32: stepfuse_abs_max of y
    """
    call = Call("rms_norm_forward", x=x, weight=weight, scale=scale, shift=shift)
    call.write(amax=amax)
    y = call.output("y", out, x)
    rstd = call.optional("rstd", rstd, x, shape_of(x)[:-1], dtype="float32")
    call.modulations("x", "scale", "shift")
    call.run(eps=eps, weight_offset=weight_offset, rounding=rounding)
    return y, rstd


def add_rms_norm_forward(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    *,
    scale: Array | None = None,
    shift: Array | None = None,
    eps: float = 2.0**-23,
    weight_offset: float = 0.0,
    rounding: Literal["once", "llama"] = "once",
    out: Array | None = None,
    sum: Output = True,
    rstd: Output = True,
    amax: Array | None = None,
) -> tuple[Array, MaybeArray, MaybeArray]:
    """Runs `stepfuse_rms_norm_forward`, and returns `y, sum, rstd`.

    RMSNorm over the last dimension, with an optional residual add before it:

      s = round(x + residual), or x      rstd = 1 / sqrt(mean(s^2) + eps)      h = s * rstd
      g = weight_offset + weight, or 1   y = h * g * (1 + scale) + shift

    Args:
        x: [..., width] float
        residual: optional, like x
        weight: optional [width] parameter
        scale: optional modulation
        shift: optional modulation
        eps: default 2^-23
        weight_offset: default 0; Gemma has 1
        rounding: default ONCE
        out: out, like x; may be x
        sum: optional out, like x; needs residual; may be x or residual: s
        rstd: optional out [...] F32: for the backward pass
        amax: optional out, one F32: stepfuse_abs_max of y
    """
    call = Call("rms_norm_forward", x=x, weight=weight, residual=residual, scale=scale, shift=shift)
    call.write(amax=amax)
    y = call.output("y", out, x)
    sum = call.optional("sum", sum, x)
    rstd = call.optional("rstd", rstd, x, shape_of(x)[:-1], dtype="float32")
    call.modulations("x", "scale", "shift")
    call.run(eps=eps, weight_offset=weight_offset, rounding=rounding)
    return y, sum, rstd


def rms_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None = None,
    *,
    rstd: Array,
    dsum: Array | None = None,
    weight_offset: float = 0.0,
    rounding: Literal["once", "llama"] = "once",
    dx: Output = True,
    dweight: Output = True,
    accumulate: bool = False,
) -> tuple[MaybeArray, MaybeArray]:
    """Runs `stepfuse_rms_norm_backward`, and returns `dx, dweight`.

      e = dy * (1 + scale)      m = e * g      dx = rstd * (m - h * mean(m * h)) + dsum
      dweight = sum(e * h) over all rows; dscale = sum(dy * h * g) and dshift = sum(dy) over a sample

    With LLAMA rounding, dweight and dscale take the rounded h. After a residual add, dx is the
    gradient of both x and residual.

    Args:
        dy: like x
        x: [..., width] float: the forward pass's s
        weight: optional [width] parameter
        rstd: [...] F32
        dsum: optional, like x: the gradient that reaches s by other paths
        weight_offset: default 0; Gemma has 1
        rounding: default ONCE
        dx: optional out, like x; may be dy or dsum
        dweight: optional out [width] parameter; needs weight
        accumulate: add to dweight
    """
    call = Call("rms_norm_backward", dy=dy, x=x, weight=weight, rstd=rstd, dsum=dsum)
    dx = call.optional("dx", dx, x)
    dweight = call.optional("dweight", dweight, weight)
    call.accumulate(accumulate, "dweight")
    call.run(weight_offset=weight_offset, rounding=rounding)
    return dx, dweight


def modulated_rms_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None = None,
    *,
    rstd: Array,
    scale: Array | None = None,
    shift: Array | None = None,
    dsum: Array | None = None,
    weight_offset: float = 0.0,
    rounding: Literal["once", "llama"] = "once",
    dx: Output = True,
    dweight: Output = True,
    dscale: Output = True,
    dshift: Output = True,
    accumulate: bool = False,
) -> tuple[MaybeArray, MaybeArray, MaybeArray, MaybeArray]:
    """Runs `stepfuse_rms_norm_backward`, and returns `dx, dweight, dscale, dshift`.

      e = dy * (1 + scale)      m = e * g      dx = rstd * (m - h * mean(m * h)) + dsum
      dweight = sum(e * h) over all rows; dscale = sum(dy * h * g) and dshift = sum(dy) over a sample

    With LLAMA rounding, dweight and dscale take the rounded h. After a residual add, dx is the
    gradient of both x and residual.

    Args:
        dy: like x
        x: [..., width] float: the forward pass's s
        weight: optional [width] parameter
        rstd: [...] F32
        scale: optional modulation
        shift: gives a new dshift its shape and dtype
        dsum: optional, like x: the gradient that reaches s by other paths
        weight_offset: default 0; Gemma has 1
        rounding: default ONCE
        dx: optional out, like x; may be dy or dsum
        dweight: optional out [width] parameter; needs weight
        dscale: optional out modulation; needs scale
        dshift: optional out modulation
        accumulate: add to dweight
    """
    call = Call("rms_norm_backward", dy=dy, x=x, weight=weight, rstd=rstd, dsum=dsum, scale=scale)
    dx = call.optional("dx", dx, x)
    dweight = call.optional("dweight", dweight, weight)
    dscale = call.optional("dscale", dscale, scale)
    dshift = call.optional("dshift", dshift, call.model("shift", shift))
    call.modulations("x", "scale", "dscale", "dshift")
    call.accumulate(accumulate, "dweight")
    call.run(weight_offset=weight_offset, rounding=rounding)
    return dx, dweight, dscale, dshift


def layer_norm_forward(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    scale: Array | None = None,
    shift: Array | None = None,
    eps: float = 1e-05,
    out: Array | None = None,
    mean: Output = True,
    rstd: Output = True,
) -> tuple[Array, MaybeArray, MaybeArray]:
    """Runs `stepfuse_layer_norm_forward`, and returns `y, mean, rstd`.

    LayerNorm over the last dimension:

      rstd = 1 / sqrt(mean((x - mean)^2) + eps)      h = (x - mean) * rstd
      n = h * weight + bias                          y = n * (1 + scale) + shift

    Args:
        x: [..., width] float
        weight: optional [width] parameter
        bias: optional [width] parameter
        scale: optional modulation
        shift: optional modulation
        eps: default 1e-5
        out: out, like x; may be x
        mean: optional out [...] F32: for the backward pass
        rstd: optional out [...] F32: for the backward pass
    """
    call = Call("layer_norm_forward", x=x, weight=weight, bias=bias, scale=scale, shift=shift)
    y = call.output("y", out, x)
    mean = call.optional("mean", mean, x, shape_of(x)[:-1], dtype="float32")
    rstd = call.optional("rstd", rstd, x, shape_of(x)[:-1], dtype="float32")
    call.modulations("x", "scale", "shift")
    call.run(eps=eps)
    return y, mean, rstd


def layer_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    mean: Array,
    rstd: Array,
    scale: Array | None = None,
    shift: Array | None = None,
    dx: Output = True,
    dweight: Output = True,
    dbias: Output = True,
    dscale: Output = True,
    dshift: Output = True,
    accumulate: bool = False,
) -> tuple[MaybeArray, MaybeArray, MaybeArray, MaybeArray, MaybeArray]:
    """Runs `stepfuse_layer_norm_backward`, and returns `dx, dweight, dbias, dscale, dshift`.

      e = dy * (1 + scale)      m = e * weight      dx = rstd * (m - mean(m) - h * mean(m * h))
      dweight = sum(e * h) and dbias = sum(e), over all rows
      dscale = sum(dy * n) and dshift = sum(dy), over a sample's rows

    Args:
        dy: like x
        x: [..., width] float
        weight: optional [width] parameter
        bias: optional [width] parameter: it matters only to dscale
        mean: [...] F32
        rstd: [...] F32
        scale: optional modulation
        shift: gives a new dshift its shape and dtype
        dx: optional out, like x; may be dy
        dweight: optional out [width] parameter; needs weight
        dbias: optional out [width] parameter
        dscale: optional out modulation; needs scale
        dshift: optional out modulation
        accumulate: add to dweight and dbias
    """
    call = Call(
        "layer_norm_backward",
        dy=dy,
        x=x,
        weight=weight,
        bias=bias,
        scale=scale,
        mean=mean,
        rstd=rstd,
    )
    dx = call.optional("dx", dx, x)
    dweight = call.optional("dweight", dweight, weight)
    dbias = call.optional("dbias", dbias, bias)
    dscale = call.optional("dscale", dscale, scale)
    dshift = call.optional("dshift", dshift, call.model("shift", shift))
    call.modulations("x", "scale", "dscale", "dshift")
    call.accumulate(accumulate, "dweight", "dbias")
    call.run()
    return dx, dweight, dbias, dscale, dshift


def group_norm_forward(
    x: Array,
    groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-05,
    out: Array | None = None,
    mean: Output = True,
    rstd: Output = True,
) -> tuple[Array, MaybeArray, MaybeArray]:
    """Runs `stepfuse_group_norm_forward`, and returns `y, mean, rstd`.

    Group norm. The channels (at least one) fall into `groups` equal runs, and over one sample's run,
    at all positions:

      rstd = 1 / sqrt(mean((x - mean)^2) + eps)      h = (x - mean) * rstd      y = h * weight + bias

    x is [batch, channels, ...], of rank 2 or more. Its strides say the layout: within a sample it is
    dense, with either the positions (channels first) or the channels (channels last) innermost. Any
    batch stride works. The tensors that are like x share its layout. There are fewer than 2^31
    positions, and fewer than 2^31 channels in the whole batch. Unless groups are small and channels
    first, the CUDA workspace is at least 16 bytes (backward, always 8) for each channel of each
    sample.

    Args:
        x: [batch, channels, ...] float
        groups: divides channels; default 1
        weight: optional [channels] parameter
        bias: optional [channels] parameter
        eps: default 1e-5
        out: out, like x; may be x
        mean: optional out [batch, groups] F32: for the backward pass
        rstd: optional out [batch, groups] F32: for the backward pass
    """
    call = Call("group_norm_forward", x=x, weight=weight, bias=bias)
    y = special.group_norm_result(call, out)
    mean = call.optional(
        "mean", mean, x, (*shape_of(x)[:1], call.count("groups", groups, least=1)), dtype="float32"
    )
    rstd = call.optional(
        "rstd", rstd, x, (*shape_of(x)[:1], call.count("groups", groups, least=1)), dtype="float32"
    )
    call.run(groups=groups, eps=eps)
    return y, mean, rstd


def group_norm_backward(
    dy: Array,
    x: Array,
    groups: int,
    weight: Array | None = None,
    *,
    mean: Array,
    rstd: Array,
    dx: Output = True,
    dweight: Output = True,
    dbias: Output = True,
    accumulate: bool = False,
) -> tuple[MaybeArray, MaybeArray, MaybeArray]:
    """Runs `stepfuse_group_norm_backward`, and returns `dx, dweight, dbias`.

      m = dy * weight      dx = rstd * (m - mean(m) - h * mean(m * h))
      dweight = sum(dy * h) and dbias = sum(dy), over the batch and the positions

    Args:
        dy: like x
        x: [batch, channels, ...] float
        groups: divides channels; default 1
        weight: optional [channels] parameter
        mean: [batch, groups] F32
        rstd: [batch, groups] F32
        dx: optional out, like x; may be dy
        dweight: optional out [channels] parameter; needs weight
        dbias: optional out [channels] parameter
        accumulate: add to dweight and dbias
    """
    call = Call("group_norm_backward", dy=dy, x=x, weight=weight, mean=mean, rstd=rstd)
    dx, dbias = special.group_norm_gradients(call, dx, dbias)
    dweight = call.optional("dweight", dweight, weight)
    call.accumulate(accumulate, "dweight", "dbias")
    call.run(groups=groups)
    return dx, dweight, dbias


def sum_squares(x: Array, *, out: Array | None = None, accumulate: bool = False) -> Array:
    """Runs `stepfuse_sum_squares`, and returns `out`.

    out = sum(x^2).

    Args:
        x: [...] float: dense, of any size
        out: out, one F32
        accumulate: add to out
    """
    call = Call("sum_squares", x=x)
    out = call.output("out", out, x, (), dtype="float32")
    call.accumulate(accumulate, "out")
    call.run()
    return out


def clip_factor(
    sum_squares: Array,
    max_norm: float | None = None,
    *,
    grad_scale: Scalar = 1.0,
    step: Array | None = None,
    norm: Output = True,
    factor: Output = True,
    skip: Output = True,
) -> tuple[MaybeArray, MaybeArray, MaybeArray]:
    """Runs `stepfuse_clip_factor`, and returns `norm, factor, skip`.

      norm = grad_scale * sqrt(sum(sum_squares))      skip = norm is not finite
      factor = grad_scale * min(1, max_norm / (norm + 1e-6)), or 0 with skip

    Every output is optional.

    Args:
        sum_squares: [...] F32: at one constant stride
        max_norm: default 0, which means no clipping
        grad_scale: default 1; the inverse of a loss scale
        step: optional in and out, one index: the updates made; + 1 unless skip
        norm: optional out, one F32
        factor: optional out, one F32
        skip: optional out, one I32: 0 or 1
    """
    call = Call("clip_factor", sum_squares=sum_squares)
    call.scalars(grad_scale=grad_scale)
    call.write(step=step)
    norm = call.optional("norm", norm, sum_squares, (), dtype="float32")
    factor = call.optional("factor", factor, sum_squares, (), dtype="float32")
    skip = call.optional("skip", skip, sum_squares, (), dtype="int32")
    call.run(max_norm=max_norm)
    return norm, factor, skip


def adamw(
    param: Array,
    grad: Array,
    exp_avg: Array,
    exp_avg_sq: Array,
    *,
    step: Scalar,
    master: Array | None = None,
    follow_param: bool = False,
    lr: Scalar = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-08,
    weight_decay: float = 0.01,
    grad_factor: Scalar = 1.0,
    skip: Scalar = False,
    seed: int = 0,
    first_index: int = 0,
    exp_avg_scale: Array | None = None,
    exp_avg_sq_scale: Array | None = None,
) -> None:
    """Runs `stepfuse_adamw`, and returns `None`.

    One step of torch.optim.AdamW, in place. With p the master weight if given, and otherwise param:

      g = grad * grad_factor      m = beta1 m + (1 - beta1) g      v = beta2 v + (1 - beta2) g^2
      p = p (1 - lr weight_decay) - lr m / (1 - beta1^step) / (sqrt(v / (1 - beta2^step)) + eps)

    BF16 moments, and a BF16 param with no master, are rounded stochastically so that small updates
    are not lost. The noise is a hash of (seed, step, first_index + i), so a parameter gets the same
    update whole or in shards. All tensors are dense and, but for the scales, of one shape, of any
    size.

    I8 moments are codes, with two scales for each block of 128 elements in row-major order. The last
    block may be shorter. Codes and scales start as zeros. With codes a (exp_avg) and b (exp_avg_sq):

      v = exp_avg_sq_scale * 2^floor(b / 8) * (1 + (b mod 8) / 8)
      m = exp_avg_scale * a * sqrt(v)

    The update uses the new moments before they are rounded. Then exp_avg_sq_scale becomes the least
    power of two, from 2^-110, whose codes reach the block's largest v, and exp_avg_scale makes the
    largest |a| 127. Both codes are rounded stochastically, but a v below the range of b is raised to
    its least value. A moment that is not finite makes a scale NaN, and with it the whole block. A
    shard must start where a block does.

    Args:
        param: in and out [...] float: F16 needs master. With master it receives round(p)
        grad: [...] float
        exp_avg: in and out [...] F32 or BF16 or I8: m
        exp_avg_sq: in and out, like exp_avg: v
        step: from 1; default 1
        master: optional in and out [...] F32
        follow_param: With master, param is read too. Where it is not round(master), something has
            written to it since the last step, and p starts from param.
        lr: default 1e-3
        beta1: default 0.9
        beta2: default 0.999
        eps: default 1e-8
        weight_decay: default 0.01
        grad_factor: default 1
        skip: when not 0, nothing is written; default 0
        first_index: with I8 moments, a multiple of 128
        exp_avg_scale: optional in and out [...] F32: one for each block, in any shape. I8 moments
            need it, and others refuse it
        exp_avg_sq_scale: optional in and out, like exp_avg_scale
    """
    call = Call("adamw", grad=grad)
    call.scalars(lr=lr, step=step, grad_factor=grad_factor, skip=skip)
    call.write(
        param=param,
        master=master,
        exp_avg=exp_avg,
        exp_avg_sq=exp_avg_sq,
        exp_avg_scale=exp_avg_scale,
        exp_avg_sq_scale=exp_avg_sq_scale,
    )
    call.run(
        beta1=beta1,
        beta2=beta2,
        eps=eps,
        weight_decay=weight_decay,
        seed=seed,
        first_index=first_index,
        follow_param=follow_param,
    )


def conv_rot_quantize(
    x: Array, *, q: Array | None = None, scale: Array | None = None
) -> tuple[Array, Array]:
    """Runs `stepfuse_conv_rot_quantize`, and returns `q, scale`.

    With v the rotated row, and amax its largest magnitude that is not NaN (or 0):

      scale = max(min(amax, T's largest finite value) * fp32(1 / 127), 1e-30)
      q = round(round(v) / round(scale)), taken to the nearest integer, ties to even

    where round is to T. q is clamped to [-128, 127], and NaN gives -128. A row of zeros gives q = 0,
    except in F16, where round(scale) is 0 and so q is -128.

    Quantisation. core.h has the rules that all operators share.

    ConvRot256 spreads outliers before a row is quantised. Each run of 256 columns goes through four
    stages in fp32, with s = 1, 4, 16 and 64 in that order. A stage replaces the (a, b, c, d) at
    columns i, i + s, i + 2s and i + 3s, for each i where i / s is a multiple of 4, by half of

      ((a + b) + c) - d      ((a + b) - c) + d      ((a - b) + c) + d      ((-a + b) + c) + d

    The rotation is orthogonal and its own inverse. Every step is one IEEE operation, denormals
    included, so both back ends give the same bits for any input. Neither operator has a gradient.

    Args:
        x: [..., width] float: width is a multiple of 256
        q: out [..., width] I8
        scale: out [...] F32
    """
    call = Call("conv_rot_quantize", x=x)
    q = call.output("q", q, x, dtype="int8")
    scale = call.output("scale", scale, x, shape_of(x)[:-1], dtype="float32")
    call.run()
    return q, scale


def conv_rot_dequantize(
    q: Array, scale: Array, *, dtype: DType = "float32", out: Array | None = None
) -> Array:
    """Runs `stepfuse_conv_rot_dequantize`, and returns `x`.

    x = the rotation of q * scale. A NaN is stored with every bit set but the sign.

    Quantisation. core.h has the rules that all operators share.

    ConvRot256 spreads outliers before a row is quantised. Each run of 256 columns goes through four
    stages in fp32, with s = 1, 4, 16 and 64 in that order. A stage replaces the (a, b, c, d) at
    columns i, i + s, i + 2s and i + 3s, for each i where i / s is a multiple of 4, by half of

      ((a + b) + c) - d      ((a + b) - c) + d      ((a - b) + c) + d      ((-a + b) + c) + d

    The rotation is orthogonal and its own inverse. Every step is one IEEE operation, denormals
    included, so both back ends give the same bits for any input. Neither operator has a gradient.

    Args:
        q: [..., width] I8: width is a multiple of 256
        scale: [...] F32
        dtype: of a new result
        out: out [..., width] float
    """
    call = Call("conv_rot_dequantize", q=q, scale=scale)
    x = call.output("x", out, q, dtype=dtype)
    call.run()
    return x


def rope_forward(
    q: Array,
    k: Array | None,
    cos: Array,
    sin: Array,
    *,
    positions: Array | None = None,
    style: Literal["half", "interleaved"] = "half",
    rotary_dim: int | None = None,
    time_pairs: int = 0,
    height_pairs: int = 0,
    width_pairs: int = 0,
    full_width: bool = False,
    q_out: Array | None = None,
    k_out: Array | None = None,
) -> tuple[Array, MaybeArray]:
    """Runs `stepfuse_rope_forward`, and returns `q_out, k_out`.

    Pair i, (u, v), becomes (u cos_i - v sin_i, v cos_i + u sin_i). Channels from rotary_dim on pass
    through.

    Rotary position embedding. core.h has the rules that all operators share.

    Heads (q, k, their outputs and gradients) are [batch, seq, heads, head_dim] or [seq, heads,
    head_dim], with head_dim even and of stride 1, and any other strides: a slice of packed QKV or a
    permuted [batch, heads, seq, head_dim] needs no copy. k may have its own head count. A tensor
    holds fewer than 2^31 heads in all.

    Tables (cos, sin) are [rows, rotary_dim / 2] or [1 or batch, rows, rotary_dim / 2], of one float
    dtype, with any strides. Token s reads row s, or row positions[b, s]. A position outside the
    table makes that token's rotated channels NaN. The real and imaginary parts of a complex table
    (Llama 4) are two such views, with a last stride of 2.

    With full_width, tables have rotary_dim columns (transformers, FLUX): each channel has its own
    column, and (u, v) becomes (u cos_u - v sin_u, v cos_v + u sin_v).

    With sections, stepfuse_rope_forward and stepfuse_rope_backward take M-RoPE's tables (Qwen2-VL),
    [3, 1 or batch, rows, columns]: the first time_pairs pairs read plane 0, the next height_pairs
    plane 1, and the rest plane 2.

    Args:
        q: [..., seq, heads, head_dim] float
        k: optional [..., seq, k_heads, head_dim] T
        cos: [..., rows, rotary_dim / 2] float
        sin: like cos
        positions: optional [..., seq] index; below rows: [seq] or [1 or batch, seq], with any
            strides
        style: default HALF
        rotary_dim: even; default 0, which means head_dim
        time_pairs: M-RoPE's three sections add up to rotary_dim / 2, or are all 0 when there are
            none
        full_width: the tables have rotary_dim columns
        q_out: out, like q; may be q
        k_out: out, like k; may be k: only with k
    """
    call = Call("rope_forward", q=q, k=k, cos=cos, sin=sin, positions=positions)
    q_out = call.output("q_out", q_out, q)
    k_out = call.output("k_out", k_out, k)
    call.indices("positions", "cos", -2)
    call.run(
        style=style,
        rotary_dim=rotary_dim,
        time_pairs=time_pairs,
        height_pairs=height_pairs,
        width_pairs=width_pairs,
        full_width=full_width,
    )
    return q_out, k_out


def rope_backward(
    dq_out: Array | None,
    dk_out: Array | None,
    cos: Array,
    sin: Array,
    *,
    positions: Array | None = None,
    style: Literal["half", "interleaved"] = "half",
    rotary_dim: int | None = None,
    time_pairs: int = 0,
    height_pairs: int = 0,
    width_pairs: int = 0,
    full_width: bool = False,
    dq: Output = True,
    dk: Output = True,
) -> tuple[MaybeArray, MaybeArray]:
    """Runs `stepfuse_rope_backward`, and returns `dq, dk`.

    The transposed rotation: (du, dv) becomes (du cos_u + dv sin_v, dv cos_v - du sin_u).

    Args:
        dq_out: [..., seq, heads, head_dim] float; needed only for dq
        dk_out: [..., seq, k_heads, head_dim] T; needed only for dk
        cos: [..., rows, rotary_dim / 2] float
        sin: like cos
        positions: optional [..., seq] index; below rows: [seq] or [1 or batch, seq], with any
            strides
        style: default HALF
        rotary_dim: even; default 0, which means head_dim
        time_pairs: M-RoPE's three sections add up to rotary_dim / 2, or are all 0 when there are
            none
        full_width: the tables have rotary_dim columns
        dq: optional out, like dq_out; may be dq_out
        dk: optional out, like dk_out; may be dk_out
    """
    call = Call(
        "rope_backward", dq_out=dq_out, dk_out=dk_out, cos=cos, sin=sin, positions=positions
    )
    dq = call.optional("dq", dq, dq_out)
    dk = call.optional("dk", dk, dk_out)
    call.run(
        style=style,
        rotary_dim=rotary_dim,
        time_pairs=time_pairs,
        height_pairs=height_pairs,
        width_pairs=width_pairs,
        full_width=full_width,
    )
    return dq, dk


def qk_norm_rope_forward(
    q: Array,
    k: Array | None,
    q_weight: Array | None,
    k_weight: Array | None,
    cos: Array,
    sin: Array,
    *,
    positions: Array | None = None,
    style: Literal["half", "interleaved"] = "half",
    rotary_dim: int | None = None,
    eps: float = 2.0**-23,
    weight_offset: float = 0.0,
    rounding: Literal["once", "llama"] = "once",
    full_width: bool = False,
    q_out: Array | None = None,
    k_out: Array | None = None,
) -> tuple[Array, MaybeArray]:
    """Runs `stepfuse_qk_norm_rope_forward`, and returns `q_out, k_out`.

    RMSNorm over each head (see norm.h), then RoPE, in one pass, as Qwen3 has them. With LLAMA
    rounding the norm's result is rounded to T before it is rotated, as two separate operators would
    leave it. head_dim is at most 512.

    Rotary position embedding. core.h has the rules that all operators share.

    Heads (q, k, their outputs and gradients) are [batch, seq, heads, head_dim] or [seq, heads,
    head_dim], with head_dim even and of stride 1, and any other strides: a slice of packed QKV or a
    permuted [batch, heads, seq, head_dim] needs no copy. k may have its own head count. A tensor
    holds fewer than 2^31 heads in all.

    Tables (cos, sin) are [rows, rotary_dim / 2] or [1 or batch, rows, rotary_dim / 2], of one float
    dtype, with any strides. Token s reads row s, or row positions[b, s]. A position outside the
    table makes that token's rotated channels NaN. The real and imaginary parts of a complex table
    (Llama 4) are two such views, with a last stride of 2.

    With full_width, tables have rotary_dim columns (transformers, FLUX): each channel has its own
    column, and (u, v) becomes (u cos_u - v sin_u, v cos_v + u sin_v).

    With sections, stepfuse_rope_forward and stepfuse_rope_backward take M-RoPE's tables (Qwen2-VL),
    [3, 1 or batch, rows, columns]: the first time_pairs pairs read plane 0, the next height_pairs
    plane 1, and the rest plane 2.

    Args:
        q: [..., seq, heads, head_dim] float
        k: optional [..., seq, k_heads, head_dim] T
        q_weight: optional [head_dim] parameter
        k_weight: optional [head_dim] parameter
        cos: [..., rows, rotary_dim / 2] float
        sin: like cos
        positions: optional [..., seq] index; below rows: [seq] or [1 or batch, seq], with any
            strides
        style: default HALF
        rotary_dim: even; default 0, which means head_dim
        eps: default 2^-23
        full_width: the tables have rotary_dim columns
        q_out: out, like q; may be q
        k_out: out, like k; may be k: only with k
    """
    call = Call(
        "qk_norm_rope_forward",
        q=q,
        k=k,
        q_weight=q_weight,
        k_weight=k_weight,
        cos=cos,
        sin=sin,
        positions=positions,
    )
    q_out = call.output("q_out", q_out, q)
    k_out = call.output("k_out", k_out, k)
    call.indices("positions", "cos", -2)
    call.run(
        style=style,
        rotary_dim=rotary_dim,
        eps=eps,
        weight_offset=weight_offset,
        rounding=rounding,
        full_width=full_width,
    )
    return q_out, k_out


def qk_norm_rope_backward(
    dq_out: Array,
    dk_out: Array | None,
    q: Array,
    k: Array | None,
    q_weight: Array | None,
    k_weight: Array | None,
    cos: Array,
    sin: Array,
    *,
    positions: Array | None = None,
    style: Literal["half", "interleaved"] = "half",
    rotary_dim: int | None = None,
    eps: float = 2.0**-23,
    weight_offset: float = 0.0,
    rounding: Literal["once", "llama"] = "once",
    full_width: bool = False,
    dq: Output = True,
    dk: Output = True,
    dq_weight: Output = True,
    dk_weight: Output = True,
    accumulate: bool = False,
) -> tuple[MaybeArray, MaybeArray, MaybeArray, MaybeArray]:
    """Runs `stepfuse_qk_norm_rope_backward`, and returns `dq, dk, dq_weight, dk_weight`.

    Rebuilds each head's rstd from q and k, so the forward pass saves nothing but its inputs.

    Args:
        dq_out: like q
        dk_out: optional, like k: given with k
        q: [..., seq, heads, head_dim] float
        k: optional [..., seq, k_heads, head_dim] T
        q_weight: optional [head_dim] parameter
        k_weight: optional [head_dim] parameter
        cos: [..., rows, rotary_dim / 2] float
        sin: like cos
        positions: optional [..., seq] index; below rows: [seq] or [1 or batch, seq], with any
            strides
        style: default HALF
        rotary_dim: even; default 0, which means head_dim
        eps: default 2^-23
        full_width: the tables have rotary_dim columns
        dq: optional out, like q; may be dq_out
        dk: optional out, like k; may be dk_out
        dq_weight: optional out [head_dim] parameter; needs q_weight
        dk_weight: optional out [head_dim] parameter; needs k_weight
        accumulate: add to dq_weight and dk_weight
    """
    call = Call(
        "qk_norm_rope_backward",
        dq_out=dq_out,
        dk_out=dk_out,
        q=q,
        k=k,
        q_weight=q_weight,
        k_weight=k_weight,
        cos=cos,
        sin=sin,
        positions=positions,
    )
    dq = call.optional("dq", dq, q)
    dk = call.optional("dk", dk, k)
    dq_weight = call.optional("dq_weight", dq_weight, q_weight)
    dk_weight = call.optional("dk_weight", dk_weight, k_weight)
    call.accumulate(accumulate, "dq_weight", "dk_weight")
    call.run(
        style=style,
        rotary_dim=rotary_dim,
        eps=eps,
        weight_offset=weight_offset,
        rounding=rounding,
        full_width=full_width,
    )
    return dq, dk, dq_weight, dk_weight


def rope_table(
    positions: Array,
    rotary_dim: int,
    *,
    theta: float = 10000.0,
    scaling: Literal["default", "linear", "llama3", "yarn"] = "default",
    factor: float = 1.0,
    original_max_position_embeddings: int | None = None,
    low_freq_factor: float = 1.0,
    high_freq_factor: float = 4.0,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
    attention_factor: float | None = None,
    mscale: float | None = None,
    mscale_all_dim: float | None = None,
    truncate: bool = True,
    dtype: DType = "float32",
    cos: Array | None = None,
    sin: Array | None = None,
) -> tuple[Array, Array]:
    """Runs `stepfuse_rope_table`, and returns `cos, sin`.

    Builds the tables, in float64: row p, column i holds A cos(p f_i) and A sin(p f_i). f_i is
    theta^(-2i / rotary_dim) after scaling, and A is 1 except with YARN.

    Rotary position embedding. core.h has the rules that all operators share.

    Heads (q, k, their outputs and gradients) are [batch, seq, heads, head_dim] or [seq, heads,
    head_dim], with head_dim even and of stride 1, and any other strides: a slice of packed QKV or a
    permuted [batch, heads, seq, head_dim] needs no copy. k may have its own head count. A tensor
    holds fewer than 2^31 heads in all.

    Tables (cos, sin) are [rows, rotary_dim / 2] or [1 or batch, rows, rotary_dim / 2], of one float
    dtype, with any strides. Token s reads row s, or row positions[b, s]. A position outside the
    table makes that token's rotated channels NaN. The real and imaginary parts of a complex table
    (Llama 4) are two such views, with a last stride of 2.

    With full_width, tables have rotary_dim columns (transformers, FLUX): each channel has its own
    column, and (u, v) becomes (u cos_u - v sin_u, v cos_v + u sin_v).

    With sections, stepfuse_rope_forward and stepfuse_rope_backward take M-RoPE's tables (Qwen2-VL),
    [3, 1 or batch, rows, columns]: the first time_pairs pairs read plane 0, the next height_pairs
    plane 1, and the rest plane 2.

    Args:
        positions: optional [...] index: each row's p. Needed above rank 2; without it, p is the
            row's number
        theta: default 10000
        factor: default 1
        original_max_position_embeddings: needed by LLAMA3 and YARN; default 0, which means unset
        low_freq_factor: LLAMA3; default 1
        high_freq_factor: LLAMA3; default 4
        beta_fast: YARN; default 32
        beta_slow: YARN; default 1
        attention_factor: YARN's A; default 0, which means derived from factor and the next two
        mscale: YARN; default 0, which means unset
        mscale_all_dim: YARN; default 0, which means unset
        truncate: YARN; default 1
        dtype: of a new result
        cos: out [..., rotary_dim / 2] float
        sin: out, like cos
    """
    call = Call("rope_table", positions=positions)
    cos, sin = special.rope_tables(call, cos, sin, rotary_dim, dtype)
    call.run(
        theta=theta,
        scaling=scaling,
        factor=factor,
        original_max_position_embeddings=original_max_position_embeddings,
        low_freq_factor=low_freq_factor,
        high_freq_factor=high_freq_factor,
        beta_fast=beta_fast,
        beta_slow=beta_slow,
        attention_factor=attention_factor,
        mscale=mscale,
        mscale_all_dim=mscale_all_dim,
        truncate=truncate,
    )
    return cos, sin


def sdpa_forward(
    q: Array,
    k: Array,
    v: Array,
    *,
    offsets: Array | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    longest: int | None = None,
    tiled: bool = False,
    out: Array | None = None,
    lse: Array | None = None,
) -> tuple[Array, Array]:
    """Runs `stepfuse_sdpa_forward`, and returns `y, lse`.

    Attention's result, and what its backward pass needs beside.

    Scaled dot-product attention. core.h has the rules that all operators share.

      s = scale * q k^T      lse = logsumexp(s)      y = softmax(s) v

    for each head, over the keys that a query sees. Query head h reads key and value head
    h / (heads / kv_heads). head_dim is at most 512. A head's last dimension has stride 1 and its
    other strides are free, so q, k and v can be views of one packed buffer. lse is dense.

    Query i sees every key of its sequence; with `causal`, none after key i; with `window`, none
    before key i - window + 1; and with `offsets`, only those of its own document. One that sees no
    key has a y of 0. A NaN or infinity in a token may also reach tokens that do not see it.

    Document d is the tokens from offsets[d] up to offsets[d + 1], and may be empty. Offsets start at
    0, never fall, and end at seq. If they do not, or a document exceeds `longest`, the CPU refuses
    the call and a GPU fills every output with NaN.

    In 16 bits a GPU rounds softmax(s) and the gradient of s to T before it multiplies by them.

    Plans. A GPU runs cuDNN's kernels, which are compiled for one case, so a call there needs a plan.
    Fill in the arguments, make a plan of them, and put it in `plan`. It then serves every call that
    differs only in its data pointers, which must be multiples of 16, or in a `longest` that rounds
    up to the same multiple of 128. Where cuDNN is absent or cannot serve the case, as in F32, making
    the plan fails and says why. The caller may then set `tiled`, for the library's own kernels,
    which are slower and need no plan. The CPU always works in tiles, and takes a plan or none. Tiles
    need memory in proportion to the length.

    A size query for a GPU, with neither a plan nor `tiled`, gives a bound for cuDNN on Hopper.

    Args:
        q: [batch, seq, heads, head_dim] float
        k: [batch, kv_seq, kv_heads, head_dim] T
        v: like k
        offsets: optional [bounds] index: batch must be 1, and kv_seq be seq
        scale: default 0, which means 1 / sqrt(head_dim)
        window: default 0, which means none; needs causal, and kv_seq to be seq
        longest: default 0, which means seq; needs offsets: the most tokens in a document. A tight
            one saves cuDNN time and memory
        out: out, like q
        lse: out [batch, heads, seq] F32
    """
    call = Call("sdpa_forward", q=q, k=k, v=v, offsets=offsets)
    y = call.output("y", out, q)
    lse = call.output(
        "lse", lse, q, (*shape_of(q)[:1], *shape_of(q)[2:3], *shape_of(q)[1:2]), dtype="float32"
    )
    call.run(scale=scale, causal=causal, window=window, longest=longest, tiled=tiled)
    return y, lse


def sdpa_backward(
    dy: Array,
    q: Array,
    k: Array,
    v: Array,
    y: Array,
    *,
    lse: Array,
    offsets: Array | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    longest: int | None = None,
    deterministic: bool = False,
    tiled: bool = False,
    dq: Output = True,
    dk: Output = True,
    dv: Output = True,
) -> tuple[MaybeArray, MaybeArray, MaybeArray]:
    """Runs `stepfuse_sdpa_backward`, and returns `dq, dk, dv`.

    The gradients of attention. Give it the options that the forward pass had, and all of its keys:
    y and lse cannot be merged from several calls. One pass may be tiled and the other not.

    Args:
        dy: like q
        q: [batch, seq, heads, head_dim] float
        k: [batch, kv_seq, kv_heads, head_dim] T
        v: like k
        y: like q
        lse: [batch, heads, seq] F32
        offsets: optional [bounds] index: batch must be 1, and kv_seq be seq
        scale: default 0, which means 1 / sqrt(head_dim)
        window: default 0, which means none; needs causal, and kv_seq to be seq
        longest: default 0, which means seq; needs offsets: the most tokens in a document. A tight
            one saves cuDNN time and memory
        deterministic: Makes cuDNN repeat bit for bit, as tiles always do. Its workspace then grows
            with the square of the length, and it takes no offsets
        dq: optional out, like q
        dk: optional out, like k
        dv: optional out, like k
    """
    call = Call("sdpa_backward", dy=dy, q=q, k=k, v=v, offsets=offsets, y=y, lse=lse)
    dq = call.optional("dq", dq, q)
    dk = call.optional("dk", dk, k)
    dv = call.optional("dv", dv, v)
    call.run(
        scale=scale,
        causal=causal,
        window=window,
        longest=longest,
        deterministic=deterministic,
        tiled=tiled,
    )
    return dq, dk, dv


def soft_cross_entropy_forward(
    logits: Array,
    target: Array,
    *,
    class_weight: Array | None = None,
    token_weight: Array | None = None,
    label_smoothing: float = 0.0,
    z_loss_scale: float = 0.0,
    softcap: float | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    denominator: Scalar | None = None,
    loss: Output = True,
    z_loss: Output = False,
    token_loss: Output = False,
    lse: Output = True,
    target_sum: Output = True,
) -> CrossEntropyResult:
    """Runs `stepfuse_soft_cross_entropy_forward`, and returns `CrossEntropyResult`.

    Reads the logits and the target once. Every output is optional.

    Cross-entropy with class probabilities as targets. core.h has the rules that all operators share.

    For a token with logits x, target t and token weight a:

      z = softcap * tanh(x / softcap), or x      L = logsumexp(z)      w = class_weight, or all 1
      q_j = w_j ((1 - e) t_j + e / vocab),   e = label_smoothing
      token_loss = a * (sum_j q_j (L - z_j) + z_loss_scale * L^2)
      loss = sum(token_loss) / n                 z_loss = sum(a * z_loss_scale * L^2) / n

    For MEAN, n counts the tokens, whatever the class weights, unless `denominator` replaces it.
    Otherwise it is 1. A mean over no tokens, or over a denominator tensor that holds 0, is 0 and has
    zero gradients.

    A target may hold any values: it is not checked, and need not sum to 1. A class whose q_j is 0
    adds 0 even if its logit is -inf. Per-token tensors have the leading shape [...], at any one
    constant stride.

    Args:
        logits: [..., vocab] float
        target: [..., vocab] parameter: class probabilities
        class_weight: optional [vocab] parameter
        token_weight: optional [...] float: not counted in n
        label_smoothing: in [0, 1]; default 0
        z_loss_scale: default 0
        softcap: default 0, which means no cap
        reduction: default MEAN; not BATCHMEAN
        denominator: MEAN only; default 0, which means the number of tokens
        loss: optional out, one F32; not with NONE
        z_loss: optional out, one F32; not with NONE
        token_loss: optional out [...] F32
        lse: optional out [...] F32: L, for the backward pass
        target_sum: optional out [...] F32: sum_j q_j, for the backward pass
    """
    call = Call(
        "soft_cross_entropy_forward",
        logits=logits,
        target=target,
        class_weight=class_weight,
        token_weight=token_weight,
    )
    call.scalars(denominator=denominator)
    loss, token_loss = special.token_losses(
        call, reduction, loss, token_loss, shape_of(logits)[:-1]
    )
    z_loss = call.optional("z_loss", z_loss, logits, (), dtype="float32")
    lse = call.optional("lse", lse, logits, shape_of(logits)[:-1], dtype="float32")
    target_sum = call.optional(
        "target_sum", target_sum, logits, shape_of(logits)[:-1], dtype="float32"
    )
    call.run(
        label_smoothing=label_smoothing,
        z_loss_scale=z_loss_scale,
        softcap=softcap,
        reduction=reduction,
    )
    return CrossEntropyResult(
        loss=loss, z_loss=z_loss, token_loss=token_loss, lse=lse, target_sum=target_sum
    )


def soft_cross_entropy_backward(
    logits: Array,
    target: Array,
    *,
    lse: Array,
    target_sum: Array,
    class_weight: Array | None = None,
    token_weight: Array | None = None,
    label_smoothing: float = 0.0,
    z_loss_scale: float = 0.0,
    softcap: float | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    denominator: Scalar | None = None,
    dloss: Scalar = 1.0,
    dtoken_loss: Array | None = None,
    dlogits: Output = True,
    dtarget: Output = False,
) -> tuple[MaybeArray, MaybeArray]:
    """Runs `stepfuse_soft_cross_entropy_backward`, and returns `dlogits, dtarget`.

      dz_j = g ((target_sum + 2 z_loss_scale L) exp(z_j - L) - q_j)
      dtarget_j = g (1 - e) w_j (L - z_j)

    g is dloss * a / n, times the token's dtoken_loss. dlogits is dz times the soft cap's slope. The
    fields from logits to denominator are as in the forward pass.

    Args:
        logits: [..., vocab] float
        target: [..., vocab] parameter: class probabilities
        lse: [...] F32
        target_sum: [...] F32
        class_weight: optional [vocab] parameter
        token_weight: optional [...] float: not counted in n
        label_smoothing: in [0, 1]; default 0
        z_loss_scale: default 0
        softcap: default 0, which means no cap
        reduction: default MEAN; not BATCHMEAN
        denominator: MEAN only; default 0, which means the number of tokens
        dloss: default 1
        dtoken_loss: optional [...] float; NONE only
        dlogits: optional out, like logits; may be logits
        dtarget: optional out, like target; may be target
    """
    call = Call(
        "soft_cross_entropy_backward",
        logits=logits,
        target=target,
        class_weight=class_weight,
        token_weight=token_weight,
        lse=lse,
        target_sum=target_sum,
        dtoken_loss=dtoken_loss,
    )
    call.scalars(denominator=denominator, dloss=dloss)
    dlogits = call.optional("dlogits", dlogits, logits)
    dtarget = call.optional("dtarget", dtarget, target)
    call.run(
        label_smoothing=label_smoothing,
        z_loss_scale=z_loss_scale,
        softcap=softcap,
        reduction=reduction,
    )
    return dlogits, dtarget


def softmax_forward(
    x: Array,
    *,
    scale: float = 1.0,
    log: bool = False,
    causal: bool = False,
    out: Array | None = None,
) -> Array:
    """Runs `stepfuse_softmax_forward`, and returns `y`.

    y = softmax(scale * x) over the last dimension, or its logarithm. An entry of -inf gives 0 (-inf
    with `log`). A row of only -inf, or with +inf or NaN, gives NaN.

    Args:
        x: [..., width] float
        scale: default 1
        log: log-softmax
        causal: x is [..., queries, width] with queries <= width, and entry (i, j) counts as -inf
            where j > i + width - queries.
        out: out, like x; may be x
    """
    call = Call("softmax_forward", x=x)
    y = call.output("y", out, x)
    call.run(scale=scale, log=log, causal=causal)
    return y


def softmax_backward(
    dy: Array,
    y: Array,
    *,
    scale: float = 1.0,
    log: bool = False,
    causal: bool = False,
    dx: Array | None = None,
) -> Array:
    """Runs `stepfuse_softmax_backward`, and returns `dx`.

    dx = scale * y * (dy - sum(dy * y)), or with `log`, scale * (dy - exp(y) * sum(dy)). With
    `causal`, dy counts as 0 at masked entries, and dx is 0 there.

    Args:
        dy: like y
        y: [..., width] float
        scale: default 1
        log: log-softmax
        causal: x is [..., queries, width] with queries <= width, and entry (i, j) counts as -inf
            where j > i + width - queries.
        dx: optional out, like y; may be dy or y
    """
    call = Call("softmax_backward", dy=dy, y=y)
    dx = call.output("dx", dx, y)
    call.run(scale=scale, log=log, causal=causal)
    return dx


def sparsemax_forward(x: Array, *, causal: bool = False, out: Array | None = None) -> Array:
    """Runs `stepfuse_sparsemax_forward`, and returns `y`.

    y = max(x - tau, 0) over the last dimension, with the tau that makes each row add up to 1. An
    entry of -inf gives 0. A row of only -inf, or with +inf or NaN, gives NaN throughout.

    Args:
        x: [..., width] float
        causal: as for softmax
        out: out, like x; may be x
    """
    call = Call("sparsemax_forward", x=x)
    y = call.output("y", out, x)
    call.run(causal=causal)
    return y


def sparsemax_backward(dy: Array, y: Array, *, dx: Array | None = None) -> Array:
    """Runs `stepfuse_sparsemax_backward`, and returns `dx`.

    Where y > 0, dx is dy less its mean over those entries. Where y is 0, dx is 0 whatever dy holds.
    A row of NaN gives NaN.

    Args:
        dy: like y
        y: [..., width] float
        dx: optional out, like y; may be dy or y
    """
    call = Call("sparsemax_backward", dy=dy, y=y)
    dx = call.output("dx", dx, y)
    call.run()
    return dx
