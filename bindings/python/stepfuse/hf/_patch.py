"""Choosing which modules of a model to patch, and saying which were."""

from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from torch import nn
from transformers.models.llama import modeling_llama
from transformers.models.qwen2 import modeling_qwen2
from transformers.models.qwen3 import modeling_qwen3

from stepfuse.errors import UnsupportedError
from stepfuse.hf import _forwards
from stepfuse.hf._layers import SILU_CLASSES, attention_forward, mlp_forward, norm_forward
from stepfuse.hf._loss import causal_lm_forward
from stepfuse.hf._releases import parameter_names

_FAMILIES = {"Qwen3": modeling_qwen3, "Qwen2": modeling_qwen2, "Llama": modeling_llama}


@dataclass(frozen=True)
class _Swap:
    part: str
    source: ModuleType
    original: type[nn.Module]
    forward: _forwards.Forward


# For each part, the end of its class's name and its replacement.
_PARTS: dict[str, tuple[str, _forwards.Forward]] = {
    "rms_norm": ("RMSNorm", norm_forward),
    "swiglu": ("MLP", mlp_forward),
    "rope": ("Attention", attention_forward),
    "loss": ("ForCausalLM", causal_lm_forward),
}
_SWAPS = [
    _Swap(part, source, getattr(source, family + suffix), forward)
    for family, source in _FAMILIES.items()
    for part, (suffix, forward) in _PARTS.items()
]


@dataclass(frozen=True)
class Report:
    """What `patch` did. Modules go by their names in `model.named_modules()`."""

    replaced: dict[str, list[str]] = field(default_factory=dict)
    """For each of `patch`'s options, the modules that now use stepfuse."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The modules that were left as they were, each with the reason."""

    def __str__(self) -> str:
        counts = ", ".join(f"{len(names)} {part}" for part, names in self.replaced.items())
        lines = [f"left {name or 'the model'}: {why}" for name, why in self.skipped.items()]
        return "\n".join([f"stepfuse replaced {counts or 'nothing'}", *lines])


def patch(
    model: nn.Module,
    *,
    rms_norm: bool = True,
    swiglu: bool = True,
    rope: bool = True,
    loss: bool = True,
) -> Report:
    """Makes this one model use stepfuse, in place, until `unpatch`.

    Parameters, state-dict keys and classes stay as they are. Given labels in training mode, the
    model then returns no logits, unless it is called with `skip_logits=False`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a loaded model")
    known = [
        (name, module, swap)
        for name, module in model.named_modules()
        for swap in _SWAPS
        if isinstance(module, swap.original)
    ]
    if not known:
        raise UnsupportedError(
            f"model is a {type(model).__name__}, expected one of {', '.join(_FAMILIES)}"
        )

    wanted = {"rms_norm": rms_norm, "swiglu": swiglu, "rope": rope, "loss": loss}
    report = Report()
    for name, module, swap in known:
        if not wanted[swap.part]:
            continue
        if obstacle := _obstacle(module, swap):
            report.skipped[name] = obstacle
        else:
            _forwards.install(module, swap.forward)
            report.replaced.setdefault(swap.part, []).append(name)
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. A model that is not patched is left as it is."""
    for module in model.modules():
        _forwards.remove(module)


def _obstacle(module: Any, swap: _Swap) -> str | None:
    if not _forwards.runs(module, swap.original.forward) or _is_foreign(swap.original.forward):
        return "something else has replaced its forward method"
    if swap.part == "rope" and _is_foreign(swap.source.apply_rotary_pos_emb):
        return "something else has replaced apply_rotary_pos_emb"
    if parameter_names(swap.original.forward) != parameter_names(swap.forward):
        return "its forward method takes other arguments in this version of transformers"
    if swap.part == "swiglu" and type(module.act_fn) not in SILU_CLASSES:
        return f"its activation is {type(module.act_fn).__name__}, not SiLU"
    return None


def _is_foreign(function: object) -> bool:
    """Whether another tool has put its own code in this place, for every model."""
    # `functools.wraps` copies a function's `__module__`, but not its globals.
    home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    return home.partition(".")[0] not in ("transformers", "kernels")
