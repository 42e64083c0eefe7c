"""What AdamW keeps for a parameter: its step count, its moments and any master copy."""

from typing import Any

import torch
from torch import Tensor

from stepfuse.errors import InvalidArgumentError, UnsupportedError
from stepfuse.torch import _int8_moments as int8_moments
from stepfuse.torch._shards import local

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
        dtype = group["state_dtype"]
        if dtype == torch.int8 and int8_moments.can_hold(param):
            state.update(int8_moments.zeros(param))
            return
        if dtype in (None, torch.int8):
            dtype = state.get("master", param).dtype
        for moment in _MOMENTS:
            state[moment] = torch.zeros_like(param, dtype=dtype)


def moment_arguments(state: dict[str, Tensor]) -> dict[str, Any]:
    """This rank's part of the moments, as keywords of `adamw_`."""
    names = int8_moments.NAMES if int8_moments.are_in(state) else _MOMENTS
    return {name.removesuffix("_code"): local(state[name]) for name in names}


def loaded_state(group: Group, param: Tensor, saved: dict[str, Any]) -> dict[str, Tensor]:
    """A copy of `saved`, in the dtypes that the group asks for."""
    saved_moments = int8_moments.NAMES if int8_moments.are_in(saved) else _MOMENTS
    if missing := {"step", *saved_moments} - saved.keys():
        raise InvalidArgumentError(f"the saved state has no {min(missing)}, so it is not AdamW's")
    state: dict[str, Tensor] = {}
    complete_state(state, group, param)
    given = {"step": torch.as_tensor(saved["step"]).detach().reshape(())}
    for name in sorted({"master"} & state.keys() & saved.keys() | {*saved_moments}):
        given[name] = value = torch.as_tensor(saved[name]).detach()
        shape = int8_moments.scale_shape(param) if name.endswith("_scale") else param.shape
        if value.shape != shape:
            raise InvalidArgumentError(
                f"a saved {name} has shape {list(value.shape)},"
                f" expected its parameter's {list(shape)}"
            )
    for name in given.keys() & state.keys():
        state[name].copy_(given[name])

    if int8_moments.are_in(state) != int8_moments.are_in(saved):
        convert = int8_moments.encoded if int8_moments.are_in(state) else int8_moments.decoded
        for name, value in convert(*(local(given[name]) for name in saved_moments)).items():
            own = local(state[name])
            own.copy_(value.view(own.shape))
    return state
