"""Our speed over the peers', as ratios within one run."""

import statistics
from collections.abc import Iterable

from peers.cases import HEADLINE
from peers.plan import Row
from peers.results import OK
from peers.run_file import RunFile

PASSES = ("forward_us", "backward_us")


def step_speedup(run: RunFile, row: Row, peers: Iterable[str]) -> float | None:
    """Over the fastest of the peers that were measured at the row's length."""
    ratios = (run.step_ratio("ms", peer, row["contender"], row["tokens"]) for peer in peers)
    return min(filter(None, ratios), default=None)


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


def mean_kernel_speedup(found: dict[str, dict[str, Row]]) -> float | None:
    """Geometric. There is none unless every case has one, and torch.compile and Liger took part."""
    speedups = [ratio for case in HEADLINE if (ratio := kernel_speedup(found.get(case.name, {})))]
    measured = {name for rows in found.values() for name in rows if PASSES[0] in rows[name]}
    if len(speedups) < len(HEADLINE) or not {"compile", "liger"} <= measured:
        return None
    return statistics.geometric_mean(speedups)
