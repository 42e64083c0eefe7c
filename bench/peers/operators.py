"""Each operator's inputs, and each contender's way to call it."""

import importlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from peers.plan import Case

EPS = 1e-6
GROUPS = 32

Operators = dict[str, Callable[..., Any]]


def inputs_of(case: Case, device: str) -> list[Tensor]:
    """Those that take a gradient come first."""
    torch.manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    shape, constants = case.shape, []
    match case.operator:
        case "rms_norm":
            variables = [normal(*shape), 1 + normal(shape[1]) / 8]
        case "swiglu":
            variables = [normal(*shape), normal(*shape)]
        case "softmax":
            variables = [normal(*shape)]
        case "group_norm":
            variables = [normal(*shape), 1 + normal(shape[1]) / 8, normal(shape[1])]
        case "kl_div":
            variables, constants = [normal(*shape).log_softmax(-1)], [normal(*shape).softmax(-1)]
        case "rope":
            batch, tokens, *heads, width = shape
            # Heads lie in memory as a projection leaves them.
            variables = [normal(batch, tokens, n, width).transpose(1, 2) for n in heads]
            angles = (normal(1, tokens, width // 2).float() * math.pi).repeat(1, 1, 2)
            constants = [angles.cos().bfloat16(), angles.sin().bfloat16()]
        case _:
            tokens, hidden, vocab = shape
            variables = [normal(tokens, hidden), normal(vocab, hidden).mul_(0.02)]
            constants = [torch.randint(vocab, (tokens,), device=device)]
    return [x.requires_grad_() for x in variables] + constants


def liger_chunking(tokens: int, hidden: int, vocab: int, least_chunk: int) -> dict[str, int]:
    """The least `chunk_mem_const` that gives Liger's linear loss chunks of so many tokens."""

    def chunk(constant: int) -> int:
        share = math.ceil(tokens / math.ceil(vocab / (constant * hidden)))
        return min(tokens, 1 << (share - 1).bit_length())

    constant = next(c for c in itertools.count(1) if chunk(c) >= min(tokens, least_chunk))
    return {"chunk_mem_const": constant, "chunk_tokens": chunk(constant)}


def eager() -> Operators:
    """RMSNorm, RoPE and the loss are computed as transformers computes them."""

    def rms_norm(x: Tensor, gain: Tensor) -> Tensor:
        wide = x.float()
        return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)

    def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        half = x.shape[-1] // 2
        return x * cos[:, None] + torch.cat((-x[..., half:], x[..., :half]), -1) * sin[:, None]

    return {
        "rms_norm": rms_norm,
        "swiglu": lambda gate, up: F.silu(gate) * up,
        "rope": lambda q, k, cos, sin: (rotated(q, cos, sin), rotated(k, cos, sin)),
        "softmax": lambda x: F.softmax(x, -1),
        "kl_div": lambda x, target: F.kl_div(x, target, reduction="batchmean"),
        "group_norm": lambda x, gain, bias: F.group_norm(x, GROUPS, gain, bias, EPS),
        "linear_loss": lambda x, w, target: F.cross_entropy(F.linear(x, w).float(), target),
    }


def _stepfuse() -> Operators:
    import stepfuse.torch as sf

    return {
        "rms_norm": lambda x, gain: sf.rms_norm(x, gain.shape, gain, EPS, rounding="llama"),
        "swiglu": sf.swiglu,
        "rope": sf.rope,
        "softmax": lambda x: sf.softmax(x, -1),
        "kl_div": lambda x, target: sf.kl_div(x, target, reduction="batchmean"),
        "group_norm": lambda x, gain, bias: sf.group_norm(x, GROUPS, gain, bias, EPS),
        "linear_loss": sf.linear_cross_entropy,
    }


def _liger() -> Operators:
    liger = importlib.import_module("liger_kernel.transformers.functional")
    return {
        "rms_norm": lambda x, gain: liger.liger_rms_norm(x, gain, EPS),
        "swiglu": liger.liger_swiglu,
        "rope": liger.liger_rope,
        "softmax": liger.liger_softmax,
        "kl_div": lambda x, target: liger.liger_kl_div(x, target, reduction="batchmean"),
        "group_norm": lambda x, w, b: liger.liger_group_norm(x, w, b, len(w), GROUPS, EPS),
        "linear_loss": liger.liger_fused_linear_cross_entropy,
    }


def _quack() -> Operators:
    quack = importlib.import_module("quack")
    loss = importlib.import_module("quack.linear_cross_entropy")
    return {
        "rms_norm": lambda x, gain: quack.rmsnorm(x, gain, eps=EPS),
        "softmax": quack.softmax,
        "linear_loss": loss.chunked_linear_cross_entropy,
    }


def _compiled() -> Operators:
    return {name: torch.compile(function, dynamic=False) for name, function in eager().items()}


CONTENDERS: dict[str, Callable[[], Operators]] = {
    "stepfuse": _stepfuse,
    "eager": eager,
    "compile": _compiled,
    "liger": _liger,
    "liger-default": _liger,
    "quack": _quack,
}
