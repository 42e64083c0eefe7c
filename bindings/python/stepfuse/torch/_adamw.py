"""AdamW as a `torch.optim.Optimizer`."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from stepfuse.errors import InvalidArgumentError, UnsupportedError
from stepfuse.torch._adamw_state import Group, complete_state, loaded_state, moment_arguments
from stepfuse.torch._int8_moments import BLOCK_SIZE
from stepfuse.torch._operators.optimizer import adamw_, clip_factor
from stepfuse.torch._runtime.arguments import refuse
from stepfuse.torch._runtime.private import (
    disable_dynamo,
    foreach_add_,
    foreach_mul_,
    is_fsdp1_shard,
)
from stepfuse.torch._shards import first_index_of_shard, gradient_of, local, total_sums_of_squares


class _Entry(NamedTuple):
    group: Group
    param: Tensor
    grad: Tensor
    first_index: int  # the count of elements before it, which keys its noise


class AdamW(Optimizer):
    """`torch.optim.AdamW` with stochastic rounding and clipping. A step never waits for the GPU.

    Args:
        foreach, capturable, fused: change nothing. Every step is fused and can be captured.
        max_grad_norm: clips the norm of all gradients together, without clipping `.grad`, and skips
            a step whose norm is not finite. `grad_norm` is then that norm, as a device tensor.
        state_dtype: of the moments, fp32, bf16 or int8. By default bf16 beside a bf16 parameter
            that has no master weights, and otherwise fp32. int8 has scales for blocks of 128
            elements. A DTensor gets the default unless it is split into rows of whole blocks.
        master_weights: keeps an fp32 copy of 16-bit parameters. fp16 ones always have it; bf16 ones
            are otherwise rounded stochastically.
        seed: of the rounding noise. Ranks that hold replicas must agree on it.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | None = None,
        master_weights: bool = False,
        seed: int = 0,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise InvalidArgumentError(f"max_grad_norm is {max_grad_norm}, expected more than 0")
        self.max_grad_norm = max_grad_norm
        self.grad_norm: Tensor | None = None
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "state_dtype": state_dtype,
            "master_weights": master_weights,
            "seed": seed,
        }
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"max_grad_norm": self.max_grad_norm, "grad_norm": None}

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler then hands over `grad_scale` and `found_inf`, and does not wait for them.

        But FSDP1's scaler tells the other ranks of an overflow only when it unscales by itself.
        """
        return not self._has_fsdp1_shards()

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):  # the base class refuses anything else
            _check_options(self.defaults | param_group)
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Also takes the state of `torch.optim.AdamW`."""
        states: dict[Tensor, dict[str, Tensor]] = {}

        # The base class would cast the state to its parameter's dtype, losing fp32 beside bf16.
        def take_state(_: Optimizer, saved: StateDict) -> StateDict:
            groups, rest = list(saved["param_groups"]), dict(saved["state"])
            # It also refuses groups that differ from ours in number or size.
            for index, (own, given) in enumerate(zip(self.param_groups, groups, strict=False)):
                groups[index] = group = {name: own[name] for name in self.defaults} | given
                _check_options(group)
                for param, key in zip(own["params"], group["params"], strict=False):
                    if tensors := rest.pop(key, None):
                        states[param] = loaded_state(group, param, tensors)
            return saved | {"param_groups": groups, "state": rest}

        def put_state(_: Optimizer) -> None:
            self.state.update(states)

        # As hooks, these run inside any of the caller's.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(put_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._update()
        return loss

    def _has_fsdp1_shards(self) -> bool:
        return any(is_fsdp1_shard(p) for group in self.param_groups for p in group["params"])

    def _entries(self) -> Iterator[_Entry]:
        """The parameters that have a gradient, checked and with their state."""
        first_index = 0
        for group in self.param_groups:
            _check_options(group)
            if group["state_dtype"] == torch.int8 and any(map(is_fsdp1_shard, group["params"])):
                raise UnsupportedError(
                    "state_dtype is torch.int8, whose scales FullyShardedDataParallel (FSDP1) could"
                    " not save; use fully_shard"
                )
            for param in group["params"]:
                if group["state_dtype"] == torch.int8:
                    first_index += -first_index % BLOCK_SIZE
                if param.grad is not None:
                    _check_parameter(param)
                    complete_state(self.state[param], group, param)
                    yield _Entry(group, param, gradient_of(param), first_index)
                first_index += param.numel()

    @disable_dynamo  # it cannot trace this optimizer's state, and has nothing to fuse
    def _update(self) -> None:
        if self.max_grad_norm is not None and self._has_fsdp1_shards():
            raise UnsupportedError(
                "max_grad_norm cannot find the other shards of FullyShardedDataParallel's (FSDP1)"
                " gradients; call that model's clip_grad_norm_ before the step, or use fully_shard"
            )
        entries = list(self._entries())
        if not entries:
            return
        factor, skip = self._factor_and_skip(entries)

        by_device: dict[torch.device, list[_Entry]] = {}
        for entry in entries:
            by_device.setdefault(entry.param.device, []).append(entry)
        for device, own in by_device.items():
            own_factor = _scalar_on(device, factor)
            own_skip = None if skip is None else skip.to(device)
            steps = [self.state[entry.param]["step"] for entry in own]
            if own_skip is None:
                foreach_add_(steps, 1)
            else:
                foreach_add_(steps, (own_skip == 0).float(), alpha=1)
            for group, param, grad, first_index in own:
                state = self.state[param]
                has_master = "master" in state
                adamw_(
                    local(param),
                    local(grad),
                    **moment_arguments(state),
                    step=state["step"],
                    lr=_scalar_on(device, group["lr"]),
                    betas=(float(group["betas"][0]), float(group["betas"][1])),
                    eps=float(group["eps"]),
                    weight_decay=float(group["weight_decay"]),
                    master=local(state["master"]) if has_master else None,
                    follow_param=has_master,
                    grad_factor=-own_factor if group["maximize"] else own_factor,
                    skip=own_skip,
                    seed=group["seed"],
                    first_index=first_index + first_index_of_shard(param),
                )

    def _factor_and_skip(self, entries: list[_Entry]) -> tuple[float | Tensor, Tensor | None]:
        gradients = [entry.grad for entry in entries]
        factor = _unscale(gradients, getattr(self, "grad_scale", None))
        found_inf: Tensor | None = getattr(self, "found_inf", None)
        overflow = None if found_inf is None else found_inf.reshape(())
        if self.max_grad_norm is None:
            return factor, overflow
        sums = total_sums_of_squares(gradients)
        self.grad_norm, factor, skip = clip_factor(
            sums, self.max_grad_norm, grad_scale=_scalar_on(sums.device, factor)
        )
        return factor, skip if overflow is None else skip + overflow.to(skip.device)


def _unscale(gradients: list[Tensor], loss_scale: Tensor | None) -> float | Tensor:
    """Divides the gradients by the loss scale, as PyTorch does. Returns any factor still to apply.

    Left scaled, their squares could overflow while the scaler saw nothing wrong. fp16 gradients
    cannot grow so large, and would underflow instead, so they are left as they are.
    """
    if loss_scale is None:
        return 1.0
    inverse = loss_scale.reciprocal().reshape(())
    if any(gradient.dtype == torch.float16 for gradient in gradients):
        return inverse
    for device in {gradient.device for gradient in gradients}:
        foreach_mul_([local(g) for g in gradients if g.device == device], inverse.to(device))
    return 1.0


def _scalar_on(device: torch.device, value: float | Tensor) -> float | Tensor:
    if not isinstance(value, Tensor):
        return value
    return value.item() if value.is_cpu else value.to(device, torch.float32)


def _check_options(group: Group) -> None:
    """Before any update, since a step that failed part-way would leave some parameters behind."""
    refuse("AdamW", amsgrad=group["amsgrad"], differentiable=group.get("differentiable", False))
    if group.get("max_grad_norm") is not None:
        raise UnsupportedError(
            "max_grad_norm is set in a parameter group, but is the norm of all gradients together."
            " Give it to AdamW, or under ZeroRedundancyOptimizer, call clip_grad_norm_ instead"
        )
    for name in ("lr", "eps", "weight_decay", "seed"):
        value = group[name]
        if isinstance(value, Tensor) and value.numel() != 1:
            raise InvalidArgumentError(f"{name} has shape {list(value.shape)}, expected one number")
        if (not isinstance(value, Tensor) or value.is_cpu) and not value >= 0:
            raise InvalidArgumentError(f"{name} is {value}, expected at least 0")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise InvalidArgumentError(f"betas is {group['betas']}, expected two numbers in [0, 1)")
    if group["state_dtype"] not in (None, torch.float32, torch.bfloat16, torch.int8):
        raise InvalidArgumentError(
            f"state_dtype is {group['state_dtype']},"
            " expected torch.float32, torch.bfloat16 or torch.int8"
        )


def _check_parameter(param: Any) -> None:
    refuse("AdamW", sparse=param.grad.layout != torch.strided)
    if param.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise UnsupportedError(
            f"a parameter has dtype {param.dtype}, expected float32, bfloat16 or float16"
        )
