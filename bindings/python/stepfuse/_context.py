"""One library context for each device, kept for the life of the process."""

import ctypes
from dataclasses import dataclass
from functools import cache

from stepfuse import abi
from stepfuse._library import check, load_library


@dataclass(frozen=True, slots=True)
class Context:
    backend: int
    address: int


@cache
def context_for(gpu: int | None) -> Context:
    """The context of a CUDA device, or with None, of the CPU."""
    library = load_library()
    options = abi.stepfuse_context_options()
    check(library.stepfuse_context_options_init(options, ctypes.sizeof(options)))
    if gpu is not None:
        options.backend, options.device = abi.STEPFUSE_BACKEND_CUDA, gpu
    handle = ctypes.POINTER(abi.stepfuse_context)()
    check(library.stepfuse_context_create(options, ctypes.byref(handle)))
    return Context(options.backend, ctypes.addressof(handle.contents))
