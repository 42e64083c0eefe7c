"""Recognising and running PEFT's LoRA layers.

Their attention or MLP asks for them at each call, so they may be added after `patch`. A step asks
hundreds of times, so the checks read a module's tables and not its attributes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_compiling

from stepfuse.hf import _int8_base
from stepfuse.hf._adapted_layers import Layer, run_layers
from stepfuse.hf._forwards import Patch, count, replacement_of_one_input
from stepfuse.hf._fusable import DTYPES, are_fusable
from stepfuse.hf._linear import is_training, linear_forward
from stepfuse.hf._premises import Premises
from stepfuse.hf._probe import MismatchError, Sample, forward_with, probing, random, stub_linear
from stepfuse.torch._operators.int8_steps import Quantized
from stepfuse.torch._runtime import private
from stepfuse.torch._runtime.arguments import autocast_dtype
from stepfuse.torch._runtime.bypass import as_in_forward, is_pytorch_untouched

_MAX_RANK = 4096

# For each forward method that has been checked, whether it computes LoRA.
_VERDICTS: dict[object, bool] = {}


class _Parts(NamedTuple):
    """The modules that a layer calls. Only a LoRA layer whose adapter is on has all of them."""

    layer: Any
    base: Any
    a: Any = None
    b: Any = None
    dropout: Any = None
    scaling: float = 0.0


class _Alone:
    """The plan of a LoRA layer that is called, and so is its own parent."""

    lora = True


def is_lora_layer(module: nn.Module) -> bool:
    children = private.children_of(module)
    return "lora_A" in children and "base_layer" in children


def recognize_lora(layer: Any) -> Patch:
    _parts_of(layer)
    return Patch(lora_forward, _Alone, Premises.of_forward(layer))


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


def _parts_of(layer: Any) -> _Parts:
    """Raises if the kernels cannot run it as it is now set up."""
    children = private.children_of(layer)
    base = children.get("base_layer", layer)
    if not isinstance(base, nn.Linear) or not (base is layer or "lora_A" in children):
        raise MismatchError("it is not LoRA on an unquantised linear layer")
    if base is layer:
        return _Parts(layer, base)
    forward = type(layer).forward
    if forward not in _VERDICTS:
        with probing():
            _VERDICTS[forward] = _probe(layer)
    if not _VERDICTS[forward]:
        raise MismatchError("its forward method does not compute plain LoRA")
    if layer.merged:
        raise MismatchError("its adapter is merged")

    all_a = private.children_of(children["lora_A"])
    names = [name for name in layer.active_adapters if name in all_a]
    if not names or layer.disable_adapters:
        return _Parts(layer, base)
    name = names[0]
    if len(names) > 1:
        raise MismatchError("it has several active adapters")
    if name in layer.lora_variant:
        raise MismatchError("it is a variant of LoRA, such as DoRA")
    b = private.children_of(children["lora_B"])[name]
    if private.parameters_of(b).get("bias") is not None or layer.r[name] > _MAX_RANK:
        raise MismatchError(f"its adapter has a bias, or a rank above {_MAX_RANK}")
    dropout = private.children_of(children["lora_dropout"])[name]
    return _Parts(layer, base, all_a[name], b, dropout, layer.scaling[name])


def _is_bare(module: Any, ours: object = None) -> bool:
    """Whether it has no hook, and no forward method of its own but `ours`."""
    method = module.__dict__.get("forward")
    is_stock = method is None or getattr(method, "__func__", False) is ours
    return is_stock and private.has_no_own_hooks(module)


def _may_be_bypassed(parts: _Parts, parent: Any) -> bool:
    layer, base, a, b, dropout, _ = parts
    return (
        (layer is parent or layer is base or _is_bare(layer, lora_forward))
        and (type(base) is nn.Linear and _is_bare(base, linear_forward))
        and (
            a is None
            or (
                (type(a) is type(b) is nn.Linear and type(dropout) in (nn.Identity, nn.Dropout))
                and (_is_bare(a) and _is_bare(b) and _is_bare(dropout))
            )
        )
    )


def _are_plain(found: Sequence[_Parts], parent: Any, x: Tensor) -> bool:
    return (
        are_fusable(x)
        and is_pytorch_untouched()
        and all(_may_be_bypassed(parts, parent) for parts in found)
    )


def _precision(base: Any) -> object:
    patch = base.__dict__.get("_stepfuse")
    return patch.plan if patch and patch.forward is linear_forward else None


def _fits(parts: _Parts, x: Tensor, casts: bool) -> bool:
    """Whether the weight is frozen, and all are ordinary parameters that x can be multiplied by."""
    frozen: Any = private.parameters_of(parts.base)
    weight, bias = frozen.get("weight"), frozen.get("bias")
    tensors = [weight] if bias is None else [weight, bias]
    if parts.a is not None:
        tensors += [private.parameters_of(module).get("weight") for module in (parts.a, parts.b)]
    for tensor in tensors:
        if type(tensor) is not nn.Parameter or tensor.dtype not in DTYPES:
            return False
    has_its_dtype = weight.dtype == x.dtype and (bias is None or bias.dtype == x.dtype)
    return (casts or has_its_dtype) and not weight.requires_grad


def _layer(parts: _Parts, x: Tensor, int8: bool) -> Layer:
    frozen, dropout, projection = private.parameters_of(parts.base), parts.dropout, None
    weight, bias = frozen["weight"], frozen["bias"]
    if parts.a is None:
        a, b = x.new_empty(0, weight.shape[1]), x.new_empty(0, 1)
    else:
        a, b = private.parameters_of(parts.a)["weight"], private.parameters_of(parts.b)["weight"]
    if type(dropout) is nn.Dropout and dropout.training and dropout.p > 0:
        projection = nn.functional.linear(dropout(x), a.to(x.dtype))
    if not int8 and weight.dtype != x.dtype:
        weight = weight.to(x.dtype)
    if not int8 and bias is not None:
        bias = bias.to(x.dtype)
    copy = _int8_base.copy_of(parts.base) if int8 else None
    return Layer(weight, bias, a, b, projection, parts.scaling, copy or Quantized())


def adapted(
    parent: Any, layers: Sequence[Any], x: Any, is_last: bool = False
) -> Sequence[Tensor] | None:
    """The results of layers that share an input, or None if they must be called.

    On an INT8 base, layers whose adapters are off or absent run here too, on the same copies. So a
    model with its adapters disabled is exactly the one that training began from.
    """
    patch = parent._stepfuse
    if is_compiling() or not (patch.plan.lora and any(map(is_lora_layer, layers))):
        return None
    try:
        found = [_parts_of(layer) for layer in layers]
    except MismatchError:
        return None
    precisions = {_precision(parts.base) for parts in found}
    int8, adapters = precisions == {"int8"}, sum(parts.a is not None for parts in found)
    if not (int8 or (adapters and precisions == {None})) or not is_training(layers[0]):
        return None
    question = f"{len(layers)} {parent is layers[0]}"
    if not as_in_forward(layers[0], question, _are_plain, found, parent, x):
        return None
    dtype = autocast_dtype(x)
    if not all(_fits(parts, x, dtype is not None) for parts in found):
        return None

    count(patch.calls, "lora", adapters)
    if int8:
        count(patch.calls, "linear", len(layers))
    x = x if dtype in (None, x.dtype) else x.to(dtype)
    return run_layers(x, [_layer(parts, x, int8) for parts in found], int8, is_last)


def call_layers(
    parent: Any, layers: Sequence[Any], x: Any, is_last: bool = False
) -> Sequence[Tensor]:
    return adapted(parent, layers, x, is_last) or [layer(x) for layer in layers]


@replacement_of_one_input
def lora_forward(self: Any, x: Tensor) -> Any:
    results = adapted(self, [self], x)
    return NotImplemented if results is None else results[0]
