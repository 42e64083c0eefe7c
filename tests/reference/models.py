"""What the tests of whole models share."""

from collections.abc import Sequence

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

Tensors = dict[str, torch.Tensor]


def seeded_model(model_type: str, **settings: object) -> PreTrainedModel:
    """By default it has two layers, and two query heads for each KV head."""
    torch.manual_seed(0)
    defaults = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **defaults | settings))


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_as_accurate(ours: Tensors, theirs: Tensors, exact: Tensors) -> None:
    """Each of our tensors may have twice the error of PyTorch's in the same precision."""
    for name, value in exact.items():
        assert relative_error(ours[name], value) <= 2 * relative_error(theirs[name], value), name


def decay_groups(weights: Sequence[torch.Tensor], weight_decay: float) -> list[dict[str, object]]:
    """An optimizer's parameter groups, in which only matrices decay."""
    return [
        {"params": [weight for weight in weights if weight.dim() == rank], "weight_decay": decay}
        for rank, decay in ((2, weight_decay), (1, 0.0))
    ]
