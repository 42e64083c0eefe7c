"""Nothing takes the position of logits that were skipped."""

import copy
import pickle

import pytest
import torch
from accelerate.utils import convert_to_fp32
from torch import distributed
from torch.nn.parallel import DistributedDataParallel, gather
from torch.utils._pytree import tree_map

import stepfuse
from hf_models import make_batch, make_model, patched_twin
from reference.models import relative_error


def assert_keeps_the_position(output):
    assert output.logits is None
    assert output[0] is output["loss"] is output[:1][0] is output.loss
    for read in (lambda: output[1], lambda: output[:2], lambda: output[1:], output.to_tuple):
        with pytest.raises(stepfuse.Error, match="skip_logits=False"):
            read()


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("hidden", [False, True])
def test_other_outputs_are_where_they_are_unpatched(model, use_cache, hidden):
    batch = make_batch() | {"use_cache": use_cache, "output_hidden_states": hidden}
    twin, wanted = patched_twin(model), model(**batch)
    output = twin(**batch)
    assert isinstance(output, type(wanted))
    assert_keeps_the_position(output)
    kinds = [type(value) for value in wanted[2:]]
    assert [type(value) for value in output[2:]] == kinds
    with pytest.raises(stepfuse.Error, match="skip_logits=False"):
        output[1 - len(wanted)]

    loss, logits, *rest = twin(**batch, return_dict=False, skip_logits=True)
    assert relative_error(loss, wanted.loss) < 1e-6
    assert logits is None
    assert [type(value) for value in rest] == kinds
    assert relative_error(twin(**batch, skip_logits=False)[1], wanted[1]) < 1e-5


@pytest.mark.parametrize(
    "rebuild",
    [
        convert_to_fp32,
        copy.copy,
        lambda output: pickle.loads(pickle.dumps(output)),
        lambda output: tree_map(lambda value: value, output),
        lambda output: gather([output, output], "cpu"),
    ],
    ids=["Accelerate", "copy", "pickle", "pytree", "DataParallel"],
)
def test_a_rebuilt_output_keeps_the_position(rebuild, monkeypatch):
    # The real one takes only GPU tensors.
    monkeypatch.setattr("torch.nn.parallel._functions.Gather.apply", lambda *values: values[-1])
    with torch.no_grad():
        twin = patched_twin(make_model())
        output = twin(**make_batch(), use_cache=False, output_hidden_states=True)
    assert_keeps_the_position(rebuild(output))


@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph"])
def test_ddp_keeps_the_position(option):
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model = DistributedDataParallel(patched_twin(make_model()), **{option: True})
        output = model(**make_batch())
        assert_keeps_the_position(output)
        output[0].backward()
    finally:
        distributed.destroy_process_group()


def test_compiled_code_reads_and_returns_the_output():
    twin = patched_twin(make_model(num_hidden_layers=1))

    def step(batch):
        output = twin(**batch, use_cache=False, output_hidden_states=True)
        return output, output[0], output["loss"], output[2]

    step(make_batch())  # transformers installs its hooks under a lock, which cannot be traced
    torch.compiler.reset()
    output, first, loss, hidden = torch.compile(step, fullgraph=True, backend="eager")(make_batch())
    assert_keeps_the_position(output)
    assert first == loss == output.loss
    assert torch.equal(hidden[-1], output.hidden_states[-1])


def test_logits_that_are_set_later_take_their_position():
    output, logits = patched_twin(make_model())(**make_batch()), torch.zeros(1)
    output.logits = logits
    assert output[1] is output.to_tuple()[1] is logits
