"""One rank of a distributed test: `python torch_rank.py CHECK DEVICE RANK RANKS STORE_FILE`."""

import copy
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate

import stepfuse
import stepfuse.torch as sf

VOCAB, WIDTH, TOKENS = 37, 16, 12


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = sf.RMSNorm(WIDTH)
        self.gate_up = nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x):
        return x + sf.packed_swiglu(self.gate_up(self.norm(x)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = sf.Embedding(VOCAB, WIDTH)
        self.block = Block()
        self.head = sf.LinearCrossEntropyLoss(WIDTH, VOCAB, bias=True)

    def forward(self, ids, target):
        return self.head(self.block(self.embedding(ids)), target)


class Int8Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = sf.Int8Linear(WIDTH, 24, backward_only=True)
        self.second = sf.Int8Linear(24, 8)

    def forward(self, x):
        return self.second(self.first(x)).square().mean()


def sharded_copy(model, mesh, **options):
    model = copy.deepcopy(model)
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh, **options)
    return model


def check_training(whole, mesh, batch, own):
    """Each rank's part of the batch trains as all of it does under PyTorch's optimizer."""
    model, whole = sharded_copy(whole, mesh), copy.deepcopy(whole)
    start = [p.detach().clone() for p in whole.parameters()]
    ours = sf.AdamW(model.parameters(), lr=0.01, eps=1e-3, max_grad_norm=0.1)
    theirs = torch.optim.AdamW(whole.parameters(), lr=0.01, eps=1e-3)
    for _ in range(3):
        model(*own).backward()
        whole(*batch).backward()
        norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.1)
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(ours.grad_norm, norm, rtol=1e-5, atol=0)
        ours.load_state_dict(ours.state_dict())
    for p, expected, first in zip(model.parameters(), whole.parameters(), start, strict=True):
        assert (p.full_tensor() - expected).norm() <= 1e-4 * (expected - first).norm()


def check_mixed_precision(whole, mesh, batch):
    """Every rank has the whole batch, so the mean of their gradients is any one's."""
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    model, whole = sharded_copy(whole, mesh, mp_policy=policy), copy.deepcopy(whole).bfloat16()
    model(*batch).backward()
    whole(*batch).backward()
    for p, expected in zip(model.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(p.grad.full_tensor().bfloat16(), expected.grad)


def check_int8(mesh, device):
    """The backward pass reads weights that have been freed and gathered again."""
    x = torch.randn(TOKENS, WIDTH).to(device, torch.bfloat16)
    check_mixed_precision(Int8Model().to(device), mesh, [x])


def check_rounding_noise(whole, mesh):
    """Stochastic rounding does not depend on the number of ranks."""
    whole = copy.deepcopy(whole).bfloat16()
    model = sharded_copy(whole, mesh)
    for each in (model, whole):
        for p in each.parameters():
            p.grad = p.detach().clone()
        sf.AdamW(each.parameters()).step()
    for p, expected in zip(model.parameters(), whole.parameters(), strict=True):
        assert torch.equal(p.full_tensor(), expected)


def check_int8_moments(mesh, device, folder):
    """A checkpoint of the shards resumes on one rank, and both go on alike."""
    # The bias has no rows of whole blocks, and the second weight has too few rows for every rank.
    whole = nn.Sequential(nn.Linear(256, 5), nn.Linear(128, 1, bias=False)).to(device).bfloat16()
    models = sharded_copy(whole, mesh), whole
    optimizers = [
        sf.AdamW([{"params": [m[0].weight, m[1].weight], "state_dtype": torch.int8}])
        for m in models
    ]

    def step(optimizer):
        for p in optimizer.param_groups[0]["params"]:
            p.grad = p.detach().clone()
        optimizer.step()

    def state(model, optimizer):
        return {"model": model.state_dict(), "state": optimizer.state_dict()["state"]}

    for optimizer in (optimizers[0], *optimizers):
        step(optimizer)
    assert "exp_avg_code" in optimizers[0].state[models[0][0].weight]
    checkpoint.save(state(models[0], optimizers[0]), checkpoint_id=folder)
    checkpoint.load(state(models[1], optimizers[1]), checkpoint_id=folder)
    optimizers[0].load_state_dict(optimizers[0].state_dict())
    for optimizer in (*optimizers, *optimizers):
        step(optimizer)
    for p, expected in zip(models[0].parameters(), whole.parameters(), strict=True):
        assert torch.equal(p.full_tensor(), expected)

    bias = models[0][0].bias
    bias.grad = bias.detach().clone()
    optimizer = sf.AdamW([bias], state_dtype=torch.int8)
    optimizer.step()
    assert optimizer.state[bias]["exp_avg"].dtype == torch.bfloat16


def check_fsdp2(device, rank, ranks, folder):
    mesh = init_device_mesh(device, (ranks,))
    whole = Model().to(device)
    batch = torch.randint(VOCAB, (2, TOKENS)).to(device)
    check_training(whole, mesh, batch, batch.chunk(ranks, -1)[rank])
    check_mixed_precision(whole, mesh, batch)
    check_rounding_noise(whole, mesh)
    check_int8(mesh, device)
    check_int8_moments(mesh, device, folder)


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
    with pytest.raises(stepfuse.UnsupportedError, match="FSDP1"):
        sf.AdamW(model.parameters(), state_dtype=torch.int8).step()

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


def check_other_parallelism(rank):
    """It needs two ranks on the CPU."""
    whole, batch = nn.Linear(4, 4), torch.randn(2, 3, 4)
    check_ddp(whole, batch, rank)
    check_zero(whole)
    for use_orig_params in (False, True):
        check_fsdp1(whole, batch, rank, use_orig_params)
    check_partial_gradient(rank)


def main(check, device, rank, ranks, store):
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=120), ranks, rank)
    torch.manual_seed(0)
    if check == "fsdp2":
        check_fsdp2(device, rank, ranks, f"{store}-checkpoint")
    else:
        check_other_parallelism(rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:5]), sys.argv[5])
