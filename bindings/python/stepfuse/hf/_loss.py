"""The forward method of a causal language model, with the head and the loss as one operator."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from stepfuse.hf import _operators
from stepfuse.hf._forwards import replaces
from stepfuse.hf._fusable import are_fusable, is_dense
from stepfuse.hf._output import OutputWithoutLogits
from stepfuse.hf._releases import CACHE_NAME, slice_logits_to_keep
from stepfuse.hf._stock import has_stock_loss
from stepfuse.torch._runtime.bypass import is_plain_linear


@replaces("ForCausalLM", "skip_logits")
def causal_lm_forward(
    self: Any,
    # transformers reads these names from the signature, to choose what it passes.
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    cache: Any = None,
    inputs_embeds: Tensor | None = None,
    labels: Tensor | None = None,
    use_cache: bool | None = None,
    logits_to_keep: int | Tensor = 0,
    *,
    past_key_values: Any = None,
    **kwargs: Any,
) -> Any:
    skip_logits = kwargs.pop("skip_logits", None)
    inputs = {
        "input_ids": input_ids,
        "attention_mask": attention_mask,
        "position_ids": position_ids,
        CACHE_NAME: past_key_values if cache is None else cache,
        "inputs_embeds": inputs_embeds,
        "use_cache": use_cache,
    }
    has_labels = labels is not None or kwargs.get("shift_labels") is not None
    if not (has_labels and has_stock_loss(self)):
        return type(self).forward(
            self, **inputs, labels=labels, logits_to_keep=logits_to_keep, **kwargs
        )

    return_dict = kwargs.pop("return_dict", None)
    return_dict = self.config.return_dict if return_dict is None else return_dict
    if skip_logits is None:
        # A plain tuple could not say why its logits are missing.
        skip_logits = self.training and return_dict
    body = self.model(**inputs, **kwargs, return_dict=True)
    hidden = body.last_hidden_state
    # Even a slice of everything would cost a copy of its gradient.
    if not isinstance(logits_to_keep, int) or logits_to_keep != 0:
        hidden = slice_logits_to_keep(hidden, logits_to_keep)

    loss, logits = _loss_and_logits(self, hidden, labels, kwargs, skip_logits)
    kind: Any = OutputWithoutLogits if logits is None else CausalLMOutputWithPast
    output = kind(
        loss=loss,
        logits=logits,
        hidden_states=body.hidden_states,
        attentions=body.attentions,
        **{CACHE_NAME: getattr(body, CACHE_NAME)},
    )
    if return_dict:
        return output
    return output.by_position() if logits is None else output.to_tuple()


def _loss_and_logits(
    model: Any, hidden: Tensor, labels: Any, options: dict[str, Any], skip_logits: bool
) -> tuple[Any, Any]:
    head, target = model.lm_head, options.get("shift_labels")
    # Given by the Trainer, so that micro-batches add up to the mean over a whole step.
    count = options.get("num_items_in_batch")
    fuses = _are_indices(labels if target is None else target) and _is_count(count)

    if fuses and skip_logits and is_plain_linear(head) and are_fusable(hidden, head.weight):
        fields = _loss_fields(labels, options, hidden.device)
        rows = hidden.flatten(0, -2)
        return _operators.linear_cross_entropy(rows, head.weight, head.bias, **fields), None
    logits = head(hidden)
    if fuses and are_fusable(logits):
        fields = _loss_fields(labels, options, logits.device)
        loss = _operators.cross_entropy(logits.flatten(0, -2), **fields)
        # Backward reads the logits, which a caller who wants them may change in place.
        return loss, logits.clone() if logits.requires_grad and not skip_logits else logits
    vocab_size = model.config.vocab_size
    return model.loss_function(logits, labels, vocab_size=vocab_size, **options), logits


def _are_indices(labels: Tensor) -> bool:
    return is_dense(labels) and labels.dtype in (torch.int64, torch.int32)


def _is_count(count: Any) -> bool:
    """Dividing by any other tensor would give the loss its shape, dtype or graph."""
    if not isinstance(count, Tensor):
        return True
    return (
        count.dim() == 0 and not count.requires_grad and (_are_indices(count) or are_fusable(count))
    )


def _loss_fields(labels: Any, options: dict[str, Any], device: torch.device) -> dict[str, Any]:
    ignore_index, count = options.get("ignore_index", -100), options.get("num_items_in_batch")
    target = options.get("shift_labels")
    if target is None:
        target = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    return {
        "target": target.to(device).flatten(),
        "ignore_index": ignore_index,
        "denominator": count.to(device) if isinstance(count, Tensor) else count,
    }
