"""The project's speed and memory targets, as ratios within one run."""

import operator
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from peers.cases import FURTHER, HEADLINE, Case
from peers.plan import FP8_TRAINER, MODELS, TRAINER, Row
from peers.results import OK
from peers.run_file import RunFile
from scaling import GIB

COMPARISONS = {"at most": operator.le, "at least": operator.ge, "above": operator.gt}
PASSES = ("forward_us", "backward_us")
LONG_TOKENS = 32768


@dataclass(frozen=True)
class Target:
    name: str
    figure: float | None
    comparison: str
    bound: float
    # Of a further condition that the figure does not show.
    holds: bool = True

    @property
    def verdict(self) -> str:
        if self.figure is None:
            return "not measured"
        met = self.holds and COMPARISONS[self.comparison](self.figure, self.bound)
        return "met" if met else "missed"


def kernel_speedup(entries: dict[str, Row]) -> float | None:
    """Forward plus backward, against the fastest peer of each pass."""
    ours = entries.get("stepfuse", {})
    peers = [row for name, row in entries.items() if name != "stepfuse" and PASSES[0] in row]
    if ours.get("status") != OK or not peers:
        return None
    best = sum(min(row[key] for row in peers) for key in PASSES)
    return float(best / sum(ours[key] for key in PASSES))


def total_speedup(entries: dict[str, Row]) -> float | None:
    """Against the peer that is fastest over both passes, as some do all their work in the first."""
    totals = {
        name: total
        for name, row in entries.items()
        if (total := sum(row.get(key, 0) for key in (*PASSES, "ms")))
    }
    ours = totals.pop("stepfuse", None)
    if not ours or not totals or entries["stepfuse"]["status"] != OK:
        return None
    return float(min(totals.values()) / ours)


def _kernel_speedups(
    found: dict[str, dict[str, Row]],
    cases: Sequence[Case],
    speedup: Callable[[dict[str, Row]], float | None],
) -> list[float]:
    """There are none unless every case has one, and torch.compile and Liger both took part."""
    speedups = [ratio for case in cases if (ratio := speedup(found.get(case.name, {})))]
    measured = {name for rows in found.values() for name in rows if PASSES[0] in rows[name]}
    return speedups if len(speedups) == len(cases) and {"compile", "liger"} <= measured else []


def _peak_target(
    run: RunFile, trainer: str, tokens: int, gib: float, may_recompute: bool = True
) -> Target:
    row = run.step(trainer, tokens)
    peak = row["peak_bytes"] / GIB if "peak_bytes" in row else None
    condition = "" if may_recompute else " with no GEMM recomputed"
    name = f"{'FP8: ' if trainer == FP8_TRAINER else ''}{TRAINER}'s peak GiB{condition}, {tokens:,}"
    holds = may_recompute or row.get("recompute", "").startswith("none")
    return Target(name, peak, "at most", gib, holds)


def _trainer_targets(run: RunFile) -> Iterator[Target]:
    for tokens in (4096, 8192):
        ratio = run.step_ratio("ms", TRAINER, "floor", tokens)
        bound = 1.08 if "H100" in run.card else 1.06
        yield Target(f"{TRAINER}'s time over the floor's, {tokens:,}", ratio, "at most", bound)
    for tokens, bound in ((2048, 1.15), (4096, 1.10)):
        ratio = run.step_ratio("ms", "compile", TRAINER, tokens)
        name = f"{TRAINER}'s speed over torch.compile's, {tokens:,}"
        yield Target(name, ratio, "at least", bound)
    yield _peak_target(run, TRAINER, 4096, 63)
    yield _peak_target(run, TRAINER, 8192, 74, may_recompute=False)
    yield _peak_target(run, TRAINER, LONG_TOKENS, 78)
    ratio = run.step_ratio("ms", "liger-checkpoint", TRAINER, LONG_TOKENS)
    name = f"{TRAINER}'s speed over Liger's with checkpointing, {LONG_TOKENS:,}"
    yield Target(name, ratio, "at least", 1.2)


def _fp8_targets(run: RunFile) -> Iterator[Target]:
    for peer, label, tokens, bound in (
        (TRAINER, "its own", 8192, 1.3),
        ("compile", "torch.compile's", 4096, 1.4),
    ):
        ratio = run.step_ratio("ms", peer, FP8_TRAINER, tokens)
        yield Target(
            f"FP8: {TRAINER}'s speed over {label} in bf16, {tokens:,}", ratio, "at least", bound
        )
    yield _peak_target(run, FP8_TRAINER, 4096, 78, may_recompute=False)
    yield _peak_target(run, FP8_TRAINER, 8192, 78)


def _step_targets(run: RunFile) -> Iterator[Target]:
    yield from _trainer_targets(run)
    yield from _fp8_targets(run)
    for tokens in (2048, 4096, 8192):
        speed = run.step_ratio("ms", "liger", "stepfuse", tokens)
        yield Target(f"stepfuse.hf.patch's speed over Liger's, {tokens:,}", speed, "above", 1)
        memory = run.step_ratio("peak_bytes", "stepfuse", "liger", tokens)
        yield Target(f"stepfuse.hf.patch's peak over Liger's, {tokens:,}", memory, "at most", 1)


def targets(run: RunFile) -> Iterator[Target]:
    """Those of the step are set for the whole Qwen3-8B on one GPU."""
    layers = MODELS["qwen3-8b"].layers
    as_set = run.options.get("ranks", 1) == 1 and all(
        row.get("layers", layers) == layers for row in run.steps
    )
    for target in _step_targets(run):
        yield target if as_set else replace(target, figure=None)

    speedups = _kernel_speedups(run.kernels, HEADLINE, kernel_speedup)
    mean = statistics.geometric_mean(speedups) if speedups else None
    yield Target("Kernels' speed over the best peer's, geometric mean", mean, "at least", 1.12)
    worst = min(speedups, default=None)
    yield Target("Kernels' speed over the best peer's, worst case", worst, "at least", 0.97)
    speedups = _kernel_speedups(run.further_kernels | run.further_layers, FURTHER, total_speedup)
    worst = min(speedups, default=None)
    yield Target("Further operators' speed over the best peer's, worst case", worst, "at least", 1)
