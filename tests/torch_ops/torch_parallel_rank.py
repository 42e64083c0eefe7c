"""A rank of two under DDP, ZeRO, FSDP1 and DTensor: `python torch_parallel_rank.py RANK FILE`."""

import copy
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate

import stepfuse
import stepfuse.torch as sf


def check_ddp(whole, batch, rank):
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(whole))
    optimizer = sf.AdamW(model.parameters(), max_grad_norm=0.1)
    model(batch[rank]).mean().backward()
    optimizer.step()
    gradients = torch.autograd.grad(whole(batch).mean(), list(whole.parameters()))
    torch.testing.assert_close(optimizer.grad_norm, nn.utils.get_total_norm(gradients))


def check_zero(whole):
    with pytest.raises(stepfuse.UnsupportedError, match="ZeroRedundancyOptimizer"):
        ZeroRedundancyOptimizer(whole.parameters(), sf.AdamW, max_grad_norm=1.0)


def check_fsdp1(whole, batch, rank, use_orig_params):
    model = FullyShardedDataParallel(
        copy.deepcopy(whole), device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )
    scaler = ShardedGradScaler("cpu")
    scaler.scale(model(batch[rank]).mean()).backward()
    before = torch.cat([p.detach().clone() for p in model.parameters()])
    with pytest.raises(stepfuse.UnsupportedError, match="FSDP1"):
        sf.AdamW(model.parameters(), max_grad_norm=1.0).step()

    if rank == 0:  # an overflow in one rank's shard stops both
        next(model.parameters()).grad[0] = torch.inf
    scaler.step(sf.AdamW(model.parameters()))
    assert torch.equal(torch.cat(list(model.parameters())), before)


def check_partial_gradient(rank):
    mesh = init_device_mesh("cpu", (2,))
    w = nn.Parameter(DTensor.from_local(torch.ones(1), mesh, [Replicate()]))
    w.grad = DTensor.from_local(torch.tensor([[3.0], [-1.0]][rank]), mesh, [Partial()])
    optimizer = sf.AdamW([w], lr=0.1, max_grad_norm=1.0)
    optimizer.step()
    assert (optimizer.grad_norm.item(), w.to_local().item()) == pytest.approx((2, 0.899))


def main(rank, store):
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=120), world_size=2, rank=rank
    )
    torch.manual_seed(0)
    whole, batch = nn.Linear(4, 4), torch.randn(2, 3, 4)
    check_ddp(whole, batch, rank)
    check_zero(whole)
    for use_orig_params in (False, True):
        check_fsdp1(whole, batch, rank, use_orig_params)
    check_partial_gradient(rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
