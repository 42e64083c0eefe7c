"""Choosing which modules of a model to patch."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, get_args

from torch import nn
from transformers.pytorch_utils import Conv1D

from stepfuse.errors import InvalidArgumentError
from stepfuse.hf import _forwards, _int8_base
from stepfuse.hf._attention import may_be_attention, recognize_attention
from stepfuse.hf._forwards import Patch
from stepfuse.hf._linear import Precision, linear_children, linear_forward, recognize_linear
from stepfuse.hf._lora import is_lora_layer, recognize_lora
from stepfuse.hf._loss import causal_lm_loss, may_have_loss, prepare_loss, recognize_model
from stepfuse.hf._mlp import may_be_gated_mlp, recognize_mlp
from stepfuse.hf._norm import may_be_norm, recognize_norm
from stepfuse.hf._probe import MismatchError, probing
from stepfuse.hf._report import Report

Recognizer = Callable[[Any], Patch]

# A name adopts no replacement. It gets a module that is left a line in the report, and INT8 layers.
_NAMES = {"rms_norm": re.compile("Norm$|RMS"), "swiglu": re.compile("MLP|Mlp|FeedForward|FFN|GLU")}
_LINEAR_ATTENTION = re.compile("(Mamba2?Mixer|DeltaNet|(Linear|Lightning|Delta)Attention)$")


def patch(
    model: nn.Module,
    *,
    rms_norm: bool = True,
    swiglu: bool = True,
    rope: bool = True,
    loss: bool = True,
    lora: bool = True,
    linear: Precision | None = None,
) -> Report:
    """Makes this one model use stepfuse, in place, until `unpatch`.

    A module is replaced only if a kernel is shown to compute what its own code does. Parameters,
    state-dict keys and classes stay as they are, and a call that a kernel cannot serve runs the
    module's own code. Given labels, the model makes its logits only if they are read.

    Args:
        swiglu: gated MLPs, with SiLU or GELU.
        lora: PEFT's LoRA layers, whether they are added before or after.
        linear: "int8" runs the products of the blocks' linear layers in INT8, and "int8-backward"
            only those of the backward pass. In evaluation mode with gradients off, nothing is
            quantised. Each call sets this anew, so None turns it off.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a loaded model")
    if linear is not None and linear not in get_args(Precision):
        choices = ", ".join(map(repr, get_args(Precision)))
        raise InvalidArgumentError(f"linear is {linear!r}, expected {choices} or None")
    wanted = {"rms_norm": rms_norm, "swiglu": swiglu, "rope": rope, "loss": loss, "lora": lora}
    modules: list[Any] = list(model.modules())
    earlier = (module._stepfuse.calls for module in modules if _forwards.is_patched(module))
    report = Report(calls=next(earlier, Counter()))
    layers: dict[str, Any] = {}
    with probing():
        for name, module in _modules(report, "", model):
            _forwards.outlast_mode_changes(module)
            if (found := _kind_of(module, lora)) is None:
                continue
            option, recognize = found
            if wanted[option]:
                _replace(report, name, module, option, recognize)
            if option == "loss" and loss:
                prepare_loss(module)
            is_block = option in ("rope", "swiglu") and not hasattr(module, "experts")
            if is_block and (_forwards.is_patched(module) or _is_named_as(option, module)):
                layers.update(_linear_layers(name, module))
    for name, layer in layers.items():
        if linear is not None:
            _replace(report, name, layer, "linear", partial(recognize_linear, precision=linear))
        elif _forwards.is_patched(layer) and layer._stepfuse.forward is linear_forward:
            _remove(layer)
    if linear is not None:
        _report_unquantized(report, model, layers)
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. A model that is not patched is left as it is."""
    for module in model.modules():
        _remove(module)


def _remove(module: nn.Module) -> None:
    _forwards.remove(module)
    _int8_base.forget(module)
    if vars(module).get("_loss_function") is causal_lm_loss:
        del module._loss_function


def _modules(report: Report, name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Experts see few tokens each, and a model may have thousands."""
    if name.rpartition(".")[2] == "experts":
        report.skipped[name] = "experts stay as they are"
        return
    if _LINEAR_ATTENTION.search(type(module).__name__):
        report.skipped[name] = "linear-attention layers stay as they are"
    else:
        yield name, module
    for child_name, child in module.named_children():
        yield from _modules(report, f"{name}.{child_name}".lstrip("."), child)


def _report_unquantized(report: Report, model: nn.Module, chosen: dict[str, Any]) -> None:
    """Of the blocks, which are numbered."""
    for name, module in _modules(Report(), "", model):
        is_layer = isinstance(module, nn.Linear | Conv1D) and ".lora_" not in name
        if is_layer and name not in chosen and re.search(r"\.\d+\.", name):
            report.skipped[name] = "INT8 is only for the linear layers of rotary attention and MLPs"


def _is_named_as(option: str, module: nn.Module) -> bool:
    return option not in _NAMES or bool(_NAMES[option].search(type(module).__name__))


def _kind_of(module: nn.Module, lora: bool) -> tuple[str, Recognizer] | None:
    """The option that a module of this shape would come under, and how to check it."""
    if is_lora_layer(module):
        return "lora", recognize_lora
    if may_have_loss(module):
        return "loss", recognize_model
    if may_be_attention(module):
        return "rope", partial(recognize_attention, lora=lora)
    if may_be_gated_mlp(module) or (_is_named_as("swiglu", module) and linear_children(module)):
        return "swiglu", partial(recognize_mlp, lora=lora)
    if may_be_norm(module) or _is_named_as("rms_norm", module):
        return "rms_norm", recognize_norm
    return None


def _linear_layers(name: str, module: nn.Module) -> Iterator[tuple[str, Any]]:
    """By name. A PEFT adapter stands for the layer that it wraps and calls."""
    for child, layer in linear_children(module).items():
        path, inner = f"{name}.{child}".lstrip("."), layer
        while isinstance(base := getattr(inner, "base_layer", None), nn.Module):
            path, inner = f"{path}.base_layer", base
        yield path, inner


def _replace(report: Report, name: str, module: Any, option: str, recognize: Recognizer) -> None:
    try:
        if not _forwards.runs_its_class(module):
            raise MismatchError("something else has replaced its forward method")
        found = recognize(module)
    except MismatchError as error:
        if _is_named_as(option, module):
            report.skipped[name] = str(error)
    else:
        found.calls = report.calls
        _forwards.install(module, found)
        report.replaced.setdefault(option, []).append(name)
