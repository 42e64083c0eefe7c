"""Recognising and running attention, whose rotation, head norms and projections can be fused."""

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from stepfuse.hf import _operators
from stepfuse.hf._forwards import Patch, count, replacement, runs_only
from stepfuse.hf._linear import int8_qkv, linear_children
from stepfuse.hf._lora import adapted, call_layers
from stepfuse.hf._norm import can_normalize, norm_forward, weight_of
from stepfuse.hf._premises import Premises, home_of
from stepfuse.hf._probe import MismatchError
from stepfuse.hf._rotation import Rotation, can_rotate, recognize_rotation
from stepfuse.hf._routing import CALLS, Routed, route
from stepfuse.torch._runtime.bypass import as_in_forward

_MAX_NORMED_HEAD_DIM = 512
# Other functions are not tried, since they might do anything with a sample.
_ROTATION = re.compile("rotary|rotate|rope", re.IGNORECASE)


class Attention(NamedTuple):
    routed: Routed
    rotations: dict[str, Rotation]  # by the names of their functions
    linear_layers: tuple[str, ...]
    lora: bool


def _possible_rotations(module: nn.Module) -> list[tuple[Any, str]]:
    forward = inspect.unwrap(type(module).forward)
    home = home_of(forward) if inspect.isfunction(forward) else None
    names = forward.__code__.co_names if home else ()
    return [(home, n) for n in names if _ROTATION.search(n) and callable(vars(home).get(n))]


def may_be_attention(module: nn.Module) -> bool:
    return bool(linear_children(module)) and bool(_possible_rotations(module))


def recognize_attention(module: nn.Module, lora: bool) -> Patch:
    found = {name: recognize_rotation(home, name) for home, name in _possible_rotations(module)}
    rotations = {name: rotation for name, rotation in found.items() if rotation}
    if unknown := found.keys() - rotations.keys():
        raise MismatchError(f"no kernel computes its {min(unknown)}")
    children = frozenset(name for name, _ in module.named_children())
    routed = route(type(module).forward, children, frozenset(rotations))
    plan = Attention(routed, rotations, tuple(linear_children(module)), lora)
    return Patch(attention_forward, plan, Premises.of_forward(module))


@replacement
def attention_forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return self._stepfuse.plan.routed.function(self, *args, **kwargs, **{CALLS: _Calls(self)})


class _Unnormalized:
    """Heads whose norm is left for the rotation's kernel."""

    def __init__(self, norm: Any, heads: Tensor) -> None:
        self.norm, self.heads = norm, heads

    def transpose(self, *dims: int) -> Any:
        if sorted(dims) == [1, 2]:
            return _Unnormalized(self.norm, self.heads.transpose(1, 2))
        return self.norm(self.heads).transpose(*dims)


def _normalized(heads: Any) -> Any:
    return heads.norm(heads.heads) if isinstance(heads, _Unnormalized) else heads


def _is_our_norm(child: Any) -> bool:
    return isinstance(child, nn.Module) and runs_only(child, norm_forward)


class _Calls:
    """Takes the calls that one run of attention's forward method makes."""

    def __init__(self, attention: Any) -> None:
        self.attention = attention
        self.plan: Attention = attention._stepfuse.plan
        self.projections: dict[str, Tensor] | None = None

    def child(self, name: str, x: Any) -> Any:
        child, routed = getattr(self.attention, name), self.plan.routed
        if name in self.plan.linear_layers:
            if name in routed.on_input and self.projections is None:
                self.projections = self._project_together(x)
            if self.projections and name in self.projections:
                return self.projections.pop(name)
            return call_layers(self.attention, [child], x)[0]
        if (
            name in routed.before_rotation
            and as_in_forward(self.attention, name, _is_our_norm, child)
            and x.dim() == 4
        ):
            return _Unnormalized(child, x)
        return child(x)

    def _project_together(self, x: Tensor) -> dict[str, Tensor]:
        """Empty if the layers must be called, which hooks then see in the module's own order."""
        names = [name for name in self.plan.routed.on_input if name in self.plan.linear_layers]
        layers = [getattr(self.attention, name) for name in names]
        results = adapted(self.attention, layers, x) or int8_qkv(self.attention, x, layers)
        return dict(zip(names, results, strict=True)) if results else {}

    def rotate(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        rotation, calls = self.plan.rotations[name], self.attention._stepfuse.calls
        is_usual = len(args) == 4 and not kwargs and rotation.premises.hold(self.attention)
        if is_usual and _can_join(rotation, *args):
            q, k, cos, sin = args
            count(calls, "rope")
            count(calls, "rms_norm", 2)
            heads, weights = (q.heads, k.heads), (weight_of(q.norm), weight_of(k.norm))
            normalization = q.norm._stepfuse.plan.normalization
            return _operators.qk_norm_rope(
                rotation.pairing, *heads, cos, sin, *weights, normalization
            )
        values = [_normalized(value) for value in args]
        if not (is_usual and can_rotate(rotation, *values)):
            return function(*values, **kwargs)
        count(calls, "rope")
        return _operators.rope(rotation.pairing, *values)


def _can_join(rotation: Rotation, q: Any, k: Any, cos: Tensor, sin: Tensor) -> bool:
    return (
        isinstance(q, _Unnormalized)
        and isinstance(k, _Unnormalized)
        and q.norm._stepfuse.plan == k.norm._stepfuse.plan
        and q.heads.shape[-1] <= _MAX_NORMED_HEAD_DIM
        and all(can_normalize(side.norm, side.heads, weight_of(side.norm)) for side in (q, k))
        and can_rotate(rotation, q.heads, k.heads, cos, sin)
    )
