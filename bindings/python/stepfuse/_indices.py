"""Refusing indices out of range on the CPU, where reading them waits for nothing.

These take NumPy arrays or tensors, whose dtype and shape the library has accepted.
"""

from typing import Any

from stepfuse.errors import InvalidArgumentError


class OutOfRangeError(InvalidArgumentError, IndexError):
    """A target, a token id or a position lies outside what it indexes."""


def check_indices(name: str, indices: Any, count: int, ignored: int | None = None) -> None:
    outside = (indices < 0) | (indices >= count)
    if ignored is not None:
        outside &= indices != ignored
    if len(strays := indices[outside]):
        raise OutOfRangeError(
            f"{name} holds {int(strays[0])}, which is out of bounds: expected 0 to {count - 1}"
        )


def check_targets(
    function: str, target: Any, vocab: int, ignore_index: int | None, max_kept_tokens: int | None
) -> None:
    ignore_index = -100 if ignore_index is None else ignore_index
    check_indices(f"stepfuse_{function}: target", target, vocab, ignore_index)
    if max_kept_tokens is None:
        return
    kept = int((target != ignore_index).sum())
    if 0 <= max_kept_tokens < kept:
        raise InvalidArgumentError(
            f"stepfuse_{function}: max_kept_tokens is {max_kept_tokens}, but {kept} are kept"
        )
