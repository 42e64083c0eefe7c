"""Whether a fused operator may do a module's work without calling it.

Ask at each call: adapters, hooks and sharding can be added to a module at any time.
"""

from torch import nn


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def is_plain(module: nn.Module, *classes: type[nn.Module]) -> bool:
    """Whether a call runs the forward method of one of these classes, and nothing else."""
    return type(module) in classes and "forward" not in module.__dict__ and not has_hooks(module)


def is_plain_linear(head: nn.Module) -> bool:
    """Not an adapter, a quantised layer or a shard, whose weight is not the whole story."""
    return is_plain(head, nn.Linear) and type(head.weight) is nn.Parameter
