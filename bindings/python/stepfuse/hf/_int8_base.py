"""INT8 copies of frozen weights, which are made once."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from stepfuse.torch._operators.int8_steps import Quantized, quantize
from stepfuse.torch._runtime import private


@dataclass
class _Copy:
    values: Quantized
    identity: tuple[object, ...]
    sample: list[Tensor]
    is_checked: bool = True  # since its last use


_COPIES: WeakKeyDictionary[Any, _Copy] = WeakKeyDictionary()


def _identity(weight: Tensor) -> tuple[object, ...]:
    return weight.device, weight.data_ptr(), weight.shape, private.version_of(weight)


def _sample(weight: Tensor) -> list[Tensor]:
    """A value of every input and of every output."""
    return [weight.select(0, 0), weight.select(1, 0)]


def _has_room(weight: Tensor) -> bool:
    """Copies save a little time, so they may not take a GPU past half of its memory."""
    if not weight.is_cuda:
        return True
    gpu = weight.device
    total = torch.cuda.get_device_properties(gpu).total_memory
    allowed = total * torch.cuda.get_per_process_memory_fraction(gpu)
    return bool(torch.cuda.memory_allocated(gpu) + 2 * weight.numel() <= allowed / 2)


def _drop_stale_copies(used: Any) -> None:
    """No version counts a change through `.data`, which is how adapters are merged.

    Comparing waits for the GPU, so it is done for all of a model's layers at once, when one of them
    is `used` again.
    """
    groups = defaultdict(list)
    for layer, copy in list(_COPIES.items()):
        if layer._stepfuse.calls is not used._stepfuse.calls:
            continue
        weight = layer.weight
        if _identity(weight) == copy.identity and not private.is_managed_by_fsdp(layer):
            groups[weight.device, weight.dtype].append((layer, _sample(weight), copy.sample))
            copy.is_checked = True
        else:
            del _COPIES[layer]
    for layers, now, then in (zip(*group, strict=True) for group in groups.values()):
        if not torch.equal(*(torch.cat([*chain(*samples)]) for samples in (now, then))):
            for layer in layers:
                del _COPIES[layer]


def copy_of(layer: Any) -> Quantized | None:
    """Both layouts of its weight, or None if it is to be quantised at each use."""
    weight = private.parameters_of(layer)["weight"]
    if private.is_managed_by_fsdp(layer) or (
        weight.is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        return None
    copy = _COPIES.get(layer)
    # In a backward pass, a checkpoint repeats its forward pass.
    if copy and copy.identity == _identity(weight) and (copy.is_checked or private.in_backward()):
        copy.is_checked = False
        return copy.values
    if private.in_backward():
        return None
    if copy:
        _drop_stale_copies(layer)
    if layer not in _COPIES:
        if not _has_room(weight):
            return None
        with torch.inference_mode(False):
            values = quantize(weight, by_row=True, by_column=True)
            _COPIES[layer] = _Copy(values, _identity(weight), [t.clone() for t in _sample(weight)])
    _COPIES[layer].is_checked = False
    return _COPIES[layer].values


def forget(layer: nn.Module) -> None:
    _COPIES.pop(layer, None)
