"""Recognising and running PEFT's LoRA layers.

Their attention or MLP asks for them at each call, so they may be added after `patch`.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from stepfuse.hf import _int8_base
from stepfuse.hf._adapted_layers import Layer, Tensors, run_layers
from stepfuse.hf._forwards import Patch, count, is_patched, replacement_of_one_input, runs_only
from stepfuse.hf._fusable import are_fusable
from stepfuse.hf._linear import fits_weight, is_training, linear_forward
from stepfuse.hf._premises import Premises
from stepfuse.hf._probe import MismatchError, Sample, forward_with, probing, random, stub_linear
from stepfuse.torch._runtime.arguments import autocast
from stepfuse.torch._runtime.bypass import (
    as_in_forward,
    calls_only_forward,
    is_plain,
    is_plain_linear,
)
from stepfuse.torch._runtime.private import is_plain_eager

_MAX_RANK = 4096

# For each forward method that has been checked, whether it computes LoRA.
_VERDICTS: dict[object, bool] = {}


def is_lora_layer(module: Any) -> bool:
    return isinstance(getattr(module, "lora_A", None), nn.ModuleDict) and hasattr(
        module, "base_layer"
    )


def _computes_lora(layer: Any) -> bool:
    forward = type(layer).forward
    if forward not in _VERDICTS:
        with probing():
            _VERDICTS[forward] = _probe(layer)
    return _VERDICTS[forward]


def _probe(layer: Any) -> bool:
    base, a, b, mask = stub_linear(12, 10), stub_linear(12, 4), stub_linear(4, 10), random(12)
    vars(a)["weight"] = mask  # PEFT reads its dtype
    adapter = {"lora_A": a, "lora_B": b, "lora_dropout": lambda x: x * mask, "scaling": 0.7}
    state = {"_active_adapter": ["one"], "_disable_adapters": False, "merged_adapters": []}
    parts = {name: {"one": part} for name, part in adapter.items()}
    theirs = forward_with(layer, True, base_layer=base, lora_variant={}, **parts, **state)
    try:
        sample = Sample(theirs, [random(2, 3, 12)])
    except MismatchError:
        return False
    return sample.equals(lambda x: base(x) + 0.7 * b(a(x * mask)))


def _active(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _obstacle(layer: Any) -> str | None:
    """In how its adapters were set up."""
    if not isinstance(layer.base_layer, nn.Linear) or not _computes_lora(layer):
        return "it is not plain LoRA on an unquantised linear layer"
    if len(names := _active(layer)) > 1:
        return "it has several active adapters"
    if any(name in layer.lora_variant for name in names):
        return "it is a variant of LoRA, such as DoRA"
    if any(layer.lora_B[name].bias is not None or layer.r[name] > _MAX_RANK for name in names):
        return f"its adapter has a bias, or a rank above {_MAX_RANK}"
    return None


def recognize_lora(layer: Any) -> Patch:
    if obstacle := _obstacle(layer):
        raise MismatchError(obstacle)
    return Patch(lora_forward, _Alone, Premises.of_forward(layer))


class _Alone:
    """The plan of a LoRA layer, which is then its own parent."""

    lora = True


def _is_in_int8(base: Any) -> bool:
    return is_patched(base) and base._stepfuse.plan == "int8"


def _is_plain_base(base: Any) -> bool:
    if runs_only(base, linear_forward):
        return _is_in_int8(base) and type(base) is nn.Linear
    return is_plain_linear(base)


def _has_plain_parts(layer: Any) -> bool:
    """Whether nothing hooks or replaces the modules that it calls."""
    if not is_lora_layer(layer):
        return _is_plain_base(layer)
    return _is_plain_base(layer.base_layer) and all(
        is_plain_linear(layer.lora_A[name])
        and is_plain_linear(layer.lora_B[name])
        and any(is_plain(layer.lora_dropout[name], kind) for kind in (nn.Identity, nn.Dropout))
        for name in _active(layer)
    )


def _may_be_bypassed(layer: Any) -> bool:
    if not is_lora_layer(layer):
        return True  # it is its own base
    if "forward" in layer.__dict__:
        return runs_only(layer, lora_forward)
    return calls_only_forward(layer)


def _can_run(layer: Any, x: Tensor) -> bool:
    base = getattr(layer, "base_layer", layer)
    if is_lora_layer(layer) and (layer.merged or _obstacle(layer)):
        return False
    return not base.weight.requires_grad and fits_weight(x, base.weight, base.bias)


def _operands(layer: Any, x: Tensor, int8: bool) -> Layer:
    base = getattr(layer, "base_layer", layer)
    if int8:
        tensors, copy = Tensors(base.weight, base.bias), _int8_base.copy_of(base)
    else:
        bias = None if base.bias is None else autocast(base.bias)
        tensors, copy = Tensors(autocast(base.weight), bias), None
    if not _adapts(layer):
        return Layer(tensors, int8_copy=copy)
    (name,) = _active(layer)
    a, b, dropout = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.lora_dropout[name]
    drops = isinstance(dropout, nn.Dropout) and dropout.training and dropout.p > 0
    projection = nn.functional.linear(dropout(x), a.to(x.dtype)) if drops else None
    return Layer(tensors._replace(a=a, b=b, projection=projection), layer.scaling[name], copy)


def _adapts(layer: Any) -> bool:
    return is_lora_layer(layer) and not layer.disable_adapters and bool(_active(layer))


def adapted(
    parent: Any, layers: Sequence[Any], x: Any, is_last: bool = False
) -> list[Tensor] | None:
    """The results of layers that share an input, or None if they must be called.

    On an INT8 base, layers whose adapters are off or absent run here too, on the same copies. So a
    model with its adapters disabled is exactly the one that training began from.
    """
    if is_compiling() or not (
        parent._stepfuse.plan.lora and is_plain_eager([x]) and are_fusable(x)
    ):
        return None
    bases = [getattr(layer, "base_layer", layer) for layer in layers]
    in_int8 = [_is_in_int8(base) for base in bases]
    int8 = all(in_int8)
    if not (any(map(_adapts, layers)) or (int8 and any(map(is_lora_layer, layers)))):
        return None
    are_plain = all(
        _has_plain_parts(layer) and (layer is parent or _may_be_bypassed(layer)) for layer in layers
    )
    if not (
        as_in_forward(layers[0], f"{id(parent)} {len(layers)}", are_plain)
        and int8 == any(in_int8)
        and all(is_training(layer) and _can_run(layer, x) for layer in layers)
    ):
        return None
    count(parent._stepfuse.calls, "lora", sum(map(_adapts, layers)))
    if int8:
        count(parent._stepfuse.calls, "linear", len(layers))
    x = autocast(x)
    return run_layers(x, [_operands(layer, x, int8) for layer in layers], int8, is_last)


def call_layers(parent: Any, layers: Sequence[Any], x: Any, is_last: bool = False) -> list[Tensor]:
    return adapted(parent, layers, x, is_last) or [layer(x) for layer in layers]


@replacement_of_one_input
def lora_forward(self: Any, x: Tensor) -> Any:
    results = adapted(self, [self], x)
    return NotImplemented if results is None else results[0]
