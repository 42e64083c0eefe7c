"""Seeing what a call launches, from the library and from PyTorch."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stepfuse import abi
from stepfuse._operator import Operator

# PyTorch operators that launch a kernel, of the kinds that a binding might add by mistake.
_WORK = ("copy_", "fill_", "zero_", "mul", "mul_", "add", "add_", "sum", "cat")


@contextmanager
def library_calls():
    """Yields a list of (operator name, the fields set, workspace bytes), for each that ran."""
    calls, run = [], Operator.run

    def running(self, context, args, stream=0, workspace=0, size=0):
        run(self, context, args, stream, workspace, size)
        calls.append((self.name, _fields_set(self, args), size))

    with mock.patch.object(Operator, "run", running):
        yield calls


def _fields_set(operator, args):
    """Those that differ from their defaults."""
    struct, defaults = getattr(abi, f"stepfuse_{operator.name}_args"), operator.pack({})
    fields = {name: getattr(struct, name) for name, _ in struct._fields_}
    spans = {name: slice(f.offset, f.offset + f.size) for name, f in fields.items()}
    return {name for name, span in spans.items() if args[span] != defaults[span]}


def pytorch_work(function):
    """The copies, fills and arithmetic that PyTorch does in `function`, on the eager path."""
    with torch.autograd.profiler.profile() as profile:
        function()
    names = (event.name.removeprefix("aten::") for event in profile.function_events)
    return [name for name in names if name in _WORK]


class DispatchedCalls(TorchDispatchMode):
    """Collects the calls of torch.ops.stepfuse, which a mode sends through the dispatcher."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "stepfuse":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})
