"""A modulation lines up with x's first sizes, and broadcasting with its last. Where both fit, and
they differ, there is no telling which was meant."""

from collections.abc import Callable, Sequence

from stepfuse.errors import InvalidArgumentError


def refuse_ambiguous(
    name: str,
    sizes: Sequence[int],
    rows: Sequence[int],
    width_dims: int,
    holds: Callable[[bool], bool] = bool,
) -> None:
    """`sizes` is the modulation's shape, and `rows` is x's without the last `width_dims` sizes.

    `holds` decides whether two of x's sizes, which may be symbolic, are equal.
    """
    leading = len(sizes) - width_dims
    gap = len(rows) - leading
    if gap <= 0:
        return
    varying = [dim for dim in range(leading) if sizes[dim] != 1]
    if varying and all(sizes[d] == rows[d] and holds(rows[d] == rows[d + gap]) for d in varying):
        ones, width = [1] * gap, list(sizes[leading:])
        raise InvalidArgumentError(
            f"{name} has shape {list(sizes)}, which is ambiguous beside {[*rows, *width]}:"
            f" make it {[*sizes[:leading], *ones, *width]} for a row for each sample,"
            f" or expand it to {[*rows, *width]} to broadcast it"
        )
