"""The forward method of a causal language model, with the head and the loss as one operator."""

from typing import Any

from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast

import stepfuse.torch as fused
from stepfuse.hf._forwards import is_patched
from stepfuse.hf._releases import CACHE_NAME, slice_logits_to_keep
from stepfuse.torch._bypass import is_plain_linear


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
    kwargs |= {
        "input_ids": input_ids,
        "attention_mask": attention_mask,
        "position_ids": position_ids,
        CACHE_NAME: past_key_values if cache is None else cache,
        "inputs_embeds": inputs_embeds,
        "use_cache": use_cache,
    }
    has_labels = labels is not None or kwargs.get("shift_labels") is not None
    if not (has_labels and is_patched(self) and self.loss_function is ForCausalLMLoss):
        return type(self).forward(self, labels=labels, logits_to_keep=logits_to_keep, **kwargs)

    return_dict = kwargs.pop("return_dict", None)
    body = self.model(**kwargs, return_dict=True)
    hidden = body.last_hidden_state
    # Even a slice of everything would cost a copy of its gradient.
    if isinstance(logits_to_keep, Tensor) or logits_to_keep > 0:
        hidden = slice_logits_to_keep(hidden, logits_to_keep)

    skip_logits = self.training if skip_logits is None else skip_logits
    logits = None if skip_logits and is_plain_linear(self.lm_head) else self.lm_head(hidden)
    output = CausalLMOutputWithPast(
        loss=_loss(self.lm_head, hidden, logits, labels, kwargs),
        logits=logits,
        hidden_states=body.hidden_states,
        attentions=body.attentions,
        **{CACHE_NAME: getattr(body, CACHE_NAME)},
    )
    return (
        output
        if (self.config.return_dict if return_dict is None else return_dict)
        else output.to_tuple()
    )


# Accelerate binds this function to the model, and pickle finds a bound method by its name.
causal_lm_forward.__name__ = "forward"


def _loss(
    head: Any, hidden: Tensor, logits: Tensor | None, labels: Any, options: dict[str, Any]
) -> Any:
    device = hidden.device if logits is None else logits.device
    ignore_index = options.get("ignore_index", -100)
    target = options.get("shift_labels")
    if target is None:
        target = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    # Given by the Trainer, so that micro-batches add up to the mean over a whole step.
    denominator = options.get("num_items_in_batch")
    if isinstance(denominator, Tensor):
        denominator = denominator.to(device)
    shared = {
        "target": target.to(device).flatten(),
        "ignore_index": ignore_index,
        "denominator": denominator,
    }
    if logits is None:
        return fused.linear_cross_entropy(
            hidden.flatten(0, -2), head.weight, linear_bias=head.bias, **shared
        )
    return fused.cross_entropy(logits.flatten(0, -2), **shared)
