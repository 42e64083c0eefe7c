"""The library's statuses as exceptions."""

from stepfuse import abi


class Error(Exception):
    """Any failure that stepfuse reports."""

    field: str = ""
    """The argument struct's field at fault, or "" if no one field is."""
    kind: int = abi.STEPFUSE_ERROR_OTHER
    """What was wrong, as one of the `STEPFUSE_ERROR_*` constants of `stepfuse.abi`."""


class InvalidArgumentError(Error, ValueError):
    """The request makes no sense."""


class UnsupportedError(Error, NotImplementedError):
    """It makes sense, but not in this layout, size or build."""


class WorkspaceTooSmallError(Error, ValueError):
    """The workspace is less than the operator's least size."""


class BackendError(Error, RuntimeError):
    """CUDA, cuBLASLt or the host failed."""


class LibraryError(Error, ImportError):
    """libstepfuse cannot be loaded, or is not one that this package can use."""
