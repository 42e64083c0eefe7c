"""Choosing which modules of a model to patch, and saying which were."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, get_args

from torch import nn

from stepfuse.errors import InvalidArgumentError, UnsupportedError
from stepfuse.hf import _forwards
from stepfuse.hf._layers import attention_forward, mlp_forward, norm_forward
from stepfuse.hf._linear import Precision, linear_forward
from stepfuse.hf._loss import causal_lm_forward
from stepfuse.hf._releases import parameter_names
from stepfuse.hf._stock import FAMILIES, SILU_CLASSES, has_stock_forward, has_stock_rotation


@dataclass(frozen=True)
class _Swap:
    part: str
    family: str
    suffix: str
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
    _Swap(part, family, suffix, getattr(source, family + suffix), forward)
    for family, source in FAMILIES.items()
    for part, (suffix, forward) in _PARTS.items()
]
_LINEAR_LAYERS = {
    "Attention": ("q_proj", "k_proj", "v_proj", "o_proj"),
    "MLP": ("gate_proj", "up_proj", "down_proj"),
}
_REPLACED = "something else has replaced its forward method"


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
    linear: Precision | None = None,
) -> Report:
    """Makes this one model use stepfuse, in place, until `unpatch`.

    Parameters, state-dict keys and classes stay as they are, and a call that a kernel cannot serve
    runs transformers' code. Given labels in training mode, the model then returns no logits, unless
    it is called with `skip_logits=False`.

    Args:
        linear: "int8" runs the products of the blocks' linear layers in INT8, and "int8-backward"
            only those of the backward pass. In evaluation mode with gradients off, nothing is
            quantised. Each call sets this anew, so None turns it off.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a loaded model")
    if linear is not None and linear not in get_args(Precision):
        choices = ", ".join(map(repr, get_args(Precision)))
        raise InvalidArgumentError(f"linear is {linear!r}, expected {choices} or None")
    known = [
        (name, module, swap)
        for name, module in model.named_modules()
        for swap in _SWAPS
        if isinstance(module, swap.original)
    ]
    if not known:
        raise UnsupportedError(
            f"model is a {type(model).__name__}, expected one of {', '.join(FAMILIES)}"
        )

    wanted = {"rms_norm": rms_norm, "swiglu": swiglu, "rope": rope, "loss": loss}
    report = Report()
    for name, module, swap in known:
        if not wanted[swap.part]:
            continue
        if obstacle := _obstacle(module, swap):
            report.skipped[name] = obstacle
        else:
            _forwards.install(module, swap.family, swap.forward)
            report.replaced.setdefault(swap.part, []).append(name)
    for name, module, swap in known:
        for layer_name, layer in _linear_layers(name, module, swap.suffix):
            if linear is None:
                _forwards.remove(layer)
            elif obstacle := _linear_obstacle(layer, swap.family):
                report.skipped[layer_name] = obstacle
            else:
                _forwards.install(layer, swap.family, linear_forward)
                vars(layer)["_stepfuse_precision"] = linear
                report.replaced.setdefault("linear", []).append(layer_name)
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. A model that is not patched is left as it is."""
    for module in model.modules():
        _forwards.remove(module)


def _obstacle(module: Any, swap: _Swap) -> str | None:
    if not (
        _forwards.runs_its_class(module) and has_stock_forward(module, swap.family, swap.suffix)
    ):
        return _REPLACED
    if swap.part == "rope" and not has_stock_rotation(swap.family):
        return "something else has replaced apply_rotary_pos_emb"
    if parameter_names(type(module).forward) != parameter_names(swap.forward):
        return "its forward method takes other arguments in this version of transformers"
    if swap.part == "swiglu" and type(module.act_fn) not in SILU_CLASSES:
        return f"its activation is {type(module.act_fn).__name__}, not SiLU"
    return None


def _linear_layers(name: str, module: nn.Module, suffix: str) -> Iterator[tuple[str, nn.Module]]:
    """By name. A PEFT adapter stands for the layer that it wraps and calls."""
    for child, layer in module.named_children():
        if child in _LINEAR_LAYERS.get(suffix, ()):
            path, inner = f"{name}.{child}".lstrip("."), layer
            while isinstance(base := getattr(inner, "base_layer", None), nn.Module):
                path, inner = f"{path}.base_layer", base
            yield path, inner


def _linear_obstacle(layer: nn.Module, family: str) -> str | None:
    if type(layer).forward is not nn.Linear.forward:
        return f"its class, {type(layer).__name__}, has a forward method of its own"
    is_ours = _forwards.runs_its_class(layer) and has_stock_forward(layer, family, "Linear")
    return None if is_ours else _REPLACED
