"""Repeating a function's launches on other tensors of the same layout, without running it again.

Describing a launch in Python takes several times as long as making it, which a model with hundreds
of small layers cannot hide behind the GPU's work.
"""

from array import array
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import lru_cache, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from stepfuse.errors import Error
from stepfuse.torch._runtime.launch import Launch, recording

_ALIGNMENT = 256  # of the temporaries
_PACKET = 16  # kernels and their workspace may differ for a tensor that does not start on one
_KEPT_LAYOUTS = 64

Function = Callable[..., None]


class _Script:
    """Launches, whose tensors are numbered: first the function's arguments, then temporaries."""

    def __init__(self, launches: Sequence[Launch], arguments: Sequence[Tensor]) -> None:
        numbers = {id(tensor): number for number, tensor in enumerate(arguments)}
        self.is_repeatable = len(numbers) == len(arguments)
        self._device, self._temporary_bytes = arguments[0].device, 0
        self._starts: list[int] = []
        self._steps = []
        for launch in launches:
            addresses = []
            for word, tensor, is_output in launch.tensors():
                if id(tensor) not in numbers:
                    # PyTorch made or viewed it otherwise, which a script cannot do.
                    self.is_repeatable &= is_output and tensor.storage_offset() == 0
                    numbers[id(tensor)] = len(arguments) + len(self._starts)
                    self._starts.append(self._temporary_bytes)
                    self._temporary_bytes += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
                addresses.append((word, numbers[id(tensor)]))
            self._steps.append(
                (launch.operator, array("Q", launch.args), addresses, launch.workspace_bytes)
            )
        self._workspace_bytes = max((launch.workspace_bytes for launch in launches), default=0)

    def run(self, addresses: list[int]) -> None:
        size = self._temporary_bytes + self._workspace_bytes
        # Freed on return: the allocator hands it only to later work on the same stream.
        scratch = torch.empty(size, dtype=torch.uint8, device=self._device)
        first = scratch.data_ptr()
        addresses += [first + start for start in self._starts]
        for operator, template, places, workspace_bytes in self._steps:
            words = template[:]
            for word, number in places:
                words[word] = addresses[number]
            operator.run_packed(words.tobytes(), first + self._temporary_bytes, workspace_bytes)


def replayed(function: Function) -> Function:
    """For `function(options, *tensors)`, which writes to some of them. A tensor may be None.

    It may only allocate temporaries and `launch`, on whole tensors or their `View`s. What it does
    must follow from the hashable options and the tensors' layouts.
    """

    @lru_cache(_KEPT_LAYOUTS)
    def scripts_for(options: Hashable, layouts: Hashable) -> list[_Script]:
        return []

    def run(options: Hashable, *tensors: Any) -> None:
        given = [t for t in tensors if t is not None]
        addresses = [t.data_ptr() for t in given]
        layouts = [
            t is not None and (t.shape, t.stride(), t.dtype, t.get_device()) for t in tensors
        ]
        are_aligned = reduce(or_, addresses) % _PACKET == 0
        scripts = scripts_for(options, (are_aligned, *layouts))
        if scripts:
            with suppress(Error):  # the function itself says what is wrong, or works around it
                return scripts[0].run(addresses)
        with recording() as launches:
            function(options, *tensors)
        if are_aligned and not scripts and (script := _Script(launches, given)).is_repeatable:
            scripts.append(script)
        return None

    return run
