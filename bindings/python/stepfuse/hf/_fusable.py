"""Which calls and tensors the kernels can take."""

import torch
from torch import Tensor, nn

from stepfuse import abi
from stepfuse.torch._runtime.private import in_forward_ad, in_functorch, is_exporting

DTYPES = (torch.bfloat16, torch.float32, torch.float16)


def is_transformed() -> bool:
    """Whether this call is traced to run elsewhere, or is under a transform with no kernels."""
    return (
        is_exporting()
        or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        or in_functorch()
        or in_forward_ad()
    )


def is_dense(tensor: Tensor) -> bool:
    """An ordinary tensor, with elements, on a device that has kernels."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and (tensor.is_cuda or tensor.is_cpu)
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and tensor.numel() > 0
        and tensor.dim() <= abi.STEPFUSE_MAX_RANK
    )


def are_fusable(*values: Tensor) -> bool:
    for tensor in values:  # noqa: SIM110, since a generator would cost more than the checks
        if not (is_dense(tensor) and tensor.dtype in DTYPES):
            return False
    return True


def fits_factor(x: Tensor, factor: Tensor, promotes: bool) -> bool:
    """Whether a kernel, whose result has x's dtype, may take a weight or a table of this dtype.

    Where the module's own code `promotes` its result to the factor's dtype, autocast undoes that.
    """
    return factor.dtype == x.dtype or (
        factor.dtype == torch.float32 and (not promotes or torch.is_autocast_enabled(x.device.type))
    )
