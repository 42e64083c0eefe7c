"""The field and kind of the library's errors, as Python's exceptions carry them."""

import ctypes
import pickle

import pytest

from stepfuse import InvalidArgumentError, abi
from stepfuse._library import check, load_library


def test_an_exception_keeps_its_field_and_kind():
    library = load_library()
    args = abi.stepfuse_copy_args()
    check(library.stepfuse_copy_init(args, ctypes.sizeof(args)))
    size = abi.stepfuse_workspace_size()
    with pytest.raises(InvalidArgumentError, match="x is required") as raised:
        check(library.stepfuse_copy_workspace(abi.STEPFUSE_BACKEND_CPU, args, size))
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert (error.field, error.kind) == ("x", abi.STEPFUSE_ERROR_MISSING)
