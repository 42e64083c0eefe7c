"""Giving one module another forward method, and taking it away again.

The method goes on the instance, so the class, the parameters and every other model are untouched.
"""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from stepfuse.hf._fusable import is_transformed
from stepfuse.hf._methods import bind, module_of, stop_binding_copies
from stepfuse.hf._stock import has_stock_forward
from stepfuse.torch._runtime.bypass import as_in_forward, calls_only_forward
from stepfuse.torch._runtime.private import is_intercepted

Forward = Callable[..., Any]


def replaces(suffix: str, *own_options: str) -> Callable[[Forward], Forward]:
    """Makes a function the forward method of a patched `<family><suffix>`.

    The class's method takes any call that is not ours to take, without `own_options`.
    """

    def decorate(fused: Forward) -> Forward:
        def forward(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            self = module_of(owner)
            if as_in_forward(self, "ours", _is_ours(self, suffix)):
                return fused(self, *args, **kwargs)
            for name in own_options:
                kwargs.pop(name, None)
            return type(self).forward(self, *args, **kwargs)

        # Not `functools.wraps`: Accelerate strips a model's method of all that has `__wrapped__`.
        forward.__module__, forward.__qualname__ = fused.__module__, fused.__qualname__
        vars(forward)["__signature__"] = inspect.signature(fused)
        # torch.compile limits the recompilations of each code object.
        forward.__code__ = forward.__code__.replace()
        return forward

    return decorate


def _is_ours(module: Any, suffix: str) -> bool:
    return (
        is_patched(module)
        and has_stock_forward(module, module._stepfuse_family, suffix)
        and not is_transformed()
        and not is_intercepted()
    )


def _slot(module: nn.Module) -> str:
    """Where the forward method is kept. Accelerate's hooks, as for a device map, move it aside."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def _current(module: nn.Module) -> object:
    return getattr(getattr(module, _slot(module)), "__func__", None)


def is_patched(module: nn.Module) -> bool:
    return hasattr(module, "_stepfuse_forward")


def runs_its_class(module: nn.Module) -> bool:
    """Whether the module's forward method is its class's, or was until we patched it."""
    return is_patched(module) or _current(module) is type(module).forward


def runs_only_ours(module: Any, suffix: str) -> bool:
    """Whether a call runs our method for such a module, with no hook or wrapper around it."""
    method = module.forward
    return (
        _is_ours(module, suffix)
        and isinstance(method, MethodType)
        and method.__func__ is module._stepfuse_forward
        and calls_only_forward(module)
    )


def install(module: nn.Module, family: str, forward: Forward) -> None:
    if _current(module) is type(module).forward:
        bind(module, _slot(module), forward)
    vars(module).update(_stepfuse_family=family, _stepfuse_forward=forward)


def remove(module: nn.Module) -> None:
    """A method that something has wrapped since stays where it is, and sees that it is off."""
    attributes = vars(module)
    if attributes.pop("_stepfuse_family", None) is None:
        return
    attributes.pop("_stepfuse_precision", None)
    stop_binding_copies(module)
    if _current(module) is attributes.pop("_stepfuse_forward"):
        if _slot(module) == "forward":
            del module.forward
        else:
            setattr(module, _slot(module), MethodType(type(module).forward, module))
