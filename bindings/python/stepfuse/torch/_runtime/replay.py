"""Repeating a function's launches on other tensors of the same layout, without running it again.

Describing a launch in Python takes several times as long as making it, which a model with hundreds
of small layers cannot hide behind the GPU's work. The library still checks every launch.
"""

from array import array
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from stepfuse.errors import Error
from stepfuse.torch._runtime.launch import Launch, forbid_replay, recording
from stepfuse.torch._runtime.pickers import Picker, picker
from stepfuse.torch._runtime.private import bare_allocator, is_readable, raw_stream

_ALIGNMENT = 256  # of the temporaries
_KEPT_LAYOUTS = 256
_CONSTANTS = (type(None), int, float, str, torch.dtype)
_FIRST, _REST = itemgetter(slice(1)), itemgetter(slice(1, None))

Function = Callable[..., Any]


class _Script:
    """Launches, whose tensors are numbered: the function's arguments, results and temporaries."""

    def __init__(self, launches: Sequence[Launch], arguments: list[Tensor], returned: Any) -> None:
        slots = returned if type(returned) is tuple else (returned,)
        results = [tensor for tensor in slots if tensor is not None]
        self._gpu = launches[0].operator.gpu
        self._layouts = [(tuple(t.shape), t.stride(), t.dtype) for t in results]
        places = {id(tensor): place for place, tensor in enumerate(results)}
        order = [places.get(id(slot), -1) for slot in slots]
        self._pick_returned = picker(order) if type(returned) is tuple else itemgetter(*order)

        numbers = {id(tensor): number for number, tensor in enumerate(arguments + results)}
        self.is_repeatable = len(numbers) == len(arguments) + len(results)
        self._starts: list[int] = []
        self._steps = []
        size = 0
        for launch in launches:
            words = []
            for word, tensor, is_output in launch.tensors():
                if id(tensor) not in numbers:
                    # PyTorch made or viewed it otherwise, which a script cannot do.
                    self.is_repeatable &= is_output and tensor.storage_offset() == 0
                    numbers[id(tensor)] = len(numbers)
                    self._starts.append(size)
                    size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
                words.append((word, numbers[id(tensor)]))
            self._steps.append(
                (launch.operator.run_packed, array("Q", launch.args), words, launch.workspace_bytes)
            )
        self._workspace_start = size
        self._scratch_bytes = size + max(launch.workspace_bytes for launch in launches)

    def run(self, addresses: list[int]) -> Any:
        """From the addresses of the arguments."""
        gpu = self._gpu
        allocate, results, workspace = bare_allocator(gpu), [], 0
        for shape, strides, dtype in self._layouts:
            results.append(result := allocate(shape, strides, dtype))
            addresses.append(result.data_ptr())
        if self._scratch_bytes:
            # Freed on return: the allocator hands it only to later work on the same stream.
            scratch = allocate((self._scratch_bytes,), (1,), torch.uint8)
            first = scratch.data_ptr()
            addresses += [first + start for start in self._starts]
            workspace = first + self._workspace_start
        stream = 0 if gpu is None else raw_stream(gpu)
        for run, template, words, workspace_bytes in self._steps:
            args = template[:]
            for word, number in words:
                args[word] = addresses[number]
            run(args.tobytes(), stream, workspace, workspace_bytes)
        return self._pick_returned((*results, None))


class _Layout:
    """What is known of the calls with one set of options and tensor layouts."""

    is_new = True
    is_recorded = False
    script: _Script | None = None


def replayed(
    function: Function, pick_options: Picker = _FIRST, pick_tensors: Picker = _REST
) -> Function:
    """By default for `function(options, *tensors)`. A tensor may be None.

    It may only allocate empty tensors and `launch`, on whole tensors or their `View`s, and what it
    does must follow from the options and the tensors' layouts. It returns None, one of the tensors
    that it allocated, or a tuple of such. A call is not replayed if it launches nothing, launches
    on an input that PyTorch made, or calls `forbid_replay`.
    """

    @lru_cache(_KEPT_LAYOUTS, typed=True)
    def layout_of(*key: Hashable) -> _Layout:
        return _Layout()

    def run(*args: Any) -> Any:
        key, addresses = [*pick_options(args)], []
        for tensor in pick_tensors(args):
            if tensor is None:
                key.append(None)
            else:
                key.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.device))
                addresses.append(tensor.data_ptr())
        try:
            layout = layout_of(*key)
        except TypeError:  # an option is not hashable
            layout = _Layout()
        if layout.script:
            try:
                return layout.script.run(addresses)
            except Error:  # the function itself says what is wrong, or works around it
                pass
        elif layout.is_new:  # recording is slow, and many a shape comes only once
            layout.is_new = False
        elif not layout.is_recorded:
            return record(layout, args)
        return function(*args)

    def record(layout: _Layout, args: tuple[Any, ...]) -> Any:
        given = [tensor for tensor in pick_tensors(args) if tensor is not None]
        if len(set(map(id, given))) < len(given):  # a launch would not show which it was given
            return function(*args)
        with recording() as recorded:
            returned = function(*args)
        if recorded.launches and recorded.may_be_replayed and _is_constant(pick_options(args)):
            script = _Script(recorded.launches, given, returned)
            layout.script = script if script.is_repeatable else None
        layout.is_recorded = True
        return returned

    return run


def _is_constant(option: object) -> bool:
    """A tensor can stand for a number, and be changed in place."""
    if isinstance(option, tuple):
        return all(map(_is_constant, option))
    return isinstance(option, _CONSTANTS)


def may_read(tensor: Tensor) -> bool:
    """As `is_readable`, for a check of its values, which a replay would skip."""
    if readable := is_readable(tensor):
        forbid_replay()
    return readable
