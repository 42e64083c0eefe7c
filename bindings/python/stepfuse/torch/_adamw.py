"""AdamW as a `torch.optim.Optimizer`."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from stepfuse.errors import InvalidArgumentError, UnsupportedError
from stepfuse.torch._arguments import refuse
from stepfuse.torch._shards import first_index_of_shard, local, total_sums_of_squares
from stepfuse.torch._update import adamw_, clip_factor

_Group = dict[str, Any]


class AdamW(Optimizer):
    """`torch.optim.AdamW` with stochastic rounding and clipping. A step never waits for the GPU.

    Args:
        max_grad_norm: clips the norm of all gradients together, leaving `.grad` as it is, and skips
            a step whose norm is not finite. `grad_norm` is then that norm, as a device tensor.
        state_dtype: of the moments, fp32 or bf16. By default bf16 beside a bf16 parameter that has
            no master weights, and otherwise fp32.
        master_weights: keeps an fp32 copy of 16-bit parameters. fp16 ones always have it; bf16 ones
            are otherwise rounded stochastically.
        seed: of the rounding noise. Ranks that hold replicas must agree on it.
    """

    # GradScaler then hands over `grad_scale` and `found_inf`, and does not wait for them.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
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
            "state_dtype": state_dtype,
            "master_weights": master_weights,
            "seed": seed,
        }
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"max_grad_norm": self.max_grad_norm, "grad_norm": None}

    def add_param_group(self, param_group: _Group) -> None:
        _check_options(self.defaults | param_group)
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Also takes the state of `torch.optim.AdamW`."""
        groups = [self.defaults | group for group in state_dict["param_groups"]]
        for group in groups:
            _check_options(group)
        super().load_state_dict(state_dict | {"param_groups": groups})
        # The base class has cast the state to its parameter's dtype, which loses fp32 beside bf16.
        keys = (key for group in groups for key in group["params"])
        for key, (group, param, _) in zip(keys, self._parameters(), strict=True):
            if saved := state_dict["state"].get(key):
                self.state[param] = state = _new_state(group, param)
                for name in state.keys() & saved.keys():
                    state[name].copy_(torch.as_tensor(saved[name]))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._update([entry for entry in self._parameters() if entry[1].grad is not None])
        return loss

    def _parameters(self) -> Iterator[tuple[_Group, Any, int]]:
        """Each with its group, and the count of elements before it, which keys its noise."""
        first_index = 0
        for group in self.param_groups:
            for param in group["params"]:
                yield group, param, first_index
                first_index += param.numel()

    @_disable_dynamo  # it cannot trace this optimizer's state, and has nothing to fuse
    def _update(self, entries: list[tuple[_Group, Any, int]]) -> None:
        if not entries:
            return
        for group, param, _ in entries:
            _check_parameter(param)
            if not self.state[param]:
                self.state[param] = _new_state(group, param)
        factor, skip = self._factor_and_skip([param.grad for _, param, _ in entries])

        by_device: dict[torch.device, list[tuple[_Group, Any, int]]] = {}
        for entry in entries:
            by_device.setdefault(entry[1].device, []).append(entry)
        for device, own in by_device.items():
            own_factor = _scalar_on(device, factor)
            own_skip = None if skip is None else skip.to(device)
            steps = [self.state[param]["step"] for _, param, _ in own]
            if own_skip is None:
                torch._foreach_add_(steps, 1)
            else:
                torch._foreach_add_(steps, (own_skip == 0).float(), alpha=1)
            for group, param, first_index in own:
                state = self.state[param]
                adamw_(
                    local(param),
                    local(param.grad),
                    local(state["exp_avg"]),
                    local(state["exp_avg_sq"]),
                    state["step"],
                    lr=_scalar_on(device, group["lr"]),
                    betas=group["betas"],
                    eps=group["eps"],
                    weight_decay=group["weight_decay"],
                    master=local(state["master"]) if "master" in state else None,
                    grad_factor=-own_factor if group["maximize"] else own_factor,
                    skip=own_skip,
                    seed=group["seed"],
                    first_index=first_index + first_index_of_shard(param),
                )

    def _factor_and_skip(self, gradients: list[Tensor]) -> tuple[float | Tensor, Tensor | None]:
        loss_scale: Tensor | None = getattr(self, "grad_scale", None)
        factor = 1.0 if loss_scale is None else loss_scale.reciprocal()
        if self.max_grad_norm is None:
            found_inf: Tensor | None = getattr(self, "found_inf", None)
            return factor, None if found_inf is None else found_inf.reshape(())
        sums = total_sums_of_squares(gradients)
        self.grad_norm, factor, skip = clip_factor(
            sums, self.max_grad_norm, grad_scale=_scalar_on(sums.device, factor)
        )
        return factor, skip


def _scalar_on(device: torch.device, value: float | Tensor) -> float | Tensor:
    if not isinstance(value, Tensor):
        return value
    return value.item() if value.is_cpu else value.to(device)


def _check_options(group: _Group) -> None:
    """Before any step, since one that failed midway would leave some parameters updated."""
    refuse("AdamW", amsgrad=group["amsgrad"])
    for name in ("lr", "eps", "weight_decay", "seed"):
        if not isinstance(group[name], Tensor) and not group[name] >= 0:
            raise InvalidArgumentError(f"{name} is {group[name]}, expected at least 0")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise InvalidArgumentError(f"betas is {group['betas']}, expected two numbers in [0, 1)")
    if group["state_dtype"] not in (None, torch.float32, torch.bfloat16):
        raise InvalidArgumentError(
            f"state_dtype is {group['state_dtype']}, expected torch.float32 or torch.bfloat16"
        )


def _check_parameter(param: Any) -> None:
    refuse("AdamW", sparse=param.grad.is_sparse)
    if param.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise UnsupportedError(
            f"a parameter has dtype {param.dtype}, expected float32, bfloat16 or float16"
        )


def _new_state(group: _Group, param: Tensor) -> dict[str, Tensor]:
    state = {"step": torch.zeros((), dtype=torch.float32, device=param.device)}
    if param.dtype == torch.float16 or (group["master_weights"] and param.dtype != torch.float32):
        state["master"] = param.detach().float()
    dtype = group["state_dtype"] or state.get("master", param).dtype
    for moment in ("exp_avg", "exp_avg_sq"):
        state[moment] = torch.zeros_like(param, dtype=dtype)
    return state
