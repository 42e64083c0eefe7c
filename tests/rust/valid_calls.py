"""Finds a small call that an operator accepts, from the shapes and dtypes in its header."""

import ctypes

from stepfuse import abi
from stepfuse._library import failure, load_library

DTYPES = {
    "f32": abi.STEPFUSE_DTYPE_F32,
    "Bf16": abi.STEPFUSE_DTYPE_BF16,
    "i32": abi.STEPFUSE_DTYPE_I32,
    "i8": abi.STEPFUSE_DTYPE_I8,
    "E4m3": abi.STEPFUSE_DTYPE_E4M3,
}
RUST_TYPES = {"BF16": "Bf16", "index": "i32", "I32": "i32", "I8": "i8", "FP8": "E4m3"}


def view(dtype, shape, strides=None):
    tensor = abi.stepfuse_tensor()
    sizes = (ctypes.c_int64 * len(shape))(*shape)
    assert load_library().stepfuse_tensor_init(tensor, None, DTYPES[dtype], len(shape), sizes) == 0
    if strides:
        tensor.strides[: len(strides)] = strides
    return tensor


def refusal(operator, tensors):
    """The operator's error for these (dtype, shape[, strides]), or None. No data is needed."""
    library = load_library()
    args = getattr(abi, f"stepfuse_{operator}_args")()
    assert getattr(library, f"stepfuse_{operator}_init")(args, ctypes.sizeof(args)) == 0
    for field, description in tensors.items():
        setattr(args, field, view(*description))
    query = getattr(library, f"stepfuse_{operator}_workspace")
    status = query(abi.STEPFUSE_BACKEND_CPU, args, abi.stepfuse_workspace_size())
    return failure(status) if status else None


def described(operator, field, size):
    """The field's (dtype, shape), when every named size is `size` and "..." is [1]."""
    if field.like:
        return described(operator, operator.fields[field.like], size)
    if field.modulation:
        return "f32", (size,)
    sizes = {"...": 1, "2 * width": 2 * size, "rotary_dim / 2": size // 2}
    shape = tuple(sizes.get(dim.removeprefix("padded "), size) for dim in field.dims)
    return RUST_TYPES.get(field.dtype, "f32"), shape


def valid_call(operator):
    """The (dtype, shape) of each tensor that the header requires, and of the first output.

    Where one of two optional fields must be given, it also has the one that the error names.
    """
    _, operator = next(operator.forms())
    fields = [
        field
        for field in (*operator.inputs, *operator.outputs)
        if not operator.fields[field.like or field.name].optional and not field.optional
    ]
    first = operator.outputs[0]
    fields += [first, *(operator.fields[name] for name in first.needs)]
    for size in 2, 1, 16, 256:
        tensors = {field.name: described(operator, field, size) for field in fields}
        error = refusal(operator.name, tensors)
        if error and error.field in operator.fields.keys() - tensors.keys():
            tensors[error.field] = described(operator, operator.fields[error.field], size)
            error = refusal(operator.name, tensors)
        if error is None:
            return tensors
    raise AssertionError(f"{operator.name} refuses what its header describes: {error}")
