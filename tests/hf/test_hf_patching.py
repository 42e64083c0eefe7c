"""What patch touches, what it reports, and undoing it."""

import functools
import inspect

import pytest
import torch
from accelerate import Accelerator
from accelerate.hooks import ModelHook, add_hook_to_module
from accelerate.state import AcceleratorState
from torch.nn.modules.module import register_module_forward_hook
from transformers.models.qwen3 import modeling_qwen3

import stepfuse.hf
from hf_families import tiny_model
from hf_models import (
    assert_match,
    assert_trains_alike,
    graph_of,
    make_batch,
    make_model,
    patched_twin,
    results,
    through_pickle,
)


def test_reports_what_it_replaced(model):
    report = stepfuse.hf.patch(model)
    assert str(report) == "stepfuse replaced 1 loss, 2 rope, 9 rms_norm, 2 swiglu"
    assert report.replaced["swiglu"] == ["model.layers.0.mlp", "model.layers.1.mlp"]
    assert stepfuse.hf.patch(model) == report


def test_reports_what_it_left():
    model = make_model(hidden_act="relu", num_hidden_layers=1)
    model.model.norm.forward = lambda x: 2 * x
    wanted = results(model, make_batch())
    report = stepfuse.hf.patch(model)
    assert report.skipped == {
        "model.layers.0.mlp": "it uses relu, so no sample can show what it computes",
        "model.norm": "something else has replaced its forward method",
    }
    assert "left model.norm: something else" in str(report)
    assert_match(results(model, make_batch()), wanted)


def test_reports_what_a_run_called(model, batch):
    report = stepfuse.hf.patch(model)
    model.model(batch["input_ids"])  # as a trainer with a head of its own does
    calls = "calls since, outside torch.compile: 0 loss, 2 rope, 9 rms_norm, 2 swiglu"
    assert str(report).splitlines()[1] == calls
    model(**batch).logits.argmax(-1)
    assert report.calls == {"loss": 1, "rope": 4, "rms_norm": 18, "swiglu": 4, "logits": 1}
    assert stepfuse.hf.patch(model).calls is report.calls


@pytest.mark.parametrize(
    ("family", "name", "reason"),
    [
        ("mixtral", "model.layers.0.mlp.experts", "experts stay as they are"),
        ("qwen3_5_text", "model.layers.0.linear_attn", "linear-attention layers stay as they are"),
        ("deepseek_v3", "model.layers.0.self_attn", "its apply_rotary_pos_emb_interleave"),
        ("opt", "model.decoder.layers.0.fc1", "INT8 is only for"),
    ],
)
def test_says_why_a_part_of_a_family_is_left(family, name, reason):
    assert reason in stepfuse.hf.patch(tiny_model(family), linear="int8").skipped[name]


def test_gives_one_line_to_each_reason():
    report = stepfuse.hf.patch(make_model(hidden_act="relu", num_hidden_layers=3))
    (line,) = str(report).splitlines()[1:]
    assert line.startswith("left model.layers.0.mlp and 2 more: it uses relu")


def test_leaves_the_random_numbers_and_hooks_alone(model):
    state, seen = torch.get_rng_state(), []
    with register_module_forward_hook(lambda module, *_: seen.append(module)):
        assert not stepfuse.hf.patch(model).skipped
    assert not seen
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu"),
    ],
)
def test_patches_alike_in_any_mode(model, mode):
    wanted = stepfuse.hf.patch(make_model())
    with mode():
        assert stepfuse.hf.patch(model) == wanted


def test_refuses_what_is_not_a_model():
    with pytest.raises(TypeError, match="is a str, expected a loaded model"):
        stepfuse.hf.patch("Qwen/Qwen3-8B")


def test_touches_no_other_model():
    other = make_model()
    before = graph_of(other)
    assert graph_of(patched_twin(other)) != before
    assert graph_of(other) == graph_of(make_model()) == before


def test_classes_and_the_models_signature_stay(model, twin):
    assert list(map(type, twin.modules())) == list(map(type, model.modules()))
    assert inspect.signature(twin.forward) == inspect.signature(model.forward)
    assert twin.forward.__self__ is twin
    assert twin.forward.__name__ == "forward"


def test_unpatch_leaves_no_trace(model, twin):
    stepfuse.hf.patch(twin)
    stepfuse.hf.unpatch(twin)
    stepfuse.hf.unpatch(twin)
    assert [vars(m).keys() for m in twin.modules()] == [vars(m).keys() for m in model.modules()]
    assert_trains_alike(twin, model, bound=0)


@pytest.mark.parametrize("hook_first", [False, True])
def test_works_under_accelerates_hooks(hook_first):
    model, calls = make_model(), []
    before, wanted = graph_of(model), results(model, make_batch())

    class Counter(ModelHook):
        def pre_forward(self, module, *args, **kwargs):
            calls.append(module)
            return args, kwargs

    if not hook_first:
        stepfuse.hf.patch(model)
    for module in model.modules():
        add_hook_to_module(module, Counter())
    assert not stepfuse.hf.patch(model).skipped
    assert_match(results(model, make_batch()), wanted)
    assert {model.lm_head, model.model.layers[0].self_attn.q_norm} <= set(calls)
    assert "rsqrtbackward0" not in graph_of(model)
    stepfuse.hf.unpatch(model)
    assert graph_of(model) == before


@pytest.fixture
def mixed_precision():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield Accelerator(cpu=True, mixed_precision="bf16")
    AcceleratorState._reset_state(reset_partial_state=True)


def test_unpatch_reaches_under_mixed_precision(mixed_precision):
    model, twin = mixed_precision.prepare(make_model(), patched_twin(make_model()))
    assert "nlllossbackward0" not in graph_of(twin)
    stepfuse.hf.unpatch(twin)
    assert graph_of(twin) == graph_of(model)


def test_works_once_mixed_precision_is_taken_off(mixed_precision):
    wanted = results(patched_twin(make_model()), make_batch())
    twin = mixed_precision.prepare(patched_twin(make_model()))
    twin = mixed_precision.unwrap_model(twin, keep_fp32_wrapper=False)
    assert_match(results(twin, make_batch()), wanted, 0)
    assert_match(results(through_pickle(twin), make_batch()), wanted)
    stepfuse.hf.unpatch(twin)
    assert graph_of(twin) == graph_of(make_model())


def test_leaves_what_another_tool_changed_for_every_model(monkeypatch):
    forward = modeling_qwen3.Qwen3MLP.forward
    doubled = functools.wraps(forward)(lambda self, x: 2 * forward(self, x))
    monkeypatch.setattr(modeling_qwen3.Qwen3MLP, "forward", doubled)
    monkeypatch.setattr(modeling_qwen3, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))
    model = make_model(num_hidden_layers=1)
    wanted = results(model, make_batch())
    assert stepfuse.hf.patch(model).skipped == {
        "model.layers.0.self_attn": "no kernel computes its apply_rotary_pos_emb",
        "model.layers.0.mlp": "it computes neither SwiGLU nor GeGLU",
    }
    assert_match(results(model, make_batch()), wanted)


def test_a_loaded_model_stays_patched_as_its_mode_changes(model, batch, tmp_path):
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    before = set(vars(loaded))
    report = stepfuse.hf.patch(loaded)
    loaded.train()(**batch)
    loaded.eval()(**batch)
    assert report.calls["rms_norm"] == 2 * 9
    stepfuse.hf.unpatch(loaded)
    assert set(vars(loaded)) == before


def test_save_pretrained_writes_the_same_files(model, tmp_path):
    patched_twin(model).save_pretrained(tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    ours, theirs = (
        {file.name: file.read_bytes() for file in (tmp_path / folder).iterdir()}
        for folder in ("ours", "theirs")
    )
    assert "model.safetensors" in ours
    assert ours == theirs
