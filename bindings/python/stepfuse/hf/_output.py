"""What a model returns when its logits were never made."""

from dataclasses import fields
from typing import Any

from transformers.modeling_outputs import CausalLMOutputWithPast

from stepfuse.errors import UnsupportedError


class OutputWithoutLogits(CausalLMOutputWithPast):
    """Keeps the logits' position, which transformers would give to the next field that is set.

    It has no state of its own, since Accelerate, DDP and DataParallel rebuild it from its items.
    """

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return super().__getitem__(key)  # type: ignore[no-untyped-call]
        found = self.by_position()[key]
        if any(value is None for value in (found if isinstance(key, slice) else (found,))):
            raise UnsupportedError(
                "stepfuse's fused loss did not make the logits: call the model with"
                " skip_logits=False to get them, or read the other outputs by name"
            )
        return found

    def to_tuple(self) -> Any:
        return self[:]

    def by_position(self) -> tuple[Any, ...]:
        """The unpatched model's tuple, with None for the logits."""
        names = [field.name for field in fields(self)]
        return tuple(getattr(self, name) for name in names if name == "logits" or name in self)
