"""Whether the code that a kernel stands in for is still transformers' and PyTorch's own."""

from typing import Any

from torch import nn
from transformers.activations import SiLUActivation
from transformers.loss import loss_utils
from transformers.models.llama import modeling_llama
from transformers.models.qwen2 import modeling_qwen2
from transformers.models.qwen3 import modeling_qwen3

from stepfuse.torch._runtime.bypass import TORCH, folders_of, is_plain, is_stock
from stepfuse.torch._runtime.private import has_stock_linear

FAMILIES: dict[str, Any] = {
    "Qwen3": modeling_qwen3,
    "Qwen2": modeling_qwen2,
    "Llama": modeling_llama,
}
SILU_CLASSES = (nn.SiLU, SiLUActivation)

# Where `kernels` is installed, transformers has it wrap some of its code.
_TRANSFORMERS = folders_of("transformers", "kernels")


def has_stock_forward(module: nn.Module, family: str, suffix: str) -> bool:
    if suffix == "Linear":  # every family's is PyTorch's
        return is_stock(type(module).forward, TORCH, "Linear.forward") and has_stock_linear()
    return is_stock(type(module).forward, _TRANSFORMERS, f"{family}{suffix}.forward")


def has_stock_rotation(family: str) -> bool:
    source = FAMILIES[family]
    rotate = source.apply_rotary_pos_emb
    return is_stock(source.rotate_half, _TRANSFORMERS, "rotate_half") and (
        is_stock(rotate, _TRANSFORMERS, "apply_rotary_pos_emb")
        # `kernels` makes a module of the function.
        or type(rotate).__module__.startswith(("kernels.", "transformers."))
    )


def has_stock_loss(model: Any) -> bool:
    return (
        is_stock(model.loss_function, _TRANSFORMERS, "ForCausalLMLoss")
        and is_stock(loss_utils.fixed_cross_entropy, _TRANSFORMERS, "fixed_cross_entropy")
        and is_stock(nn.functional.cross_entropy, TORCH, "cross_entropy")
    )


def is_plain_silu(activation: nn.Module) -> bool:
    return is_stock(nn.functional.silu, TORCH, "silu") and (
        is_plain(activation, SiLUActivation, _TRANSFORMERS) or is_plain(activation, nn.SiLU)
    )
