"""Methods on one module, which behave as its class's do.

A bound method in a module's `__dict__` would keep the module alive, and its shallow copies and
`nn.DataParallel` replicas would call the original.
"""

import inspect
import sys
import weakref
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn
from transformers import PreTrainedModel

Function = Callable[..., Any]


class _Owner:
    """Refers to a module weakly, and keeps its attributes for a method that outlives it."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.kind, self.attributes, self.name = type(module), vars(module), name
        self.reference = weakref.ref(module, partial(_break_cycle, self.attributes, name))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Owner, (module_of(self), self.name)


def module_of(owner: Any) -> Any:
    """What a method's first argument stands for. Tools may bind it to the module itself."""
    if not isinstance(owner, _Owner):
        return owner
    module = owner.reference()
    if module is None:
        module = object.__new__(owner.kind)
        module.__dict__ = owner.attributes
    return module


class _ModelMethod(partial[Any]):
    """Shows the model as its `__self__`, to the tools that rebind or trace a model's methods."""

    @property
    def __func__(self) -> Any:
        return self.func

    @property
    def __self__(self) -> Any:
        return module_of(self.args[0])

    @property
    def __signature__(self) -> inspect.Signature:
        """That of the class's method, which transformers reads to choose what it passes."""
        model = self.__self__
        return inspect.signature(MethodType(getattr(type(model), self.__name__), model))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func, name)


def _method(module: nn.Module, name: str, function: Function) -> Function:
    # torch.compile shares one graph between layers only if their methods are true ones.
    kind = _ModelMethod if isinstance(module, PreTrainedModel) else MethodType
    return kind(function, _Owner(module, name))


def _is_ours(value: object) -> bool:
    return isinstance(value, _ModelMethod) or (
        isinstance(value, MethodType) and isinstance(value.__self__, _Owner)
    )


def _break_cycle(
    attributes: dict[str, Any], name: str, _: object, is_exiting: Function = sys.is_finalizing
) -> None:
    """As Python exits, this file's globals may be gone."""
    if not is_exiting() and _is_ours(attributes.get(name)):
        del attributes[name]


def _functions(module: nn.Module) -> dict[str, Function]:
    return {name: value.__func__ for name, value in vars(module).items() if _is_ours(value)}


def _bind_all(module: nn.Module, functions: dict[str, Function]) -> nn.Module:
    vars(module).update({name: _method(module, name, f) for name, f in functions.items()})
    return module


def _replicate_for_data_parallel(owner: Any) -> nn.Module:
    self = module_of(owner)
    return _bind_all(type(self)._replicate_for_data_parallel(self), _functions(self))


def __reduce_ex__(owner: Any, protocol: int) -> tuple[Any, ...]:
    self = module_of(owner)
    kind: Any = type(self)
    make, arguments, state, *rest = kind.__reduce_ex__(self, protocol)
    functions = _functions(self)
    state = {name: value for name, value in state.items() if name not in functions}
    return _remake, (make, arguments, functions), state, *rest


def _remake(
    make: Function, arguments: tuple[Any, ...], functions: dict[str, Function]
) -> nn.Module:
    return _bind_all(make(*arguments), functions)


# PyTorch, copy and pickle look these up on the instance.
_COPIERS: dict[str, Function] = {
    "_replicate_for_data_parallel": _replicate_for_data_parallel,
    "__reduce_ex__": __reduce_ex__,
}


def bind(module: nn.Module, name: str, function: Function) -> None:
    """Makes `function` a method of this module and its copies. It finds them by `module_of`."""
    _bind_all(module, _COPIERS | {name: function})


def stop_binding_copies(module: nn.Module) -> None:
    for name in _COPIERS:
        vars(module).pop(name, None)
