"""What AdamW keeps for a parameter: its step count, its moments and any master copy."""

from typing import Any

import torch
from torch import Tensor

from stepfuse.errors import InvalidArgumentError, UnsupportedError

Group = dict[str, Any]

_MOMENTS = ("exp_avg", "exp_avg_sq")


def complete_state(state: dict[str, Tensor], group: Group, param: Tensor) -> None:
    """Adds what is missing: all of it at first, or a master copy once the parameter is cast."""
    lacks_master = "master" not in state and (
        param.dtype == torch.float16 or (group["master_weights"] and param.dtype != torch.float32)
    )
    if "step" in state and not lacks_master:
        return
    if param.is_cuda and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError(
            "AdamW's first step is being captured, so every replay would reset its state;"
            " take one step before the capture"
        )
    if lacks_master:
        state["master"] = param.detach().float()
    if "step" not in state:
        state["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
        dtype = group["state_dtype"] or state.get("master", param).dtype
        for moment in _MOMENTS:
            state[moment] = torch.zeros_like(param, dtype=dtype)


def loaded_state(group: Group, param: Tensor, saved: dict[str, Any]) -> dict[str, Tensor]:
    """A copy of `saved`, in the dtypes that the group asks for."""
    if missing := {"step", *_MOMENTS} - saved.keys():
        raise InvalidArgumentError(f"the saved state has no {min(missing)}, so it is not AdamW's")
    state: dict[str, Tensor] = {}
    complete_state(state, group, param)
    for name in sorted(state.keys() & saved.keys()):
        value = torch.as_tensor(saved[name]).detach()
        if name == "step":
            value = value.reshape(())
        elif value.shape != param.shape:
            raise InvalidArgumentError(
                f"a saved {name} has shape {list(value.shape)},"
                f" expected its parameter's {list(param.shape)}"
            )
        state[name].copy_(value)
    return state
