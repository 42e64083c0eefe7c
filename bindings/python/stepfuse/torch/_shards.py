"""What the optimizer needs to know of sharded parameters, which are DTensors under FSDP2."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepfuse.errors import UnsupportedError
from stepfuse.torch._operators.optimizer import sum_squares


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # importing DTensor itself would take a second


def _sharded_mesh_dims(tensor: Any) -> tuple[int, ...]:
    return tuple(dim for dim, how in enumerate(tensor.placements) if not how.is_replicate())


def gradient_of(param: Any) -> Any:
    """Placed as the parameter is. Tensor parallelism leaves some as sums still to be made."""
    grad = param.grad
    if is_distributed(grad) and grad.placements != param.placements:
        return grad.redistribute(param.device_mesh, param.placements)
    return grad


def local(tensor: Any) -> Tensor:
    """This rank's part."""
    if not is_distributed(tensor):
        return tensor  # type: ignore[no-any-return]
    if any(how.is_partial() for how in tensor.placements):
        raise UnsupportedError(f"a tensor has placements {tensor.placements}; reduce it first")
    return tensor.to_local()  # type: ignore[no-any-return]


def is_split_by_rows(tensor: Any) -> bool:
    """Whether each rank holds whole rows: those of dimension 0."""
    return all(how.is_replicate() or getattr(how, "dim", None) == 0 for how in tensor.placements)


def placed_like(tensor: Any, own: Tensor) -> Any:
    """From this rank's rows of a matrix that has a row for each of `tensor`'s."""
    if not is_distributed(tensor):
        return own
    from torch.distributed.tensor import DTensor

    shape = torch.Size((tensor.shape[0], own.shape[1]))
    return DTensor.from_local(
        own, tensor.device_mesh, tensor.placements, shape=shape, stride=(shape[1], 1)
    )


def first_index_of_shard(tensor: Any) -> int:
    """The elements before this rank's, taking the shards to split dimension 0. Replicas agree."""
    if not is_distributed(tensor) or tensor.dim() == 0 or tensor.numel() == 0:
        return 0
    mesh, shard, shards = tensor.device_mesh, 0, 1
    for dim in _sharded_mesh_dims(tensor):
        shard = shard * mesh.size(dim) + mesh.get_local_rank(dim)
        shards *= mesh.size(dim)
    rows = tensor.shape[0]
    return int(shard * -(-rows // shards) * (tensor.numel() // rows))


def total_sums_of_squares(tensors: Sequence[Any]) -> Tensor:
    """Each whole tensor's, in any order, with one all-reduce for all that are sharded alike."""
    alike: dict[tuple[Any, tuple[int, ...]], list[Tensor]] = {}
    device = tensors[0].device
    for tensor in tensors:
        key = (
            (tensor.device_mesh, _sharded_mesh_dims(tensor))
            if is_distributed(tensor)
            else (None, ())
        )
        alike.setdefault(key, []).append(sum_squares(local(tensor)).to(device))
    totals = []
    for (mesh, dims), sums in alike.items():
        totals.append(torch.stack(sums))
        for dim in dims:
            torch.distributed.all_reduce(totals[-1], group=mesh.get_group(dim))
    return torch.cat(totals)
