"""What a model's code and its caller hold in place of logits that have not been made."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from stepfuse.errors import UnsupportedError
from stepfuse.hf._head import ADVICE
from stepfuse.hf._logits import Logits
from stepfuse.torch._runtime import private

_FACTS = ("shape", "dtype", "device", "layout", "ndim", "is_cuda", "is_cpu", "is_meta", "is_sparse")
# These need no values.
_ABOUT_THE_TENSOR = {
    *(getattr(Tensor, name).__get__ for name in (*_FACTS, "requires_grad", "grad_fn", "is_leaf")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.element_size),
    *(Tensor.is_floating_point, torch.is_floating_point, Tensor.is_complex, torch.is_complex),
}


def lazy(logits: Logits) -> Any:
    if is_compiling():
        return TracedLogits(logits)
    head = logits.head
    operands = (head.hidden, head.weight, head.bias) if logits.records_gradients else ()
    return _Link.apply(logits, *operands)  # type: ignore[no-untyped-call]


def is_lazy(value: object) -> bool:
    return isinstance(value, LazyLogits | TracedLogits)


def _values(held: Any) -> Any:
    if type(held) in (list, tuple):
        return type(held)(_values(each) for each in held)
    return held.values_with_graph() if is_lazy(held) else held


def _call(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args and is_lazy(args[0]) and args[0].is_pending():
        logits: Logits = args[0].logits
        if function is torch.nn.functional.cross_entropy:
            if (loss := logits.cross_entropy(*args[1:], **kwargs)) is not None:
                return loss
        elif not kwargs and (result := logits.after(name, *args[1:])):
            return lazy(result)
    return function(*_values(args), **{key: _values(value) for key, value in kwargs.items()})


class LazyLogits(Tensor):
    """A tensor with no memory. PyTorch's functions are given the real one in its place."""

    logits: Logits

    def is_pending(self) -> bool:
        return not self.logits.made and not self._has_foreign_node()

    def _has_foreign_node(self) -> bool:
        """An `autograd.Function` that returns lazy logits makes its own backward pass theirs."""
        with private.without_subclass_functions():
            return self.grad_fn is not None and self.grad_fn.name() != "_LinkBackward"

    def values_with_graph(self) -> Any:
        if self._has_foreign_node():
            return _Reveal.apply(self)  # type: ignore[no-untyped-call]
        return self.logits.make()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ABOUT_THE_TENSOR and not args[0].logits.made:
            with private.without_subclass_functions():
                return func(*args, **(kwargs or {}))
        if func is Tensor.register_hook and private.is_fsdp_hook(args[1]):
            return args[0].logits.head.before_backward.append(args[1])
        if func in (Tensor.register_hook, Tensor.retain_grad) or (
            func is torch.autograd.grad and any(map(is_lazy, args[1]))
        ):
            raise UnsupportedError(f"the fused loss gives the logits no gradient: {ADVICE}")
        return _call(func, func.__name__, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only C++ code gets here, and autograd has seen its call already."""
        given = args, kwargs or {}
        args, kwargs = private.map_instances(cls, lambda held: held.logits.make().detach(), given)
        return func(*args, **kwargs)


class _Link(torch.autograd.Function):
    """Takes the gradient from an `autograd.Function`, which is given the lazy tensor itself."""

    @staticmethod
    def forward(ctx: Any, logits: Logits, *operands: Tensor | None) -> Any:
        ctx.made, ctx.operands = logits.made, operands
        ctx.set_materialize_grads(False)
        tensor = private.tensor_without_memory(LazyLogits, logits.rows, logits.shape, logits.dtype)
        tensor.logits = logits
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[1:]
        if gradient is None:
            return (None,) * (1 + len(wanted))
        made, node = ctx.made
        if made.grad_fn is not node:
            raise UnsupportedError(
                f"an autograd.Function was given logits that were changed in place: {ADVICE}"
            )
        operands = [operand for operand, yes in zip(ctx.operands, wanted, strict=True) if yes]
        found = iter(
            torch.autograd.grad(
                made, operands, gradient, True, create_graph=torch.is_grad_enabled()
            )
        )
        return None, *(next(found) if yes else None for yes in wanted)


class _Reveal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, held: LazyLogits) -> Tensor:
        return held.logits.make().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class TracedLogits:
    """Under torch.compile, which cannot make such a tensor, this acts as one."""

    def __init__(self, logits: Logits) -> None:
        self.logits = logits
        self.shape, self.dtype, self.device = logits.shape, logits.dtype, logits.rows.device

    def is_pending(self) -> bool:
        return not self.logits.made

    def values_with_graph(self) -> Tensor:
        if private.in_function_forward() and self.logits.rows.requires_grad:
            raise UnsupportedError(
                f"a compiled model's logits cannot be differentiated here: {ADVICE}"
            )
        return self.logits.make()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(func, func.__name__, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.values_with_graph(), name)


def _method(name: str) -> Any:
    def on_tensor(made: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(made, name)(*args, **kwargs)

    return lambda *args, **kwargs: _call(on_tensor, name, args, kwargs)


_ARITHMETIC = "add radd sub rsub mul rmul truediv rtruediv neg abs pow matmul"
_SPECIAL = f"{_ARITHMETIC} lt le gt ge eq ne len iter getitem setitem".split()
for _name in ("float", "to", "view", "reshape", "contiguous", *(f"__{n}__" for n in _SPECIAL)):
    setattr(TracedLogits, _name, _method(_name))
