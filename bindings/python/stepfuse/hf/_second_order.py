"""Backward passes that the kernels cannot make: differentiable ones, and batched ones.

That is not known until backward runs. PyTorch then differentiates a formula for the operator, from
the tensors that the kernel would have read, so an ordinary step keeps nothing more.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from stepfuse.torch._runtime.autograd import AnyOp, Gradients
from stepfuse.torch._runtime.private import in_functorch, is_batched, replace_backward

# Takes an operator's tensors by name, and gives its first results.
Formula = Callable[..., Sequence[Tensor]]


def needs_formula(*upstream: Tensor | None) -> bool:
    return (
        torch.is_grad_enabled()
        or in_functorch()
        or any(g is not None and is_batched(g) for g in upstream)
    )


def differentiate(
    formula: Formula, tensors: dict[str, Any], wanted: Sequence[str], upstream: Gradients
) -> dict[str, Tensor | None]:
    """The gradients of the `wanted` tensors."""
    create_graph = torch.is_grad_enabled()
    device = tensors[wanted[0]].device.type
    with torch.enable_grad(), torch.autocast(device, enabled=False):
        # An alias takes only the direct gradient, where one input leads to another: a tied head.
        aliases = {name: tensors[name].view_as(tensors[name]) for name in wanted}
        results = formula(**tensors | aliases)
        used = [i for i, y in enumerate(results) if upstream[i] is not None and y.requires_grad]
        gradients = torch.autograd.grad(
            [results[i] for i in used],
            list(aliases.values()),
            [upstream[i] for i in used],
            create_graph=create_graph,
            allow_unused=True,
        )
    return dict(zip(wanted, gradients, strict=True))


def back_with(formula: Formula, operator: AnyOp, result: Tensor) -> None:
    """Gives the eager call of `operator` that made `result` this formula to fall back on."""
    if not torch.compiler.is_compiling():
        node: Any = result.grad_fn
        if type(node).__name__ == f"stepfuse_{operator.name}Backward":
            # Taking over this node's backward spares the time and memory of a second node.
            node.formula, node.operator = formula, operator
            replace_backward(node, _KernelOrFormula)


class _KernelOrFormula(torch.autograd.Function):
    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Gradients:
        operator: AnyOp = ctx.operator
        if not needs_formula(*upstream) or all(g is None for g in upstream):
            return operator.backward(ctx, *upstream)
        saved = ctx.plan.pick_tensors((*operator.inputs, *operator.outputs, None))
        tensors = dict(zip(saved, ctx.saved_tensors, strict=False))
        wanted = list(compress(operator.inputs, ctx.needs_input_grad))
        # An operator keeps no input that it is linear in, as any value has the same gradient.
        for name, gradient in zip(operator.inputs, upstream, strict=False):
            if name not in tensors and operator.inputs[name] == "Tensor":
                tensors[name] = _any_input(gradient, upstream)
        gradients = differentiate(ctx.formula, tensors, wanted, upstream)
        return tuple(gradients.get(name) for name in operator.inputs)


def _any_input(gradient: Tensor | None, upstream: Gradients) -> Tensor:
    like = next(g for g in (gradient, *upstream) if g is not None)
    return torch.zeros(like.shape, dtype=like.dtype, device=like.device, requires_grad=True)
