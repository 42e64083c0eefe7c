"""What differs between the releases of transformers that can be patched."""

import inspect
from dataclasses import fields
from typing import Any

from torch import Tensor
from transformers import modeling_utils
from transformers.modeling_outputs import CausalLMOutputWithPast

from stepfuse.hf._forwards import Forward

# 5.24 renamed this argument and field. Our forward methods take either name, as its own do.
_HAS_NEW_CACHE = any(field.name == "cache" for field in fields(CausalLMOutputWithPast))
CACHE_NAME = "cache" if _HAS_NEW_CACHE else "past_key_values"


def parameter_names(forward: Forward) -> list[str]:
    """In order, with the cache once and under one name."""
    names = inspect.signature(forward).parameters
    return list(dict.fromkeys("cache" if name == "past_key_values" else name for name in names))


def update_cache(cache: Any, k: Tensor, v: Tensor, layer: int, options: dict[str, Any]) -> Any:
    if _HAS_NEW_CACHE:
        return cache.update(k, v, layer, kwargs=options)
    return cache.update(k, v, layer)


def _slice_before_5_21(hidden: Tensor, kept: int | Tensor) -> Tensor:
    return hidden[:, -kept:] if isinstance(kept, int) else hidden[:, kept, :]


slice_logits_to_keep: Forward = getattr(modeling_utils, "slice_logits_to_keep", _slice_before_5_21)
