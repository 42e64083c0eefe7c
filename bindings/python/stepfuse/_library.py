"""Finding and loading libstepfuse."""

import ctypes
import os
from functools import cache
from pathlib import Path

from stepfuse import abi, errors

_SONAME = f"libstepfuse.so.{abi.STEPFUSE_ABI_MAJOR}"

_ERRORS: dict[int, type[errors.Error]] = {
    abi.STEPFUSE_INVALID_ARGUMENT: errors.InvalidArgumentError,
    abi.STEPFUSE_UNSUPPORTED: errors.UnsupportedError,
    abi.STEPFUSE_WORKSPACE_TOO_SMALL: errors.WorkspaceTooSmallError,
}


def library_path() -> str:
    """STEPFUSE_LIBRARY, or else the package's own copy, or else whichever the loader finds."""
    packaged = Path(__file__).parent / "lib" / _SONAME
    return os.environ.get("STEPFUSE_LIBRARY") or (str(packaged) if packaged.exists() else _SONAME)


@cache
def load_library() -> ctypes.CDLL:
    """The library, with every function of `stepfuse.abi` declared. It is loaded on first use."""
    path = library_path()
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise errors.LibraryError(
            f"cannot load libstepfuse from {path}: {error}. STEPFUSE_LIBRARY sets its path"
        ) from None
    if not hasattr(library, "stepfuse_abi_major"):
        raise errors.LibraryError(f"{path} is not libstepfuse")
    if (major := library.stepfuse_abi_major()) != abi.STEPFUSE_ABI_MAJOR:
        raise errors.LibraryError(
            f"{path} has ABI {major}, but this package needs ABI {abi.STEPFUSE_ABI_MAJOR}"
        )
    for name, (result, *parameters) in abi.PROTOTYPES.items():
        if not hasattr(library, name):
            raise errors.LibraryError(f"{path} is older than this package: it lacks {name}")
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


def failure(status: int) -> errors.Error:
    """The exception for the status that a call on this thread has just returned."""
    library = load_library()
    message = library.stepfuse_last_error().decode(errors="replace")
    error = _ERRORS.get(status, errors.BackendError)(message)
    error.field = library.stepfuse_last_error_field().decode()
    error.kind = library.stepfuse_last_error_kind()
    return error


def check(status: int) -> None:
    if status != abi.STEPFUSE_OK:
        raise failure(status)
