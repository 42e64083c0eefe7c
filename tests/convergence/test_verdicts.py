"""The judging itself, on made-up records."""

import math

import pytest

from contenders import EXACT, Contender, Engine, Fault, Precision
from verdicts import HELD_OUT, LATE_STEPS, WORST_STEP, Outcome, Record, checks, failures

NOISE_BASELINE = Contender(Engine.TRANSFORMERS, Precision.FP32_STATE)
SOUND = Contender(Engine.TRAINER, Precision.FP32_STATE)
FAULTY = Contender(Engine.TRAINER, Precision.FP32_STATE, Fault.NO_UPDATE)


def outcome(early=0.0, late=0.0, held_out=0.0, change=0.0):
    """Off by these amounts. Its mean held-out loss is always right."""
    return Outcome([5 + early, 3 + late], [1, 1], [3 + held_out, 3 - held_out], {"w": change})


def record_of(run, result):
    noise = outcome(early=0.1, late=0.01, held_out=0.01, change=0.1)
    outcomes = {EXACT: outcome(), NOISE_BASELINE: noise, run: result}
    return Record({"recipe": {"warmup_steps": 1}}, outcomes, {})


@pytest.mark.parametrize(
    ("offsets", "failed"),
    [
        ({"early": 0.39, "late": -0.039, "held_out": 0.039, "change": 0.19}, []),
        ({"early": -0.41}, [WORST_STEP]),
        ({"late": 0.041}, [LATE_STEPS]),
        ({"held_out": 0.041}, [HELD_OUT]),
        ({"change": 0.21}, ["w"]),
        ({"late": math.nan, "change": math.nan}, [WORST_STEP, LATE_STEPS, "w"]),
    ],
)
def test_each_measure_has_its_own_bound(offsets, failed):
    record = record_of(SOUND, outcome(**offsets))
    assert [check.measure for check in checks(record, SOUND) if not check.passed] == failed
    assert bool(failures(record)) == bool(failed)


def test_bf16_state_is_bounded_by_the_noisier_noise_baseline_in_each_measure():
    run = Contender(Engine.TRAINER, Precision.STOCHASTIC)
    record = record_of(run, outcome())
    stochastic = Contender(Engine.TRANSFORMERS, Precision.STOCHASTIC)
    record.outcomes[stochastic] = outcome(late=0.02, change=0.3)
    assert [check.bound for check in checks(record, run)] == pytest.approx([0.4, 0.08, 0.04, 0.6])


def test_a_noise_baseline_that_diverged_passes_nothing():
    record = record_of(SOUND, outcome())
    record.outcomes[NOISE_BASELINE] = outcome(math.inf, math.inf, math.inf, math.inf)
    assert not any(check.passed for check in checks(record, SOUND))


def test_a_fault_must_be_caught_and_not_by_diverging():
    assert not failures(record_of(FAULTY, outcome(change=1)))
    assert "no check caught" in failures(record_of(FAULTY, outcome()))[0]
    assert "not finite" in failures(record_of(FAULTY, outcome(late=math.nan)))[0]


def test_a_crash_is_saved_and_reported(tmp_path):
    record = record_of(SOUND, outcome())
    del record.outcomes[NOISE_BASELINE]
    record.errors[NOISE_BASELINE] = "out of memory"
    record.save(tmp_path / "record.json")
    assert Record.load(tmp_path / "record.json") == record
    assert failures(record) == ["transformers, fp32 state: out of memory"]
