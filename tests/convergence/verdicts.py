"""Judges an experiment from its record alone, so that no GPU is needed to judge it again."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from contenders import Contender

# A bf16 run may be this many times as far from its reference as PyTorch's own is from fp32.
# A gap in the loss hangs on a few steps, and so varies more than one over a whole tensor.
LOSS_MARGIN = 4
WEIGHT_MARGIN = 2

FP32_LOSS_BOUND = 1e-5
FP32_WEIGHT_BOUND = 1e-4

WORST_STEP = "loss, worst step"
LATE_STEPS = "loss, RMS after warm-up"
HELD_OUT = "held-out loss, RMS"
LOSS_MEASURES = (WORST_STEP, LATE_STEPS, HELD_OUT)


@dataclass
class Outcome:
    losses: list[float]
    grad_norms: list[float]
    held_out_losses: list[float]
    # By tensor: |change - the reference's change| / |the fp32 run's change|, from the start, in L2.
    change_gaps: dict[str, float]


@dataclass
class Record:
    setting: dict
    outcomes: dict[Contender, Outcome]
    errors: dict[Contender, str]

    def save(self, path: Path) -> None:
        outcomes = {run.name: vars(outcome) for run, outcome in self.outcomes.items()}
        errors = {run.name: error for run, error in self.errors.items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(vars(self) | {"outcomes": outcomes, "errors": errors}))

    @classmethod
    def load(cls, path: Path) -> "Record":
        saved = json.loads(path.read_text())
        return cls(
            saved["setting"],
            {Contender.named(name): Outcome(**kept) for name, kept in saved["outcomes"].items()},
            {Contender.named(name): error for name, error in saved["errors"].items()},
        )


@dataclass
class Check:
    """A measure is one of LOSS_MEASURES, or the name of a tensor whose change is compared."""

    measure: str
    gap: float
    bound: float

    @property
    def passed(self) -> bool:
        return bool(np.isfinite(self.bound)) and self.gap <= self.bound

    def __str__(self) -> str:
        return f"{self.measure}: gap {self.gap:.3g}, bound {self.bound:.3g}"


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def loss_differences(record: Record, run: Contender) -> np.ndarray:
    return np.subtract(record.outcomes[run].losses, record.outcomes[run.reference].losses)


def gaps(record: Record, run: Contender) -> dict[str, float]:
    outcome, reference = record.outcomes[run], record.outcomes[run.reference]
    differences = loss_differences(record, run)
    return {
        WORST_STEP: float(np.abs(differences).max()),
        # The loss falls so fast at first that a slight lag there would hide all later gaps.
        LATE_STEPS: rms(differences[record.setting["recipe"]["warmup_steps"] :]),
        # Over sequences. It bounds the gap in their mean, which in a baseline can be 0 by luck.
        HELD_OUT: rms(np.subtract(outcome.held_out_losses, reference.held_out_losses)),
        **outcome.change_gaps,
    }


def checks(record: Record, run: Contender) -> list[Check]:
    noises = [gaps(record, noise_baseline) for noise_baseline in run.noise_baselines]

    def bound(measure: str) -> float:
        of_loss = measure in LOSS_MEASURES
        if not noises:
            return FP32_LOSS_BOUND if of_loss else FP32_WEIGHT_BOUND
        margin = LOSS_MARGIN if of_loss else WEIGHT_MARGIN
        return margin * float(np.max([noise[measure] for noise in noises]))

    return [Check(measure, gap, bound(measure)) for measure, gap in gaps(record, run).items()]


def judged_runs(record: Record) -> list[Contender]:
    """Leaves out PyTorch's own runs, and any that a crash has left with nothing to compare with."""
    ours = (run for run in record.outcomes if not run.is_baseline)
    return [run for run in ours if set(run.baselines) <= set(record.outcomes)]


def failures(record: Record) -> list[str]:
    """A sound run must pass every check. A faulty one must fail at least one."""
    found = [f"{run.name}: {error}" for run, error in record.errors.items()]
    for run in judged_runs(record):
        failed = [check for check in checks(record, run) if not check.passed]
        if not np.isfinite(record.outcomes[run].losses).all():
            found.append(f"{run.name}: a loss is not finite")
        elif run.fault is None:
            found += [f"{run.name}: {check}" for check in failed]
        elif not failed:
            found.append(f"{run.name}: no check caught the fault")
    return found
