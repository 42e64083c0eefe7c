"""Logits that are made only if they are read.

A model's own forward method runs on them. They note what it does, as long as the fused loss can do
that too: scaling, a soft cap, widening, and picking or flattening tokens. Its cross-entropy is then
the fused one. Anything else makes them, so no model gets a wrong result.
"""

import math
import weakref
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from stepfuse.hf import _operators
from stepfuse.hf._forwards import count
from stepfuse.hf._fusable import is_dense
from stepfuse.hf._head import Head, protect_unread_logits
from stepfuse.hf._probe import outside_checkpoints

Step = tuple[str, tuple[Any, ...]]  # a method of a tensor, and its arguments


class Logits:
    """`cap * tanh(scale * z)`, or with no cap `scale * z`. z is the head's result for `rows`."""

    def __init__(self, head: Head, parent: "Logits | None" = None, step: Step = ("", ())) -> None:
        self.head, self._parent, self._step = head, parent, step
        self.rows: Tensor = parent.rows if parent else head.hidden
        self.dtype: torch.dtype = parent.dtype if parent else head.hidden.dtype
        self.scale: float = parent.scale if parent else 1.0
        self.cap: float | None = parent.cap if parent else None
        self.made: list[Any] = []  # once they are read: the tensor, and the node that it had then
        self.records_gradients: bool = torch.is_grad_enabled() and (
            parent is None or parent.records_gradients
        )
        self._children: list[weakref.ref[Logits]] = []
        if parent and not is_compiling():
            parent._children.append(weakref.ref(self))

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.rows.shape[:-1], self.head.vocab])

    def make(self) -> Tensor:
        if self._parent is not None and not self._parent.made:
            self._parent.make()
        if not self.made:
            # A reader's modes must not apply: these stand for results of the forward pass.
            with (
                nullcontext() if is_compiling() else torch.inference_mode(self.rows.is_inference()),
                nullcontext() if is_compiling() else outside_checkpoints(),
                torch.set_grad_enabled(self.records_gradients),
                torch.autocast(self.rows.device.type, enabled=False),
            ):
                parent, (method, args) = self._parent, self._step
                made = getattr(parent.made[0], method)(*args) if parent else self.head.logits()
            self.made += [made, None if is_compiling() else made.grad_fn]
            self._parent = None
            # They must not see what the reader may now change in place.
            for reference in self._children:
                if (child := reference()) is not None:
                    child.make()
        tensor: Tensor = self.made[0]
        return tensor

    def after(self, method: str, *args: Any) -> "Logits | None":
        """What the tensor's method of this name gives, or None if that needs their values."""
        result = Logits(self.head, self, (method, args))
        name = method[2:-2] if method.startswith("__") else method
        if name in ("mul", "div", "truediv") and len(args) == 1 and _is_positive(args[0]):
            factor = args[0] if name == "mul" else 1 / args[0]
            if self.cap is None:
                result.scale = self.scale * factor
            else:
                result.cap = self.cap * factor
        elif name == "tanh" and self.cap is None:
            result.cap = 1.0
        elif name == "float" or (name == "to" and len(args) == 1 and args[0] is torch.float32):
            result.dtype = torch.float32
        elif name in ("view", "reshape") and self._flattens(*args):
            result.rows = self.rows.flatten(0, -2)
        elif name == "getitem" and _picks_tokens(args[0], self.rows.dim()):
            result.rows = self.rows[args[0]]
        elif name not in ("contiguous", "clone"):
            return None
        return result

    def _flattens(self, *shape: Any) -> bool:
        if len(shape) != 2 or isinstance(shape[0], Tensor) or isinstance(shape[1], Tensor):
            return False
        return bool(shape[1] == self.head.vocab and shape[0] in (-1, self.rows.shape[:-1].numel()))

    def cross_entropy(
        self,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor | None:
        """As `torch.nn.functional`'s, or None if that needs their values."""
        head, rows = self.head, self.rows
        if head.run.is_over or not (
            (weight is None and size_average is None and reduce is None and label_smoothing == 0)
            and reduction in ("mean", "sum")
            and is_dense(target)
            and (target.dtype, target.device) == (torch.int64, rows.device)
            and rows.dim() == 2
            and target.shape == rows.shape[:1]
        ):
            return None
        # The kernels' soft cap is cap * tanh(z / cap).
        bias, scale = head.bias, self.scale * (self.cap or 1.0)
        if not math.isclose(scale, 1.0):
            rows, bias = rows * scale, None if bias is None else bias * scale
        options = {"target": target, "ignore_index": ignore_index, "reduction": reduction}
        if head.weight is None:
            # Backward reads the logits, which the caller may change in place.
            rows = rows.clone() if rows.requires_grad else rows
            loss = _operators.cross_entropy(rows, **options, softcap=self.cap)
        else:
            count(head.run.calls, "loss")
            kept = _kept_tokens(target, ignore_index)
            loss = _operators.linear_cross_entropy(
                rows, head.weight, bias, **options, softcap=self.cap, max_kept_tokens=kept
            )
            if loss.requires_grad and not is_compiling():
                head.hooked(loss).register_hook(protect_unread_logits)  # type: ignore[no-untyped-call]
        return loss if torch.is_autocast_enabled(rows.device.type) else loss.to(self.dtype)


def _is_positive(number: Any) -> bool:
    return isinstance(number, int | float) and 0 < number < math.inf


def _picks_tokens(index: Any, rank: int) -> bool:
    """As `[..., :-1, :]` does."""
    return (
        isinstance(index, tuple)
        and len(index) > 1
        and all(isinstance(part, slice) or part is Ellipsis for part in index)
        and (len(index) == rank or index[0] is Ellipsis)
        and index[-1] == slice(None)
    )


def _kept_tokens(target: Tensor, ignore_index: int) -> int | None:
    """Counting waits for the GPU, which a graph cannot do."""
    if is_compiling() or (target.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    return int((target != ignore_index).sum())
