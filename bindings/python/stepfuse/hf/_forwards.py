"""Giving one module another forward method, and taking it away again.

The method goes on the instance, so the class, the parameters and every other model are untouched.
"""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from stepfuse.torch._bypass import has_hooks

Forward = Callable[..., Any]

# The name of the attribute that holds a patched module's forward function.
_INSTALLED = "_stepfuse_forward"


class _Method(partial[Any]):
    """A bound method that can be pickled."""

    @property
    def __func__(self) -> Forward:
        """Without it, Accelerate binds the module a second time when it unwraps a model."""
        return self.func


def _slot(module: nn.Module) -> str:
    """Where the forward method is kept. Accelerate's hooks, as for a device map, move it aside."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def _current(module: nn.Module) -> object:
    return getattr(getattr(module, _slot(module)), "__func__", None)


def is_patched(module: nn.Module) -> bool:
    return hasattr(module, _INSTALLED)


def runs(module: nn.Module, forward: Forward) -> bool:
    """Whether `forward` is the module's method, or was until we patched it."""
    return type(module).forward is forward and (is_patched(module) or _current(module) is forward)


def runs_only_ours(module: nn.Module) -> bool:
    """Whether a call runs the method that we installed, with no hook or wrapper around it."""
    # torch.compile sees any partial as a plain one, so this cannot ask for a _Method.
    method = module.forward
    return (
        is_patched(module)
        and isinstance(method, partial)
        and method.func is getattr(module, _INSTALLED)
        and not has_hooks(module)
    )


def install(module: nn.Module, forward: Forward) -> None:
    if not is_patched(module):
        setattr(module, _slot(module), _Method(forward, module))
        setattr(module, _INSTALLED, forward)


def remove(module: nn.Module) -> None:
    """A method that something has wrapped since stays where it is, and sees that it is off."""
    if _INSTALLED in vars(module) and _current(module) is vars(module).pop(_INSTALLED):
        if _slot(module) == "forward":
            del module.forward
        else:
            setattr(module, _slot(module), MethodType(type(module).forward, module))
