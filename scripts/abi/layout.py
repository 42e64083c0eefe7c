"""Mirrors the model's types in ctypes, which lays them out as the platform's C ABI does."""

import ctypes
from typing import Any

from abi.model import INTEGERS, Api, Array, Named, Pointer, Type

CTYPES_NAMES = {
    **{name: f"c_{name}" for name in ("char", "float", "double", "size_t")},
    **{name: f"c_{name.removesuffix('_t')}" for name in INTEGERS},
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
        case Named(name) if name in CTYPES_NAMES:
            return getattr(ctypes, CTYPES_NAMES[name])
    raise ValueError(f"{c_type} has no fixed width")
