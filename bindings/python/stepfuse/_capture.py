"""Keeping the arrays of captured calls allocated for as long as their CUDA graph can be replayed.

CuPy's pool knows nothing of graphs, and would hand out memory that every replay still uses.
"""

import ctypes
import threading
from collections.abc import Iterable
from ctypes import byref, c_void_p
from functools import cache
from typing import Any

from stepfuse.errors import BackendError

_SEMAPHORE_BYTES = 32  # sizeof(sem_t)
_CU_USER_OBJECT_NO_DESTRUCTOR_SYNC = 1
_CU_GRAPH_USER_OBJECT_MOVE = 1

_held: dict[int, list[object]] = {}  # by the id of the capture


def hold_for_graph(stream: int, arrays: Iterable[object]) -> None:
    """`stream` is being captured."""
    status, capture, graph = ctypes.c_int(), ctypes.c_uint64(), c_void_p()
    results = byref(status), byref(capture), byref(graph), None, None
    _call("cuStreamGetCaptureInfo_v2", c_void_p(stream), *results)
    if capture.value not in _held:
        _release_with(graph, capture.value)
    _held.setdefault(capture.value, []).extend(arrays)


def _release_with(graph: c_void_p, capture: int) -> None:
    """CUDA destroys a user object once its graph and every instance of that have gone.

    The driver's thread must not wait for the GIL, so it only posts a semaphore.
    """
    libc = _libc()
    semaphore, user_object = c_void_p(libc.malloc(_SEMAPHORE_BYTES)), c_void_p()
    libc.sem_init(semaphore, 0, 0)
    flags = _CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
    _call("cuUserObjectCreate", byref(user_object), semaphore, libc.sem_post, 1, flags)
    _call("cuGraphRetainUserObject", graph, user_object, 1, _CU_GRAPH_USER_OBJECT_MOVE)

    def release() -> None:
        while libc.sem_wait(semaphore) != 0:  # a signal has interrupted it
            pass
        libc.free(semaphore)
        _held.pop(capture, None)

    threading.Thread(target=release, name="stepfuse-graph-memory", daemon=True).start()


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise BackendError(f"{function} failed with CUDA error {status} during graph capture")


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = c_void_p
    return libc
