"""Trains a workload in PyTorch or with stepfuse-train, and scores the result."""

import dataclasses
import math
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from contenders import Contender, Engine, Fault, Precision
from reference.models import Tensors, decay_groups
from reference_model import weights_of
from trainer_cli import Trajectory, train
from workload import Recipe, Workload


def run(workload: Workload, contender: Contender) -> Trajectory:
    if contender.fault is Fault.NO_UPDATE:
        workload = dataclasses.replace(workload, recipe=dataclasses.replace(workload.recipe, lr=0))
    if contender.engine is not Engine.TRAINER:
        return train_in_pytorch(workload, contender)
    dtype, state = {
        Precision.FP32: ("fp32", "fp32"),
        Precision.FP32_STATE: ("bf16", "fp32"),
        Precision.STOCHASTIC: ("bf16", "bf16"),
    }[contender.precision]
    return train_with_trainer(workload, dtype=dtype, optimizer_state=state)


def train_with_trainer(workload: Workload, **flags: object) -> Trajectory:
    result = train(
        Path(tempfile.mkdtemp(dir=workload.folder)),
        model=workload.start,
        data=workload.training_text,
        no_shuffle=True,
        device=workload.device,
        export_dtype=flags["dtype"],
        **vars(workload.recipe),
        **flags,
    )
    # A value that is not finite is written as null.
    losses = [math.nan if loss is None else loss for loss in result.losses]
    return Trajectory(losses, result.grad_norms, result.weights)


def train_in_pytorch(workload: Workload, contender: Contender) -> Trajectory:
    """The patched model and its reference differ by the call to `patch` alone."""
    recipe = workload.recipe
    torch.manual_seed(recipe.seed)
    dtype = torch.float32 if contender.precision is Precision.FP32 else torch.bfloat16
    model = workload.starting_model(dtype).train()
    calls = Counter()
    if contender.engine is Engine.PATCHED:
        from stepfuse.hf import patch  # the other runs never load the library

        calls = patch(model).calls
    if contender.fault is Fault.WRONG_GRADIENT:
        plant_wrong_gradient(model)
    optimizer = Optimizer(model.parameters(), recipe, contender.precision)

    losses, grad_norms = [], []
    for step, (inputs, targets) in enumerate(workload.batches(workload.training_text), 1):
        output = model(input_ids=inputs, labels=inputs, shift_labels=targets, use_cache=False)
        took_fused_loss = (calls["loss"], calls["logits"]) == (step, 0)
        assert took_fused_loss == (contender.engine is Engine.PATCHED)
        output.loss.backward()
        grad_norms.append(optimizer.step(recipe.learning_rate(step)))
        model.zero_grad()
        losses.append(output.loss.detach())
    # In `dtype`, as the trainer exports them.
    weights = {name: weight.cpu() for name, weight in weights_of(model).items()}
    return Trajectory(torch.stack(losses).tolist(), torch.stack(grad_norms).tolist(), weights)


class Optimizer:
    """Clipping and torch.optim.AdamW, with the state kept as a `Precision` says."""

    def __init__(self, weights: Iterable[torch.Tensor], recipe: Recipe, precision: Precision):
        self.weights = list(weights)
        self.max_grad_norm = recipe.max_grad_norm
        self.rounds_stochastically = precision is Precision.STOCHASTIC
        self.masters = self.weights
        if precision in (Precision.FP32_STATE, Precision.STOCHASTIC):
            self.masters = [weight.detach().float() for weight in self.weights]
        groups = decay_groups(self.masters, recipe.weight_decay)
        betas = (recipe.beta1, recipe.beta2)
        self.adamw = torch.optim.AdamW(groups, betas=betas, eps=recipe.adam_eps, fused=True)

    @torch.no_grad()
    def step(self, learning_rate: float) -> torch.Tensor:
        """Returns the gradient's norm before clipping."""
        for master, weight in zip(self.masters, self.weights, strict=True):
            master.grad = weight.grad.to(master.dtype)
        norm = torch.nn.utils.clip_grad_norm_(self.masters, self.max_grad_norm)
        for group in self.adamw.param_groups:
            group["lr"] = learning_rate
        self.adamw.step()
        for master, weight in zip(self.masters, self.weights, strict=True):
            if self.rounds_stochastically:
                moments = self.adamw.state[master]
                for tensor in (master, moments["exp_avg"], moments["exp_avg_sq"]):
                    round_stochastically(tensor)
            weight.copy_(master)
        return norm


def round_stochastically(tensor: torch.Tensor) -> None:
    """Moves each fp32 value to one of its two bf16 neighbours, with no bias."""
    bits = tensor.view(torch.int32)
    bits += torch.randint_like(bits, 1 << 16)
    bits &= -1 << 16


def plant_wrong_gradient(model: torch.nn.Module) -> None:
    """Drops the mean term from the backward pass of each block's two RMSNorms.

    No value of the forward pass changes, so only training can show it.
    """

    def with_constant_rstd(norm, inputs, output):
        x = inputs[0].float()
        rstd = (x.detach().square().mean(-1, keepdim=True) + model.config.rms_norm_eps).rsqrt()
        wrong = norm.weight * (x * rstd).to(output.dtype)
        return output.detach() + (wrong - wrong.detach())

    for block in model.model.layers:
        block.input_layernorm.register_forward_hook(with_constant_rstd)
        block.post_attention_layernorm.register_forward_hook(with_constant_rstd)


@torch.no_grad()
def held_out_losses(workload: Workload, weights: Tensors) -> list[float]:
    """Each held-out sequence's loss, by unpatched transformers in fp32."""
    model = workload.starting_model(torch.float32)
    model.load_state_dict(weights)
    losses = []
    for inputs, targets in workload.batches(workload.held_out_text):
        logits = model(input_ids=inputs, use_cache=False).logits
        losses += cross_entropy(logits.mT.double(), targets, reduction="none").mean(1).tolist()
    return losses
