"""The code and settings that a module had when it was checked, to notice a later change."""

import copy
import importlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from torch import nn

_PLAIN = (bool, int, float, str, type(None), FunctionType, BuiltinFunctionType)

# The Python module that holds a function, or None for the class of the `nn.Module`; and its name.
Place = tuple[ModuleType | None, str]


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(type(item) in _PLAIN for item in value)
    return type(value) in _PLAIN


def _settings_of(owner: object, names: set[str]) -> dict[str, Any]:
    """Those of these attributes that are numbers, strings, functions, None or lists of them."""
    found = {name: value for name, value in vars(owner).items() if name in names - {"training"}}
    return {name: copy.copy(value) for name, value in found.items() if _is_plain(value)}


def home_of(function: Any) -> ModuleType | None:
    return sys.modules.get(function.__globals__.get("__name__"))


def _callees(function: Any, kind: type) -> Iterator[Place]:
    if isinstance(function, nn.Module):  # as `kernels` makes of a function, which it encloses
        for enclosed in inspect.getclosurevars(type(function).forward).nonlocals.values():
            yield from _callees(enclosed, kind)
    elif hasattr(function, "__wrapped__"):
        yield from _callees(function.__wrapped__, kind)
    if not isinstance(function, FunctionType):
        return
    for name in function.__code__.co_names:
        if isinstance(getattr(kind, name, None), FunctionType):
            yield None, name
        for home in filter(None, (home_of(function), nn.functional)):
            if callable(vars(home).get(name)):
                yield home, name


def reachable(place: Place, kind: type) -> list[Place]:
    """This function, and those that it may call. PyTorch's are not looked into."""
    places = [place]
    for home, name in places:
        function = getattr(home or kind, name)
        if not getattr(function, "__module__", "").startswith("torch."):
            places += [new for new in dict.fromkeys(_callees(function, kind)) if new not in places]
    return places


class Premises:
    def __init__(
        self,
        kind: type,
        places: Iterable[Place],
        settings: dict[str, Any] | None = None,
        config: dict[str, Any] | None = None,
    ) -> None:
        self.kind = kind
        self.code = tuple((home, name, getattr(home or kind, name)) for home, name in places)
        self.settings, self.config = settings or {}, config or {}

    @classmethod
    def of_forward(cls, module: nn.Module) -> "Premises":
        """Only that the class keeps its forward method."""
        return cls(type(module), [(None, "forward")])

    @classmethod
    def of_result(cls, module: nn.Module) -> "Premises":
        """All that the result of its forward method follows from, but for tensors and children."""
        kind = type(module)
        places = reachable((None, "forward"), kind)
        functions = (getattr(home or kind, name) for home, name in places)
        read = {name for f in functions if type(f) is FunctionType for name in f.__code__.co_names}
        public = {name for name in vars(module) if not name.startswith("_")}
        config = _settings_of(module.config, read) if "config" in read & public else {}
        return cls(kind, places, _settings_of(module, read | public), config)

    def hold(self, module: Any) -> bool:
        for home, name, function in self.code:
            if getattr(type(module) if home is None else home, name, None) is not function:
                return False
        for name, value in self.settings.items():
            if getattr(module, name, None) != value:
                return False
        return all(getattr(module.config, name) == value for name, value in self.config.items())

    def __deepcopy__(self, memo: object) -> "Premises":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        places = [(home and home.__name__, name) for home, name, _ in self.code]
        return _loaded, (self.kind, places, self.settings, self.config)


def _loaded(kind: type, places: list[tuple[str | None, str]], *settings: Any) -> Premises:
    found = [(importlib.import_module(home) if home else None, name) for home, name in places]
    return Premises(kind, found, *settings)
