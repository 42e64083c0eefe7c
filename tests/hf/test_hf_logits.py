"""Logits are made only when they are read, and are then the unpatched model's."""

import copy
import gc
import pickle
import weakref
from types import SimpleNamespace

import pytest
import torch
from accelerate.utils import convert_to_fp32
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import stepfuse
from hf_models import (
    VOCAB,
    assert_match,
    assert_trains_alike,
    calls_of,
    gradients_of,
    graph_of,
    make_batch,
    make_model,
    patched_twin,
)
from reference.models import relative_error
from stepfuse.hf import _operators


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x + x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def changed_in_place(logits):
    earlier, view = logits * 2, logits.view(-1, VOCAB)
    logits.div_(4)
    return earlier.flatten(0, 1) + view


READERS = {
    "itself": lambda logits: logits,
    "shifted": lambda logits: logits[..., :-1, :].contiguous().float().view(-1, VOCAB),
    "last": lambda logits: logits[:, -1],
    "arithmetic": lambda logits: 1 - 2 * torch.tanh(logits / 3) / logits.detach().std(),
    "in a list": lambda logits: torch.cat([logits, logits.softmax(dim=-1)]),
    "by keyword": lambda logits: torch.log_softmax(input=logits, dim=-1),
    "in place": changed_in_place,
    "function": lambda logits: Doubled.apply(logits),
    "function that clones": lambda logits: Reversed.apply(logits),
    "checkpoint": lambda logits: checkpoint(torch.sin, logits, use_reentrant=True),
    "checkpoint again": lambda logits: checkpoint(torch.sin, logits, use_reentrant=False),
    "stepfuse": lambda logits: stepfuse.torch.log_softmax(logits, -1),
    "as NumPy": lambda logits: torch.from_numpy(logits.detach().numpy()),
    "as a list": lambda logits: torch.tensor(logits.tolist()),
    "pickled": lambda logits: pickle.loads(pickle.dumps(logits.detach())),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_any_reader_gets_the_unpatched_values_and_gradients(model, twin, batch, read):
    def through(each):
        output = each(**batch)
        values = read(output.logits)
        (output.loss + values.square().mean()).backward()
        return {"values": values.detach(), **{n: p.grad for n, p in each.named_parameters()}}

    assert_match(through(twin), through(model))
    assert calls_of(twin)["logits"] == 1


@pytest.mark.parametrize("training", [False, True])
def test_a_step_makes_none_and_neither_does_asking_their_shape(twin, batch, training):
    output = twin.train(training)(**batch)
    logits = output.logits
    assert isinstance(logits, torch.Tensor)
    assert (logits.shape, logits.dtype, len(logits)) == ((2, 19, VOCAB), torch.float32, 2)
    assert output[1] is output["logits"] is logits
    del output, logits
    twin(**batch).loss.backward()
    assert (calls_of(twin)["loss"], calls_of(twin)["logits"]) == (2, 0)


@pytest.mark.parametrize("off", [torch.no_grad, torch.inference_mode])
def test_they_keep_their_graph_if_first_read_without_gradients(model, twin, batch, off):
    def through(each):
        logits = each(**batch).logits
        with off():
            assert not logits.float().exp().requires_grad
        return gradients_of(logits.sum(), each)

    assert_match(through(twin), through(model))


@pytest.mark.parametrize("trained", ["weight", "bias"])
@pytest.mark.parametrize("held", ["this step's", "an evaluation's"])
def test_they_can_be_read_after_an_update(model, batch, trained, held):
    model.lm_head = nn.Linear(48, VOCAB).requires_grad_(False)
    getattr(model.lm_head, trained).requires_grad_()
    twin = patched_twin(model)
    with torch.no_grad():
        evaluation = twin(**batch)
    output = twin(**batch)
    output.loss.backward()
    assert calls_of(twin)["logits"] == 0
    torch.optim.SGD(twin.parameters(), lr=1).step()
    logits = (output if held == "this step's" else evaluation).logits
    assert relative_error(logits, model(**batch).logits) < 1e-5


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.data.mul_(2),
        lambda w: w.data[7, 3].add_(0.1),
        lambda w: w.detach()[:, 1:].zero_(),
    ],
)
def test_they_are_refused_if_the_head_has_changed_some_other_way(twin, batch, change, gradients):
    with torch.set_grad_enabled(gradients):
        output = twin(**batch)
    change(twin.lm_head.weight)
    with pytest.raises(stepfuse.UnsupportedError, match=r"changed since.*skip_logits=False"):
        output.logits.float().sum()


def test_their_gradient_is_refused_unless_they_were_asked_for(twin, batch):
    with pytest.raises(stepfuse.UnsupportedError, match=r"no gradient.*skip_logits=False"):
        twin(**batch).logits.retain_grad()
    output = twin(**batch)
    with pytest.raises(stepfuse.UnsupportedError, match="no gradient"):
        torch.autograd.grad(output.loss + output.logits.sum(), output.logits)
    output = twin(**batch, skip_logits=False)
    assert type(output.logits) is torch.Tensor
    output.logits.retain_grad()
    output.loss.backward()
    assert output.logits.grad.abs().sum() > 0


def test_a_function_is_refused_logits_that_were_changed_in_place(twin, batch):
    logits = twin(**batch).logits
    logits.add_(torch.ones(VOCAB, requires_grad=True))
    with pytest.raises(stepfuse.UnsupportedError, match="changed in place"):
        Doubled.apply(logits).sum().backward()


def test_a_head_inside_a_checkpoint_makes_them(model, batch, monkeypatch):
    def forward(self, input_ids, labels, **_):
        def loss(hidden):
            return nn.functional.cross_entropy(
                self.lm_head(hidden).view(-1, VOCAB), labels.view(-1)
            )

        return SimpleNamespace(loss=checkpoint(loss, self.model(input_ids)[0], use_reentrant=False))

    monkeypatch.setattr(type(model), "forward", forward)
    assert_trains_alike(patched_twin(model), model, batch)


def test_shifted_labels_alone_give_the_loss(model, twin, batch):
    ids, labels = batch["input_ids"], batch["labels"]
    wanted = model(ids, labels=labels, shift_labels=labels).loss
    assert relative_error(twin(ids, shift_labels=labels).loss, wanted) < 1e-6


def test_skipping_them_outright_leaves_none_in_their_place(model, twin, batch):
    output = twin(**batch, skip_logits=True)
    assert output.logits is output[1] is None
    loss, logits, *_ = twin(**batch, return_dict=False, skip_logits=True)
    assert logits is None
    assert relative_error(loss, model(**batch).loss) < 1e-6


def test_the_output_frees_the_hidden_states_at_once(twin, batch):
    seen = []
    twin.model.norm.register_forward_hook(lambda _, x, y: seen.append(weakref.ref(y)))
    gc.disable()
    try:
        twin(**batch).loss.backward()
        assert seen[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "rebuild",
    [convert_to_fp32, copy.copy, lambda output: tree_map(lambda value: value, output)],
    ids=["Accelerate", "copy", "pytree"],
)
def test_rebuilding_the_output_makes_none(model, twin, batch, rebuild):
    with torch.autocast("cpu", torch.bfloat16):
        output, wanted = rebuild(twin(**batch)), rebuild(model(**batch))
    assert calls_of(twin)["logits"] == 0
    assert_match({"logits": output.logits}, {"logits": wanted.logits}, 0.05)


@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph"])
def test_ddp_makes_none(model, twin, batch, option):
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        parallel = DistributedDataParallel(twin, **{option: True})
        parallel(**batch).loss.backward()
        assert calls_of(twin)["logits"] == 0
        assert relative_error(parallel(**batch).logits, model(**batch).logits) < 1e-5
    finally:
        distributed.destroy_process_group()


def test_compiled_code_reads_them_or_returns_them_unmade():
    model, batch = make_model("gemma2", num_hidden_layers=1), make_batch() | {"use_cache": False}
    twin, wanted = patched_twin(model), model(**batch)

    def step(batch):
        return twin(**batch), twin(**batch).logits[:, -1].argmax(-1)

    torch.compiler.reset()
    output, last = torch.compile(step, fullgraph=True, backend="aot_eager")(batch)
    assert torch.equal(last, wanted.logits[:, -1].argmax(-1))
    assert relative_error(output.loss, wanted.loss) < 1e-6
    assert torch.equal(output.logits != 0, wanted.logits != 0)
    assert relative_error(output.logits[..., 1:, :].exp(), wanted.logits[:, 1:].exp()) < 1e-5


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma2", {"final_logit_softcapping": 0.7}),
        ("granite", {"logits_scaling": 3.0}),
        ("cohere", {"logit_scale": 0.3}),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 1.0}),
    ],
)
def test_caps_scales_and_router_losses_stay_fused(device, family, changes):
    model = make_model(family, device, pad_token_id=0, bos_token_id=1, **changes)
    twin = patched_twin(model)
    assert_trains_alike(twin, model, make_batch(device))
    assert (calls_of(twin)["loss"], calls_of(twin)["logits"]) == (1, 0)


def test_a_loss_in_the_style_of_remote_code_is_fused(model, twin, batch):
    def loss_function(logits, labels, **_):
        shifted = (logits.float() * 0.5)[..., :-1, :].contiguous()
        return nn.CrossEntropyLoss()(shifted.view(-1, VOCAB), labels[..., 1:].reshape(-1))

    model.loss_function = twin.loss_function = loss_function
    assert_trains_alike(twin, model, batch)
    assert (calls_of(twin)["loss"], calls_of(twin)["logits"]) == (1, 0)


def test_a_head_that_must_be_called_still_gets_the_fused_cross_entropy(twin):
    twin.lm_head.register_forward_hook(lambda *_: None)
    assert "stepfusecrossentropyforwardbackward" in graph_of(twin)


def test_only_the_kept_tokens_go_through_the_head(twin, batch, monkeypatch):
    bounds, fused = [], _operators.fused.linear_cross_entropy
    monkeypatch.setattr(
        _operators.fused,
        "linear_cross_entropy",
        lambda *args, **options: (
            bounds.append(options["max_kept_tokens"]) or fused(*args, **options)
        ),
    )
    twin(**batch)
    assert bounds == [(batch["labels"][:, 1:] != -100).sum()]


def test_a_batch_with_no_kept_token_has_no_loss_or_gradient(twin, batch):
    loss = twin(**batch | {"labels": torch.full((2, 19), -100)}).loss
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients_of(loss, twin).values())
