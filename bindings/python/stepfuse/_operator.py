"""Calling any operator by its name, from the layout of its argument struct.

Structs are built as bytes, a field at a time: setting ctypes fields costs ten times as much.
"""

import ctypes
import numbers
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stepfuse import abi
from stepfuse._context import Context
from stepfuse._library import check, failure, load_library
from stepfuse.errors import Error, InvalidArgumentError, UnsupportedError

Encoder = Callable[[Any], bytes]

_MAX_RANK = abi.STEPFUSE_MAX_RANK
# By rank, each packs a stepfuse_tensor from (address, dtype, rank, *shape, *strides).
TENSOR_PACKERS = tuple(
    struct.Struct(f"=Qii{rank}q{gap}x{rank}q{gap}x32x").pack
    for rank in range(_MAX_RANK + 1)
    for gap in [8 * (_MAX_RANK - rank)]
)
_NO_TENSOR = bytes(ctypes.sizeof(abi.stepfuse_tensor))
_LAUNCH = struct.Struct("=5Q")
_pack_double = struct.Struct("=d").pack
_NUMBERS: dict[Any, Encoder] = {
    ctypes.c_double: _pack_double,
    ctypes.c_int64: struct.Struct("=q").pack,
    ctypes.c_uint64: struct.Struct("=Q").pack,
}


def field_error(exception: type[Error], operator: str, field: str, problem: str) -> Error:
    """An error that the binding has found, in the form of the library's."""
    error = exception(f"stepfuse_{operator}: {field} {problem}")
    error.field = field
    return error


def pack_tensor(address: int, dtype: int, shape: Sequence[int], strides: Sequence[int]) -> bytes:
    """A stepfuse_tensor. Strides are in elements."""
    rank = len(shape)
    if rank > _MAX_RANK:
        raise UnsupportedError(f"has rank {rank}, expected at most {_MAX_RANK}")
    return TENSOR_PACKERS[rank](address, dtype, rank, *shape, *strides)


class Operator:
    """An operator's three C functions, for one kind of array.

    `encode_tensor` turns such an array into a stepfuse_tensor, as `pack_tensor` does. It may raise
    a `stepfuse.Error` whose message follows the field's name.
    """

    def __init__(self, name: str, encode_tensor: Encoder) -> None:
        self.name = name
        library = load_library()
        args_type = getattr(abi, f"stepfuse_{name}_args")
        args = args_type()
        check(getattr(library, f"stepfuse_{name}_init")(args, ctypes.sizeof(args)))

        # Its `plan` stays null here, for `run_planned` to fill in.
        self.is_planned = hasattr(args_type, "plan")
        enums = abi.ENUM_FIELDS.get(args_type.__name__, {})
        self._defaults: list[bytes] = []
        self._fields: dict[str, tuple[int, Encoder]] = {}
        for index, (field, ctype) in enumerate(args_type._fields_):
            start = getattr(args_type, field).offset
            self._defaults.append(bytes(args)[start : start + ctypes.sizeof(ctype)])
            if field == "plan":
                continue
            encode = (
                _enum_encoder(enums[field]) if field in enums else _encoder(ctype, encode_tensor)
            )
            self._fields[field] = index, encode

        # Indexing gives undeclared copies of the functions, which take bytes for their pointers.
        self._query = library[f"stepfuse_{name}_workspace"]
        self._query.argtypes = ctypes.c_int64, ctypes.c_char_p, ctypes.c_void_p
        self._run = library[f"stepfuse_{name}"]

    def pack(self, fields: Mapping[str, object]) -> bytes:
        """The argument struct. None keeps a default, and an enum takes its lower-case last words.

        The caller keeps the arrays alive until the operator has run.
        """
        parts = self._defaults.copy()
        for field, value in fields.items():
            if value is None:
                continue
            index, encode = self._fields[field]
            try:
                parts[index] = encode(value)
            except (InvalidArgumentError, UnsupportedError) as error:
                raise field_error(type(error), self.name, field, str(error)) from None
            except struct.error as error:
                problem = f"is {value!r}: {error}"
                raise field_error(InvalidArgumentError, self.name, field, problem) from None
        return b"".join(parts)

    def address_offset(self, field: str) -> int:
        """Where a tensor's address is in the struct. A tensor ends its field, a scalar's too."""
        return sum(map(len, self._defaults[: self._fields[field][0] + 1])) - len(_NO_TENSOR)

    def workspace(self, context: Context, args: bytes) -> tuple[int, int]:
        """The least and the preferred bytes of scratch."""
        size = abi.stepfuse_workspace_size()
        if status := self._query(context.backend, args, ctypes.addressof(size)):
            raise failure(status)
        return size.least_bytes, size.preferred_bytes

    def run(
        self, context: Context, args: bytes, stream: int = 0, workspace: int = 0, size: int = 0
    ) -> None:
        """`workspace` is the address of `size` bytes on the context's device."""
        launch = _LAUNCH.pack(_LAUNCH.size, context.address, stream, workspace, size)
        if status := self._run(launch, args):
            raise failure(status)


def _encoder(ctype: Any, encode_tensor: Encoder) -> Encoder:
    def encode_scalar(value: Any) -> bytes:
        if isinstance(value, (float, int, numbers.Real)):
            return _pack_double(value) + _NO_TENSOR
        return _pack_double(0) + encode_tensor(value)

    if ctype is abi.stepfuse_tensor:
        return encode_tensor
    return encode_scalar if ctype is abi.stepfuse_scalar else _NUMBERS[ctype]


def _enum_encoder(constants: Sequence[str]) -> Encoder:
    words = [name.lower().split("_") for name in constants]
    shared = next(i for i, column in enumerate(zip(*words, strict=False)) if len(set(column)) > 1)
    choices = {
        "_".join(own[shared:]): _NUMBERS[ctypes.c_int64](getattr(abi, name))
        for name, own in zip(constants, words, strict=True)
    }

    def encode(value: Any) -> bytes:
        if not isinstance(value, str) or value not in choices:
            raise InvalidArgumentError(f"is {value!r}, expected one of {', '.join(choices)}")
        return choices[value]

    return encode
