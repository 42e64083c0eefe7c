"""The operators and shapes that are compared, which tests/reference declares."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from reference import BENCHMARKS


@dataclass(frozen=True)
class Case:
    operator: str
    shape: tuple[int, ...]
    memory_limit_gib: float | None = None
    long: bool = False

    @property
    def name(self) -> str:
        return f"{self.operator} {'x'.join(map(str, self.shape))}"

    @property
    def call(self) -> Any:
        """The operator with its arguments at this shape."""
        return BENCHMARKS[self.operator].case(*self.shape)


def _cases(chosen: Callable[[Any], bool]) -> tuple[Case, ...]:
    benchmarks = filter(chosen, BENCHMARKS.values())
    return tuple(Case(each.name, shape) for each in benchmarks for shape in each.shapes)


HEADLINE = _cases(lambda each: each.headline and not each.gemm_bound)
LINEAR_LOSSES = _cases(lambda each: each.headline and each.gemm_bound)
FURTHER = _cases(lambda each: not each.headline)
GEMM_BOUND = [name for name, each in BENCHMARKS.items() if each.gemm_bound]
OPERATOR_SETS = {
    name: list(dict.fromkeys(case.operator for case in cases))
    for name, cases in (("headline", HEADLINE + LINEAR_LOSSES), ("further", FURTHER))
}


def shrunk(case: Case) -> Case:
    """Small enough to try on a CPU."""
    shape = tuple(size if size <= 128 else size // 512 * 4 for size in case.shape)
    if case.operator == "group_norm":
        shape = (2, 64, 16)
    elif case.operator.startswith("conv_rot"):
        shape = (shape[0], case.shape[1] // 7)  # still a multiple of 256
    return replace(case, shape=shape)
