"""Arithmetic on shapes that the array functions and PyTorch's share."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

from stepfuse._types import Array
from stepfuse.errors import InvalidArgumentError

ROTATED_RUN = 256


def shape_of(array: Array | None) -> tuple[int, ...]:
    """Lets a missing array get as far as the library, which names it."""
    return () if array is None else array.shape


def common_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    """What the shapes broadcast to. Where they clash the first wins, and the library objects."""
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)[::-1]


def halved(size: Sequence[int]) -> tuple[int, ...]:
    """`size` is a slice of one size, or of none where the rank is too low."""
    return (size[0] // 2,) if size else ()


def padded(size: Sequence[int]) -> tuple[int, ...]:
    """As `halved`, but up to whole runs of INT8's rotation."""
    return ((size[0] + ROTATED_RUN - 1) // ROTATED_RUN * ROTATED_RUN,) if size else ()


def convolved_length(length: int, kernel: int, stride: int, padding: int, dilation: int) -> int:
    """0 where the kernel does not fit, which the library refuses."""
    return max((length + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1, 0)


def refuse_ambiguous(
    name: str,
    sizes: Sequence[int],
    rows: Sequence[int],
    width_dims: int,
    holds: Callable[[bool], bool] = bool,
) -> None:
    """Refuses a modulation that fits both x's first sizes and, as in broadcasting, its last.

    `sizes` is the modulation's shape, and `rows` is x's without the last `width_dims` sizes.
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
