"""Giving one module another forward method, and taking it away again.

The method goes on the instance, so the class, the parameters and every other model are untouched.
"""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

Forward = Callable[..., Any]

# The name of the attribute that holds a patched module's forward function.
_INSTALLED = "_stepfuse_forward"


def _slot(module: nn.Module) -> str:
    """Where the forward method is kept. Accelerate's hooks, as for a device map, move it aside."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def _current(module: nn.Module) -> object:
    method = getattr(module, _slot(module))
    return method.func if isinstance(method, partial) else getattr(method, "__func__", None)


def is_patched(module: nn.Module) -> bool:
    return hasattr(module, _INSTALLED)


def runs(module: nn.Module, forward: Forward) -> bool:
    """Whether `forward` is the module's method, or was until we patched it."""
    return type(module).forward is forward and (is_patched(module) or _current(module) is forward)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than its forward method, so that it must be called."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or hasattr(module, "_hf_hook")
    )


def install(module: nn.Module, forward: Forward) -> None:
    if not is_patched(module):
        # Unlike a bound method, a partial can be pickled.
        setattr(module, _slot(module), partial(forward, module))
        setattr(module, _INSTALLED, forward)


def remove(module: nn.Module) -> None:
    """A method that something has wrapped since stays where it is, and sees that it is off."""
    if _INSTALLED in vars(module) and _current(module) is vars(module).pop(_INSTALLED):
        if _slot(module) == "forward":
            del module.forward
        else:
            setattr(module, _slot(module), MethodType(type(module).forward, module))
