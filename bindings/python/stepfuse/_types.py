"""The types in the public functions' signatures."""

from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

    # CuPy ships no types, so its arrays pass for these too.
    Array: TypeAlias = NDArray[Any]
    DType: TypeAlias = DTypeLike
    # A result that is None unless it was asked for. The caller knows which, and with `| None`
    # would have to prove it at every use.
    MaybeArray: TypeAlias = NDArray[Any] | Any
    # An optional output: True to allocate it, False to skip it, or the array to write.
    Output: TypeAlias = NDArray[Any] | bool
    # A number, or an array of one element that is read on the device when the operator runs.
    Scalar: TypeAlias = NDArray[Any] | float
else:
    # Importing NumPy takes longer than all of this package, so it waits for the first call.
    Array = DType = MaybeArray = Output = Scalar = Any

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh"]
Approximation: TypeAlias = Literal["none", "tanh"]
Reduction: TypeAlias = Literal["mean", "sum", "none"]
DivergenceReduction: TypeAlias = Literal["mean", "batchmean", "sum", "none"]
TokenReduction: TypeAlias = Literal["batchmean", "sum", "none"]
Rounding: TypeAlias = Literal["once", "llama"]
RopeStyle: TypeAlias = Literal["half", "interleaved"]
