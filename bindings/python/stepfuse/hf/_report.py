"""Saying what was patched, what was not, and what has run since."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    """What `patch` did. Modules go by their names in `model.named_modules()`."""

    replaced: dict[str, list[str]] = field(default_factory=dict)
    """For each of `patch`'s options, the modules that now use stepfuse."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The modules that were left as they were, each with the reason."""
    calls: Counter[str] = field(default_factory=Counter, compare=False)
    """For each option, how often a kernel has since done a module's work, outside torch.compile.

    It also counts as "logits" each time that logits were made after all.
    """

    def __str__(self) -> str:
        counts = ", ".join(f"{len(names)} {part}" for part, names in self.replaced.items())
        lines = [f"stepfuse replaced {counts or 'nothing'}"]
        by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            by_reason[reason].append(name or "the model")
        for reason, (first, *others) in by_reason.items():
            lines.append(f"left {first}{f' and {len(others)} more' if others else ''}: {reason}")
        if self.calls:
            parts = dict.fromkeys([*self.replaced, *self.calls])
            counts = ", ".join(f"{self.calls[part]} {part}" for part in parts)
            lines.append(f"calls since, outside torch.compile: {counts}")
        return "\n".join(lines)
