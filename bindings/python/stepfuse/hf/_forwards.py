"""Giving one module another forward method, and taking it away again.

The method goes on the instance, so the class, the parameters and every other model are untouched.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import nn

from stepfuse.hf._fusable import is_transformed
from stepfuse.hf._methods import bind, module_of, stop_binding_copies
from stepfuse.hf._premises import Premises
from stepfuse.torch._runtime.bypass import as_in_forward, calls_only_forward
from stepfuse.torch._runtime.private import is_intercepted

Forward = Callable[..., Any]


@dataclass
class Patch:
    """What a patched module holds, as `_stepfuse`."""

    forward: Forward
    plan: Any  # what the method needs to know of this module
    premises: Premises
    calls: Counter[str] = field(default_factory=Counter)  # the report's


def replacement(fused: Forward, own_options: tuple[str, ...] = ()) -> Forward:
    """Makes a forward method of a function, which may decline a call with NotImplemented.

    The class's method takes any call that is not ours to take, without `own_options`.
    """

    def forward(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        self = module_of(owner)
        if as_in_forward(self, "ours", _is_ours, self):
            result = fused(self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        for name in own_options:
            kwargs.pop(name, None)
        return type(self).forward(self, *args, **kwargs)

    # Not `functools.wraps`: Accelerate strips a model's method of all that has `__wrapped__`.
    forward.__module__, forward.__qualname__ = fused.__module__, fused.__qualname__
    # torch.compile limits the recompilations of each code object.
    forward.__code__ = forward.__code__.replace()
    return forward


def replacement_of_one_input(fused: Forward) -> Forward:
    """For a function that takes one tensor. Any other call goes to the class's method."""

    def narrowed(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        takes = len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor)
        return fused(self, args[0]) if takes else NotImplemented

    narrowed.__module__, narrowed.__qualname__ = fused.__module__, fused.__qualname__
    return replacement(narrowed)


def count(calls: Counter[str], option: str, modules: int = 1) -> None:
    """A compiled graph cannot count."""
    if not torch.compiler.is_compiling():
        calls[option] += modules


def _is_ours(module: Any) -> bool:
    return (
        is_patched(module)
        and module._stepfuse.premises.hold(module)
        and not is_transformed()
        and not is_intercepted()
    )


def _slot(module: nn.Module) -> str:
    """Where the forward method is kept. Accelerate's hooks, as for a device map, move it aside."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def _current(module: nn.Module) -> object:
    return getattr(getattr(module, _slot(module)), "__func__", None)


def is_patched(module: nn.Module) -> bool:
    return "_stepfuse" in module.__dict__


def runs_its_class(module: nn.Module) -> bool:
    """Whether the module's forward method is its class's, or was until we patched it."""
    return is_patched(module) or _current(module) is type(module).forward


def has_method(module: Any, forward: Forward) -> bool:
    """Whether its forward method is this one of ours, with no wrapper around it."""
    method = module.forward
    return isinstance(method, MethodType) and method.__func__ is forward and _is_ours(module)


def runs_only(module: Any, forward: Forward) -> bool:
    """Whether a call runs this method of ours, and no hook either."""
    return has_method(module, forward) and calls_only_forward(module)


def install(module: nn.Module, patch: Patch) -> None:
    if _current(module) is type(module).forward:
        bind(module, _slot(module), patch.forward)
    vars(module)["_stepfuse"] = patch


def train(owner: Any, /, mode: bool = True) -> Any:
    model = module_of(owner)
    type(model).train(model, mode)
    for module in filter(is_patched, model.modules()):
        install(module, module._stepfuse)
    return model


def outlast_mode_changes(model: nn.Module) -> None:
    """With `kernels` installed, transformers resets norms' methods in `train` and `eval`."""
    if getattr(model, "use_kernels", False) is True and "train" not in vars(model):
        bind(model, "train", train)


def remove(module: nn.Module) -> None:
    """A method that something has wrapped since stays where it is, and sees that it is off."""
    if getattr(vars(module).get("train"), "__func__", None) is train:
        del module.train
        stop_binding_copies(module)
    patch = vars(module).pop("_stepfuse", None)
    if patch is None:
        return
    stop_binding_copies(module)
    if _current(module) is patch.forward:
        if _slot(module) == "forward":
            del module.forward
        else:
            setattr(module, _slot(module), MethodType(type(module).forward, module))
