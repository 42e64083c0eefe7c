"""Prints the device's time for attention, forward and backward, beside PyTorch's cuDNN attention.

Both run in this process, so on one copy of cuDNN, and through autograd on the same bf16 tensors.
They take turns within each round, queued behind a spinning kernel so that host time is left out.
A figure is the median of the rounds. With no GPU, the cases have one group of heads, and a
thirty-second of the tokens.
"""

import argparse
import contextlib
import itertools
import random
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import stepfuse.torch as sf
from peers.clock import queued_ms
from reference.attention import visible_keys
from reference.inputs import BenchmarkMaker
from report import table
from stepfuse import Error
from stepfuse.torch._operators.sdpa import sdpa_forward

CPU_SHRINK = 32
# Of a result or a gradient, as a share of its norm. Both sides round to bf16 several times.
MAX_ERROR = 0.02
TOKENS_IN_ROUND = 32768
HEAD_START_CYCLES = 40_000_000  # about 20 ms

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Case:
    """Causal, at batch 1. The sizes of the heads default to Qwen3-8B's."""

    name: str
    tokens: int
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    window: int | None = None
    longest: int | None = None  # if packed. A document has at least a third as many tokens
    tiled: bool = False

    def shrunk(self) -> "Case":
        window, longest = (size and size // CPU_SHRINK for size in (self.window, self.longest))
        tokens, group = self.tokens // CPU_SHRINK, self.heads // self.kv_heads
        return replace(self, tokens=tokens, heads=group, kv_heads=1, window=window, longest=longest)


CASES = [
    Case("causal", 4096),
    Case("causal", 32768),
    Case("window", 32768, window=1024),
    Case("packed", 4096, longest=750),
    Case("packed", 32768, longest=750),
    Case("gemma3", 4096, heads=16, head_dim=256),
    Case("tiled", 4096, tiled=True),
]


def offsets_of(case: Case, device: str) -> Tensor | None:
    if case.longest is None:
        return None
    draw = random.Random(0).randint
    lengths = (draw(case.longest // 3, case.longest) for _ in range(case.tokens))
    starts = [start for start in itertools.accumulate(lengths, initial=0) if start < case.tokens]
    return torch.tensor([*starts, case.tokens], dtype=torch.int32, device=device)


def tiled_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return sdpa_forward(q, k, v, None, None, True, None, None, True)[0]


def pytorch_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if q.is_cuda else contextlib.nullcontext():
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


class Workload:
    def __init__(self, case: Case, device: str) -> None:
        self.case, self.device = case, device
        draw = BenchmarkMaker(device).draw
        # Heads lie in memory as a projection leaves them.
        self.dy, *self.inputs = (
            draw(1, case.tokens, heads, case.head_dim).transpose(1, 2).requires_grad_()
            for heads in (case.heads, case.heads, case.kv_heads, case.kv_heads)
        )
        self.mask: dict[str, Any] = {"window": case.window, "offsets": offsets_of(case, device)}

    def contenders(self) -> list[Attention]:
        """Ours, then PyTorch's if its cuDNN attention takes the case without a dense mask."""
        causal = partial(sf.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        ours = partial(causal, longest=self.case.longest, **self.mask)
        found: list[Attention] = [tiled_attention if self.case.tiled else ours]
        if not (self.case.window or self.case.longest):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    self._results(pytorch_attention, self.inputs, self.dy)
                found.append(pytorch_attention)
            except RuntimeError as error:
                print(f"PyTorch's cuDNN attention refuses {self.case}: {error}", file=sys.stderr)
        return found

    def error(self, attention: Attention) -> float:
        """Of the last group of heads, against PyTorch's attention in fp32 with a dense mask."""
        group = self.case.heads // self.case.kv_heads

        def last_group(*tensors: Tensor) -> list[Tensor]:
            return [
                x[:, -count:].float()
                for x, count in zip(tensors, (group, group, 1, 1), strict=True)
            ]

        def masked(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            mask = visible_keys(q, k, is_causal=True, **self.mask)
            return F.scaled_dot_product_attention(q, k.expand_as(q), v.expand_as(q), mask)

        dy, *inputs = last_group(self.dy, *self.inputs)
        found = last_group(*self._results(attention, self.inputs, self.dy))
        errors = [
            (ours - theirs).norm() / theirs.norm()
            for ours, theirs in zip(found, self._results(masked, inputs, dy), strict=True)
        ]
        return float(torch.stack(errors).max())

    def round_ms(self, attention: Attention) -> list[float]:
        """The time of a forward call, and of a backward call."""
        calls = TOKENS_IN_ROUND // self.case.tokens if self.device == "cuda" else 1
        outputs: list[Tensor] = []

        def forward() -> None:
            outputs.extend(attention(*self.inputs) for _ in range(calls))

        def backward() -> None:
            while outputs:
                torch.autograd.grad(outputs.pop(), self.inputs, self.dy)

        times, _ = queued_ms([forward, backward], self.device, HEAD_START_CYCLES)
        return [ms / calls for ms in times]

    @staticmethod
    def _results(attention: Attention, inputs: Sequence[Tensor], dy: Tensor) -> list[Tensor]:
        y = attention(*inputs)
        return [y.detach(), *torch.autograd.grad(y, inputs, dy)]


def measure(case: Case, device: str, rounds: int) -> list[list[float]]:
    """For each contender, the milliseconds of each pass."""
    workload = Workload(case, device)
    contenders = workload.contenders()
    error = workload.error(contenders[0])
    if not error <= MAX_ERROR:
        raise RuntimeError(f"a result is wrong, by {error:.3g} in relative L2")
    samples: list[list[list[float]]] = [[] for _ in contenders]
    turns = list(zip(contenders, samples, strict=True))
    for _ in range(1 + rounds):  # the first fills the allocator's cache
        for attention, times in turns:
            times.append(workload.round_ms(attention))
        turns.reverse()  # whoever goes second finds the GPU hotter
    return [[statistics.median(ms) for ms in zip(*times[1:], strict=True)] for times in samples]


def rows_of(times: dict[Case, list[list[float]]]) -> Iterator[list[str]]:
    for case, (ours, *rival) in times.items():
        unmasked = replace(case, name="causal", window=None, longest=None)
        causal = times.get(unmasked) if case.window or case.longest else None
        for i, direction in enumerate(("forward", "backward")):
            yield [
                case.name,
                f"{case.tokens:,}",
                f"{case.heads} / {case.kv_heads} x {case.head_dim}",
                direction,
                f"{ours[i]:.3f}",
                *([f"{rival[0][i]:.3f}", f"{ours[i] / rival[0][i]:.3f}"] if rival else ["", ""]),
                f"{ours[i] / causal[0][i]:.3f}" if causal else "",
            ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    names = list(dict.fromkeys(case.name for case in CASES))
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--max-tokens", type=int, default=max(case.tokens for case in CASES))
    parser.add_argument("--rounds", type=int, default=12)
    args = parser.parse_args()
    # Falling back to the tiles is a failure here, not a figure.
    warnings.filterwarnings("error", "attention runs on stepfuse's tiled kernels")

    cases = [case for case in CASES if case.name in args.cases and case.tokens <= args.max_tokens]
    times = {}
    for case in cases if args.device == "cuda" else map(Case.shrunk, cases):
        try:
            times[case] = measure(case, args.device, args.rounds)
        except (RuntimeError, RuntimeWarning, Error) as error:
            print(f"Failed: {case}: {error}")

    where = "The CPU"
    if args.device == "cuda":
        where = f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}"  # type: ignore[no-untyped-call]
    headings = ["Case", "Tokens", "Heads", "Pass", "stepfuse ms", "PyTorch ms"]
    headings += ["Time / PyTorch's", "Time / full causal"]
    print(f"\n### Attention\n\n{where}; PyTorch {torch.__version__}.\n")
    print(table(headings, rows_of(times)))
    return int(len(times) < len(cases))


if __name__ == "__main__":
    sys.exit(main())
