"""Mirrors the model's types in ctypes, which lays them out as the platform's C ABI does."""

import ctypes
from typing import Any

from abi.model import Api, Array, Named, Pointer, Type

_BUILT_IN: dict[str, Any] = {
    "char": ctypes.c_char,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "size_t": ctypes.c_size_t,
    **{
        f"{sign}int{bits}_t": getattr(ctypes, f"c_{sign}int{bits}")
        for sign in ("", "u")
        for bits in (8, 16, 32, 64)
    },
}


def mirror(api: Api, c_type: Type) -> Any:
    """The ctypes class that has `c_type`'s layout."""
    match c_type:
        case Pointer():
            return ctypes.c_void_p
        case Array(element, length):
            return mirror(api, element) * length
        case Named(name) if name in api.typedefs:
            return mirror(api, api.typedefs[name])
        case Named(name) if name in api.structs:
            fields = [(key, mirror(api, value)) for key, value in api.structs[name].fields.items()]
            return type(name, (ctypes.Structure,), {"_fields_": fields})
        case Named(name) if name in _BUILT_IN:
            return _BUILT_IN[name]
    raise ValueError(f"{c_type} has no fixed width")
