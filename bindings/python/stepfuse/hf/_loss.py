"""The forward methods of a language model and of its head, which bring them to the fused loss."""

import inspect
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING

from stepfuse.hf import _forwards
from stepfuse.hf._forwards import Patch, has_method, replacement, replacement_of_one_input
from stepfuse.hf._fusable import are_fusable, is_transformed
from stepfuse.hf._head import Head, Run
from stepfuse.hf._lazy import is_lazy, lazy
from stepfuse.hf._linear import fits_weight, premises_of_linear
from stepfuse.hf._logits import Logits
from stepfuse.hf._premises import Premises
from stepfuse.hf._probe import MismatchError
from stepfuse.torch._operators.loss_arguments import as_head
from stepfuse.torch._runtime import private
from stepfuse.torch._runtime.arguments import autocast
from stepfuse.torch._runtime.bypass import TORCH, calls_only_forward, is_stock


@dataclass
class _Request:
    """A head's plan. It defers its logits only during a run that has labels."""

    run: Run | None = None


def may_have_loss(module: nn.Module) -> bool:
    return (
        isinstance(module, PreTrainedModel)
        and "labels" in inspect.signature(type(module).forward).parameters
        and module.get_output_embeddings() is not None  # type: ignore[no-untyped-call]
    )


def recognize_model(model: Any) -> Patch:
    """Its own forward method runs, whatever that is."""
    premises_of_linear(model.get_output_embeddings())
    names = list(inspect.signature(type(model).forward).parameters)
    return Patch(model_forward, names.index("labels") - 1, Premises(type(model), []))


def prepare_loss(model: Any) -> None:
    if _forwards.is_patched(model):
        _patch_head(model)
    is_causal = LOSS_MAPPING.get(model.loss_type) is LOSS_MAPPING["ForCausalLM"]
    if is_causal and "_loss_function" not in vars(model):
        model.loss_function = causal_lm_loss


def _patch_head(model: Any) -> Any:
    """Returns it if it could be patched. Resizing the vocabulary makes a new one."""
    head = model.get_output_embeddings()
    if not (_forwards.is_patched(head) or is_compiling()) and _forwards.runs_its_class(head):
        try:
            _forwards.install(head, Patch(head_forward, _Request(), premises_of_linear(head)))
        except MismatchError:
            return None
    return head if has_method(head, head_forward) else None


def _has_stock_cross_entropy() -> bool:
    """PyTorch would run a replacement twice for a tensor subclass."""
    return is_stock(nn.functional.cross_entropy, TORCH, "cross_entropy")


def _model_forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    skip_logits, position = kwargs.pop("skip_logits", None), self._stepfuse.plan
    if (
        len(args) <= position
        and kwargs.get("labels") is None
        and kwargs.get("shift_labels") is not None
    ):
        kwargs["labels"] = kwargs["shift_labels"]  # or transformers would compute no loss
    labels = args[position] if len(args) > position else kwargs.get("labels")
    # Outside training, a compiled model's caller is likely to need a true tensor.
    defers = (self.training or not is_compiling()) if skip_logits is None else skip_logits
    head = _patch_head(self) if labels is not None and defers else None
    if head is None or not _has_stock_cross_entropy():
        return type(self).forward(self, *args, **kwargs)

    request, run = head._stepfuse.plan, Run(self._stepfuse.calls)
    unit = head if hasattr(head, "unshard") else self
    run.copies_weights = private.is_managed_by_fsdp(head) and not private.stays_unsharded(unit)
    request.run = run
    try:
        output = type(self).forward(self, *args, **kwargs)
    finally:
        request.run, run.is_over = None, True
    return _without_logits(output) if skip_logits else output


_model_forward.__qualname__ = "model_forward"
model_forward = replacement(_model_forward, own_options=("skip_logits",))


def _without_logits(output: Any) -> Any:
    if not isinstance(output, Mapping):
        return tuple(None if is_lazy(value) else value for value in output)
    for name in [name for name, value in output.items() if is_lazy(value)]:
        output[name] = None  # type: ignore[index]
    return output


@replacement_of_one_input
def head_forward(self: Any, hidden: Tensor) -> Any:
    run, weight, bias = self._stepfuse.plan.run, self.weight, self.bias
    if not (
        run is not None
        and run.is_current()
        and calls_only_forward(self, but_fsdp=True)
        and type(weight) is nn.Parameter
        and hidden.dim() > 1
        and fits_weight(hidden, weight, bias)
    ):
        return NotImplemented
    is_sharded = private.is_managed_by_fsdp(self)
    may_change = is_sharded or weight.requires_grad or (bias is not None and bias.requires_grad)
    if torch.is_grad_enabled():
        weight = weight.view_as(weight)  # if tied, this takes only the head's share of the gradient
    head = Head(run, autocast(hidden), as_head(weight), bias)
    if run.copies_weights:
        head.copy_weights()
    elif may_change and not is_compiling():
        head.outlive_training(is_sharded)
    return lazy(Logits(head))


def causal_lm_loss(logits: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers' loss, which needs no fp32 copy of logits that have been made."""
    is_ours = not (is_lazy(logits) or is_transformed() or private.is_intercepted())
    if is_ours and are_fusable(logits) and _has_stock_cross_entropy():
        logits = lazy(Logits(Head(Run(Counter()), logits)))
    theirs: Any = LOSS_MAPPING["ForCausalLM"]
    return theirs(logits, *args, **kwargs)
