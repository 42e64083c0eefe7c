"""The ways of training that are compared, and what each is compared with."""

from dataclasses import dataclass
from enum import Enum


class Engine(str, Enum):
    TRANSFORMERS = "transformers"
    PATCHED = "patched"
    TRAINER = "trainer"


class Precision(str, Enum):
    """All but the first compute in bf16. The state is the weights and AdamW's moments."""

    FP32 = "fp32"
    FP32_STATE = "fp32 state"
    NEAREST = "bf16 state (nearest)"
    STOCHASTIC = "bf16 state (stochastic)"


class Fault(str, Enum):
    WRONG_GRADIENT = "wrong gradient"
    NO_UPDATE = "no update"


@dataclass(frozen=True)
class Contender:
    engine: Engine
    precision: Precision
    fault: Fault | None = None

    @property
    def name(self) -> str:
        return ", ".join(part.value for part in (self.engine, self.precision, self.fault) if part)

    @classmethod
    def named(cls, name: str) -> "Contender":
        engine, precision, *fault = name.split(", ")
        return cls(Engine(engine), Precision(precision), *map(Fault, fault))

    @property
    def is_baseline(self) -> bool:
        return self.engine is Engine.TRANSFORMERS and self.fault is None

    @property
    def reference(self) -> "Contender":
        """The run that this one should follow.

        Rounding to nearest loses small updates, and so leaves fp32's path. Only a run that loses
        the same updates is a close reference for it.
        """
        if self.precision is Precision.NEAREST and not self.is_baseline:
            return Contender(Engine.TRANSFORMERS, Precision.NEAREST)
        return EXACT

    @property
    def noise_baselines(self) -> tuple["Contender", ...]:
        """The runs whose largest gap to fp32 is the noise to expect of this one.

        bf16 state adds its rounding to that of the arithmetic. Rounding to nearest does not serve,
        as its gap is mostly lost updates. Stochastic rounding stands in: it adds about as much
        variance a step as there is between two runs that round to nearest.
        """
        if self.precision is Precision.FP32:
            return ()
        arithmetic = Contender(Engine.TRANSFORMERS, Precision.FP32_STATE)
        if self.precision is Precision.FP32_STATE:
            return (arithmetic,)
        return (arithmetic, Contender(Engine.TRANSFORMERS, Precision.STOCHASTIC))

    @property
    def baselines(self) -> tuple["Contender", ...]:
        """All the runs that are needed to judge this one."""
        return (EXACT, self.reference, *self.noise_baselines)


EXACT = Contender(Engine.TRANSFORMERS, Precision.FP32)
