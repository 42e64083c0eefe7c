"""A patched model's lifetime, and its copies and replicas."""

import copy
import gc
import importlib
import weakref

import pytest
import torch
from accelerate.utils import compile_regions
from torch.nn.utils import parametrize

import stepfuse.hf
from hf_models import (
    assert_match,
    gradients_of,
    graph_of,
    make_batch,
    make_model,
    patched_twin,
    recorder,
    results,
    through_pickle,
)
from reference.models import relative_error


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def references(model):
    return [weakref.ref(each) for each in (*model.modules(), *model.parameters())]


@pytest.mark.parametrize("duplicate", [lambda m: m, copy.copy, copy.deepcopy, through_pickle])
@pytest.mark.parametrize("unpatch", [False, True])
def test_del_frees_the_weights_at_once(no_collector, duplicate, unpatch):
    model = duplicate(patched_twin(make_model()))
    results(model, make_batch())
    if unpatch:
        stepfuse.hf.unpatch(model)
    watched = references(model)
    del model
    assert not [each() for each in watched if each() is not None]


def test_a_forward_method_keeps_its_model_for_as_long_as_it_is_held(no_collector):
    model, ids = make_model(), make_batch()["input_ids"]
    twin = patched_twin(model).eval()
    forward, watched = twin.forward, references(twin)
    del twin
    assert relative_error(forward(ids, labels=ids).logits, model(ids).logits) < 1e-5
    del forward
    assert not [each() for each in watched if each() is not None]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_a_copy_is_patched_and_uses_its_own_weights(twin, duplicate):
    wanted, second = results(twin, make_batch()), duplicate(twin)
    for parameter in twin.parameters():
        parameter.data.zero_()
    assert graph_of(second) == graph_of(twin)
    assert_match(results(second, make_batch()), wanted, 0)
    stepfuse.hf.unpatch(second)
    assert graph_of(second) == graph_of(make_model())


def test_a_shallow_copy_uses_its_own_attributes(twin):
    second = copy.copy(twin)
    second.loss_function = lambda **_: 5
    assert second(**make_batch()).loss == 5 != twin(**make_batch()).loss
    assert graph_of(copy.copy(twin)) == graph_of(twin)


def test_a_copy_of_a_parametrized_norm_uses_its_own_weight():
    norm, x = patched_twin(make_model().model.norm), torch.randn(3, 48)
    parametrize.register_parametrization(norm, "weight", torch.nn.Tanh())
    wanted, second = norm(x), copy.deepcopy(norm)
    norm.parametrizations.weight.original.data.zero_()
    assert torch.equal(second(x), wanted)


def test_accelerates_regional_compilation_reaches_the_layers():
    model, graphs = make_model(), []
    compiled = compile_regions(patched_twin(model), backend=recorder(graphs))
    with torch.no_grad():
        logits = compiled(make_batch()["input_ids"], use_cache=False).logits
    assert relative_error(logits, model(make_batch()["input_ids"]).logits) < 1e-5
    assert sum("qk_norm_rope" in graph.code for graph in graphs) == 1


@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_replicas_use_their_own_weights(monkeypatch, family):
    """PyTorch's own `replicate`, with "devices" whose copies of the weights differ."""
    replication = importlib.import_module("torch.nn.parallel.replicate")
    monkeypatch.setattr(
        replication,
        "_broadcast_coalesced_reshape",
        lambda tensors, devices, detach: [[t * (0.5 + d) for t in tensors] for d in devices],
    )

    def through_replicas(model):
        replicas = replication.replicate(model, [0, 1])
        losses = torch.stack([replica(**make_batch()).loss for replica in replicas])
        return {"losses": losses, **gradients_of(losses.sum(), model)}, replicas[1]

    model = make_model(family, initializer_range=0.02)
    (got, replica), (wanted, _) = map(through_replicas, (patched_twin(model), model))
    assert_match(got, wanted)
    assert "rsqrtbackward0" not in graph_of(replica)


def test_data_parallel_trains_the_same(cuda):
    def through_data_parallel(model):
        parallel = torch.nn.DataParallel(model, device_ids=[0, 0])
        losses = parallel(**make_batch(cuda), use_cache=False).loss
        return {"losses": losses, **gradients_of(losses.sum(), model)}

    model = make_model(device=cuda)
    assert_match(through_data_parallel(patched_twin(model)), through_data_parallel(model))
