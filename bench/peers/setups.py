"""How each contender runs a training step, in full or with LoRA."""

from dataclasses import dataclass
from typing import Literal

TRAINER = "stepfuse-train"
PATCHED = "stepfuse"


@dataclass(frozen=True)
class Setup:
    # The trainer, or else what a Hugging Face model runs on.
    engine: Literal["stepfuse-train", "stepfuse", "eager", "compile", "liger"]
    # Of the blocks' GEMMs, as the trainer's flag or `patch`'s `linear` names it.
    precision: str | None = None
    checkpointing: bool = False
    # Adapters are then fp32, and otherwise bf16. The trainer's are always fp32.
    autocast: bool = False
    # The trainer's, in full training.
    optimizer_state: str = "bf16"

    @property
    def is_peer(self) -> bool:
        return self.engine not in (TRAINER, PATCHED)


QUANTIZED_TRAINERS = {f"{TRAINER}-{name}": name for name in ("fp8", "int8", "int8-backward")}
QUANTIZED_PATCHES = {f"{PATCHED}-{name}": name for name in ("int8", "int8-backward")}
INT8_STATE = f"{TRAINER}-int8-state"
QUANTIZED = (*QUANTIZED_TRAINERS, INT8_STATE, *QUANTIZED_PATCHES)

# In running order. A waiting process holds a little of the card, so those that need most are last.
FULL_SETUPS = {
    "compile": Setup("compile"),
    PATCHED: Setup("stepfuse"),
    **{name: Setup("stepfuse", precision) for name, precision in QUANTIZED_PATCHES.items()},
    "liger": Setup("liger"),
    "liger-checkpoint": Setup("liger", checkpointing=True),
    "eager": Setup("eager"),
    TRAINER: Setup("stepfuse-train"),
    **{name: Setup("stepfuse-train", precision) for name, precision in QUANTIZED_TRAINERS.items()},
    INT8_STATE: Setup("stepfuse-train", optimizer_state="int8"),
}
# TRL's set-up is checkpointing and autocast. A name that starts with "stepfuse" is ours.
LORA_SETUPS = {
    "peft-trl": Setup("eager", checkpointing=True, autocast=True),
    "peft-trl-liger": Setup("liger", checkpointing=True, autocast=True),
    "peft-liger": Setup("liger"),
    "peft-compile": Setup("compile"),
    f"{PATCHED}-peft-trl": Setup("stepfuse", checkpointing=True, autocast=True),
    f"{PATCHED}-peft-trl-int8": Setup("stepfuse", "int8", checkpointing=True, autocast=True),
    f"{PATCHED}-peft": Setup("stepfuse"),
    f"{PATCHED}-peft-int8": Setup("stepfuse", "int8"),
    f"{TRAINER}-lora": Setup("stepfuse-train"),
    f"{TRAINER}-lora-int8": Setup("stepfuse-train", "int8"),
}
SETUPS = FULL_SETUPS | LORA_SETUPS
TRAINERS = tuple(name for name, setup in SETUPS.items() if setup.engine == TRAINER)


def engine_of(contender: str) -> str:
    """Also for the floor and the kernels' contenders, which have no set-up."""
    return SETUPS[contender].engine if contender in SETUPS else contender.partition("-")[0]
