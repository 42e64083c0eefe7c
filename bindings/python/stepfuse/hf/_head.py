"""The operands of logits that have not been made, and keeping them as the forward pass had them."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from stepfuse.errors import UnsupportedError
from stepfuse.hf._forwards import count
from stepfuse.torch._runtime import private

ADVICE = "call the model with skip_logits=False"

# Those that a step of training would change. They last only while their logits are held.
_AT_RISK: "WeakSet[Head]" = WeakSet()


def _situation() -> object:
    """A head that another thread calls, or that a checkpoint will call again, must not defer."""
    return None if is_compiling() else (threading.get_ident(), private.saved_tensor_hooks())


class Run:
    """One call of a model's forward method."""

    def __init__(self, calls: Counter[str]) -> None:
        self.calls, self._situation = calls, _situation()
        self.copies_weights = False  # the head's, which FSDP may free as the run ends
        self.is_over = False

    def is_current(self) -> bool:
        return self._situation == _situation()


class Head:
    """With no weight, `hidden` is logits that were made already."""

    def __init__(self, run: Run, hidden: Tensor, weight: Any = None, bias: Any = None) -> None:
        self.run, self.hidden, self.weight, self.bias = run, hidden, weight, bias
        self.vocab = hidden.shape[-1] if weight is None else weight.shape[0]
        self.before_backward: list[Callable[..., Any]] = []  # FSDP's hooks
        self.is_sharded = False
        if weight is not None:
            self._versions_then, self._checksums_then = self._versions(), self._checksums()

    def _operands(self) -> list[Tensor]:
        return [self.hidden, self.weight, *([] if self.bias is None else [self.bias])]

    def _versions(self) -> list[int] | None:
        return None if is_compiling() else [private.version_of(t) for t in self._operands()]

    def _checksums(self) -> Tensor:
        """No version counts a change through `.data`. Integers sum alike in any order."""
        sums = []
        for tensor in self._operands():
            bits = torch.int32 if tensor.dtype == torch.float32 else torch.int16
            sums.append(tensor.detach().view(bits).sum(-1, dtype=bits).flatten().int())
        return torch.cat(sums)

    def _has_its_versions(self) -> bool:
        has_memory = self.weight.untyped_storage().size() > 0
        return has_memory and self._versions_then in (None, self._versions())

    def logits(self) -> Tensor:
        if self.weight is None:
            return self.hidden
        if (self.run.is_over and not is_compiling()) and not (
            self._has_its_versions() and torch.equal(self._checksums(), self._checksums_then)
        ):
            raise UnsupportedError(
                "the logits were not made in the forward pass, and the head's weights or input have"
                f" changed since: read them sooner, or {ADVICE}"
            )
        if not is_compiling():
            _AT_RISK.discard(self)
        count(self.run.calls, "logits")
        dtype = self.hidden.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return self.hooked(nn.functional.linear(self.hidden, self.weight.to(dtype), bias))

    def hooked(self, result: Tensor) -> Tensor:
        for hook in self.before_backward if result.requires_grad else ():
            result.register_hook(hook)  # type: ignore[no-untyped-call]
        return result

    def copy_weights(self) -> None:
        if is_compiling() or self._has_its_versions():
            self.weight = self.weight.clone()
            self.bias = None if self.bias is None else self.bias.clone()
            self._versions_then = self._versions()

    def outlive_training(self, is_sharded: bool) -> None:
        """If its logits are still held and unread in a backward pass, it copies its weights."""
        self.is_sharded = is_sharded
        _AT_RISK.add(self)


def protect_unread_logits(_: Tensor) -> None:
    """A hook for the start of a backward pass. FSDP frees the weights before its end."""
    _copy_weights(lambda head: head.is_sharded)
    if _AT_RISK:
        private.after_backward(lambda: _copy_weights(lambda head: True))


def _copy_weights(is_due: Callable[[Head], bool]) -> None:
    for head in list(filter(is_due, _AT_RISK)):
        _AT_RISK.discard(head)
        with torch.enable_grad():
            head.copy_weights()
