"""Taking values from a tuple, at positions that were worked out before."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

Picker = Callable[[tuple[Any, ...]], tuple[Any, ...]]


def picker(indices: Sequence[int]) -> Picker:
    """As `itemgetter`, but always giving a tuple."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1 or None) if indices else slice(0))
