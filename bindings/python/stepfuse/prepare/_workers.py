"""Maps a function over batches on several cores, in order and in bounded memory.

Rendering a template and checking a record are Python, so threads would not help. The workers are
forked, which lets them share the loaded tokenizer and start at once.
"""

import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from stepfuse._command_line import InputError

_In = TypeVar("_In")
_Out = TypeVar("_Out")

_BATCHES_PER_WORKER = 3  # In flight, so that a worker never waits for its next.
_GRACE_SECONDS = 2

_function: Callable[[Any], Any]  # In a worker.


def ordered_map(
    function: Callable[[_In], _Out], batches: Iterable[_In], jobs: int
) -> Generator[_Out, None, None]:
    """As `map`, also in that an error from `batches` comes after the results before it."""
    batches = iter(batches)
    # A small job needs no workers, and those of a large one inherit what the first batch caches.
    for batch in batches:
        yield function(batch)
        if jobs > 1:
            break
    pending: deque[Future[_Out]] = deque()
    pool, others = None, set(multiprocessing.active_children())
    try:
        try:
            for batch in batches:
                context = multiprocessing.get_context("fork")
                pool = pool or ProcessPoolExecutor(jobs, context, _start_worker, (function,))
                pending.append(pool.submit(_call, batch))
                if len(pending) >= _BATCHES_PER_WORKER * jobs:
                    yield pending.popleft().result()
        except (InputError, OSError):
            yield from (future.result() for future in pending)
            raise
        yield from (future.result() for future in pending)
    except BrokenProcessPool as error:
        raise InputError("a worker was killed, perhaps for memory; give fewer --jobs") from error
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)
        # A pool that was interrupted while it started does not stop its workers.
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    gc.freeze()  # A collection would otherwise copy the pages that it shares with its parent.
    # A terminal signals the whole group, and it is the parent that then stops the workers.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_IGN)
    # A broken pool relies on SIGTERM, but to die at once, amid a result, would hang a sound one.
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_GRACE_SECONDS))
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A worker whose parent is killed would otherwise wait for work for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(batch: Any) -> Any:
    return _function(batch)
