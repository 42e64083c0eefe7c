"""Whether a fused operator may do a module's work without calling it.

Ask at each call: adapters, hooks and sharding can be added to a module at any time.
"""

import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.compiler import is_compiling

from stepfuse.torch._runtime import private

Folders = tuple[str, ...]

_ANSWERS: WeakKeyDictionary[nn.Module, dict[str, bool]] = WeakKeyDictionary()


def folders_of(*packages: str) -> Folders:
    """Those of the packages that are installed."""
    specs = filter(None, map(find_spec, packages))
    return tuple(f"{Path(spec.origin).parent}{os.sep}" for spec in specs if spec.origin)


TORCH = folders_of("torch")


def is_stock(function: Any, folders: Folders, name: str) -> bool:
    """Whether this is what these packages define as `name`, in no decorators but theirs.

    A tool may have replaced it before we were imported, and `functools.wraps` copies names.
    """
    while isinstance(function, FunctionType) and function.__code__.co_filename.startswith(folders):
        if not hasattr(function, "__wrapped__"):
            # torch.compile cannot read `__qualname__`, and Python 3.10 has no `co_qualname`.
            code = function.__code__
            return name.endswith(getattr(code, "co_qualname", code.co_name))
        function = function.__wrapped__
    return False


def as_in_forward(module: nn.Module, question: str, check: Callable[..., bool], *args: Any) -> bool:
    """`check(*args)`, or in a checkpoint's recomputation, what that was in the forward pass.

    It must recompute the tensors that it saved, though a hook has come or gone.
    """
    if is_compiling() or not private.may_be_recomputed():
        return check(*args)
    answers = _ANSWERS.get(module) or _ANSWERS.setdefault(module, {})
    if not private.in_backward():
        answers[question] = check(*args)
    return answers[question] if question in answers else check(*args)


def calls_only_forward(module: nn.Module, but_fsdp: bool = False) -> bool:
    has_stock_call = is_stock(type(module).__call__, TORCH, private.MODULE_CALL)
    has_no_hooks = private.has_no_global_hooks() and private.has_no_own_hooks(module, but_fsdp)
    return has_stock_call and has_no_hooks


def is_pytorch_untouched() -> bool:
    """Whether nothing hooks, replaces or watches the calls of all linear layers at once."""
    return (
        is_stock(nn.Linear.__call__, TORCH, private.MODULE_CALL)
        and is_stock(nn.Linear.forward, TORCH, "Linear.forward")
        and private.has_stock_linear()
        and private.has_no_global_hooks()
        and not private.in_dispatch_mode()
    )


def is_plain(module: nn.Module, kind: type[nn.Module], folders: Folders = TORCH) -> bool:
    """Whether a call runs the forward method that this class came with, and nothing else."""
    return (
        type(module) is kind
        and "forward" not in module.__dict__
        and is_stock(kind.forward, folders, f"{kind.__name__}.forward")
        and calls_only_forward(module)
    )


def is_plain_linear(layer: nn.Module) -> bool:
    """Not an adapter, a quantised layer or a shard, whose weight is not the whole story."""
    return as_in_forward(layer, "plain", _is_plain_linear, layer)


def _is_plain_linear(layer: nn.Module) -> bool:
    return (
        is_plain(layer, nn.Linear)
        and private.has_stock_linear()
        and type(layer.weight) is nn.Parameter
        and (layer.bias is None or type(layer.bias) is nn.Parameter)
        and not private.is_intercepted()
    )
