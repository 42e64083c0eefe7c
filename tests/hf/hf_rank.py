"""One rank of a patched model under FSDP2: hf_rank.py RANK RANKS STORE."""

import itertools
import sys
from datetime import timedelta
from types import SimpleNamespace

import torch
from accelerate import FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import fsdp2_prepare_model
from torch import distributed
from torch.distributed.fsdp import fully_shard

import stepfuse.hf
from hf_models import assert_match, make_batch, make_model, with_lora


def as_accelerate_does(model):
    """The last norm and the head are one unit. Accelerate itself starts FSDP only on GPUs."""
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
    )
    state = SimpleNamespace(fsdp_plugin=plugin)
    fsdp2_prepare_model(SimpleNamespace(state=state, mixed_precision="no"), model)


def resharding(*names):
    def shard(model):
        inner = model.get_base_model() if hasattr(model, "peft_config") else model
        tail = [inner.get_submodule(name) for name in names]
        for unit in (*inner.model.layers, *([tail] if tail else []), model):
            fully_shard(unit, reshard_after_forward=True)

    return shard


def steps(model, batch):
    """The logits are read after each update."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer, found = torch.optim.SGD(trained.values(), lr=0.1), {}
    for step in range(2):
        output = model(**batch)
        output.loss.backward()
        found |= {(step, name): p.grad.full_tensor() for name, p in trained.items()}
        optimizer.step()
        optimizer.zero_grad()
        found |= {(step, "loss"): output.loss.detach(), (step, "logits"): output.logits.detach()}
    return found


def check(shard, tied, lora, batch):
    def sharded(patched):
        model = make_model(tie_word_embeddings=tied, use_cache=False)
        model = with_lora(model) if lora else model
        report = stepfuse.hf.patch(model) if patched else None
        shard(model)
        return model, report

    (ours, report), (theirs, _) = sharded(True), sharded(False)
    ours(**batch).loss.backward()
    assert (report.calls["loss"], report.calls["logits"]) == (1, 0), report
    assert report.calls["lora"] == (14 if lora else 0), report
    ours.zero_grad()
    assert_match(steps(ours, batch), steps(theirs, batch), 1e-4)


def main(rank, ranks, store):
    distributed.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), ranks, rank)
    PartialState(cpu=True)
    batch = make_batch(length=19 + 21 * rank)
    for tied, lora in itertools.product((False, True), repeat=2):
        check(as_accelerate_does, tied, lora, batch)
    for names, lora in itertools.product(
        [(), ["lm_head"], ["model.norm", "lm_head"]], (False, True)
    ):
        check(resharding(*names), False, lora, batch)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
