"""bench/precision, on the CPU with a tiny model."""

import json
import sys

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from peers.run_file import RunFile
from precision import PRECISIONS, chart, fine_tune, gradient_error
from precision.common import relative_distance, run_command
from reference.models import relative_error, seeded_model

WORDS = 64


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    seeded_model("llama", vocab_size=WORDS, hidden_size=64, intermediate_size=128).save_pretrained(
        folder
    )
    tokenizer = Tokenizer(models.WordLevel({str(word): word for word in range(WORDS)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "squares"
    path.write_text(" ".join(str(index**2 % 61) for index in range(400)))
    return path


@pytest.fixture
def command(monkeypatch):
    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module.__name__, *map(str, arguments)])
        run_command(module.main)

    return run


@pytest.fixture
def errors(command, model, text, tmp_path):
    def measure(*flags):
        output = tmp_path / "errors.json"
        inputs = ["--models", model, "--texts", text, "--tokens", 64]
        command(gradient_error, *inputs, "--output", output, *flags)
        return json.loads(output.read_text())

    return measure


@pytest.fixture
def tune(command, model, text, tmp_path):
    def compare(*flags):
        output = tmp_path / "tuned.json"
        sizes = ["--steps", 8, "--seq-len", 32, "--held-out", 4, "--lr", 3e-3]
        places = ["--runs", tmp_path / "runs", "--output", output]
        command(fine_tune, "--model", model, "--text", text, *sizes, *places, *flags)
        return json.loads(output.read_text())

    return compare


def test_a_distance_takes_the_tensors_as_one_vector():
    exact = [torch.tensor([3.0]), torch.tensor([0.0, 4.0])]
    assert relative_distance([torch.tensor([3.0]), torch.tensor([1.0, 4.0])], exact) == 0.2


def test_a_widened_linear_layer_rounds_as_bf16_does():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(64, 32, bias=False).bfloat16(), torch.randn(16, 64).bfloat16()
    with gradient_error.WidenedLinear():
        widened = layer(x)
    assert widened.dtype == torch.bfloat16
    assert (widened == layer(x)).float().mean() > 0.99
    ours, plain = (torch.autograd.grad(y.square().sum(), layer.weight) for y in (widened, layer(x)))
    assert relative_error(*ours, *plain) < 2**-9


def test_both_engines_rank_the_precisions_alike(errors):
    rows = errors("--dtypes", "fp32")
    found = {(row["engine"], row["precision"]): row["error"] for row in rows}
    assert found["trainer", "unquantised"] < 1e-5
    for engine in gradient_error.ENGINES:
        assert 1e-3 < found[engine, "int8-backward"] < found[engine, "int8"] < found[engine, "fp8"]


def test_measuring_again_replaces_a_case_and_keeps_the_others(errors):
    first = errors("--engines", "pytorch", "--precisions", "fp8")
    assert errors("--engines", "pytorch", "--precisions", "fp8", "--dtypes", "fp32") == first[::-1]


def test_a_short_text_is_refused(errors):
    with pytest.raises(SystemExit, match="squares has 400 tokens, and 513 are needed"):
        errors("--tokens", 512)


def test_fine_tunes_learn_and_stay_nearer_than_another_seed(tune):
    results = tune()
    yardstick, *quantised = results["rows"]
    assert (yardstick["seed"], yardstick["reference_seed"]) == (1, 0)
    assert len(quantised) == 2 * (len(PRECISIONS) - 1)
    for row in quantised:
        assert row["held_out_loss"] < results["starting_loss"] - 0.1
        assert row["gap"] == pytest.approx(row["held_out_loss"] / row["reference_loss"] - 1)
        assert 0 < row["update_distance"] < yardstick["update_distance"]


def test_adapters_learn_on_either_base_and_stay_nearer_than_another_seed(tune, tmp_path):
    results = tune("--lora-rank", 4)
    assert len(list(tmp_path.glob("runs/*/adapter"))) == 4
    yardstick, *quantised = results["rows"]
    assert [(row["precision"], row["seed"]) for row in quantised] == [("int8", 0), ("int8", 1)]
    for row in quantised:
        assert row["held_out_loss"] < results["starting_loss"] - 0.1
        assert 0 < row["update_distance"] < yardstick["update_distance"]
    with pytest.raises(SystemExit, match="holds other settings"):
        tune("--lora-rank", 8)


def test_a_finished_fine_tune_is_reused_with_its_own_settings_only(tune):
    flags = ["--precisions", "fp8", "--seeds", 0]
    assert tune(*flags) == tune(*flags, "--trainer", "missing")
    with pytest.raises(SystemExit, match="holds other settings"):
        tune(*flags, "--lr", 1e-3)


def test_the_chart_takes_the_inputs_that_every_precision_has(command, tmp_path):
    step = {"operator": "step", "case": "step", "tokens": 4096, "layers": 36}
    steps = [step | {"contender": name, "ms": 60 / n} for n, name in enumerate(chart.METHODS, 1)]
    speeds, errors = tmp_path / "speeds.json", tmp_path / "errors.json"
    speeds.write_text(json.dumps({"options": {"model": "tiny"}, "machine": {}, "rows": steps}))
    case = {"model": "m", "text": "a", "tokens": 8, "device": "cpu", "dtype": "bf16"}
    rows = [
        case | {"engine": engine, "precision": precision, "error": n / 10}
        for n, (engine, precision) in enumerate(chart.METHODS.values(), 1)
    ]
    rows += [rows[2] | {"text": "b", "error": 9}, rows[2] | {"dtype": "fp32", "error": 9}]
    errors.write_text(json.dumps(rows))

    points = chart.points(RunFile(speeds), rows, 4096)
    assert [(p.speedup, *p.errors.values()) for p in points] == [(n, n / 10) for n in range(1, 6)]
    command(chart, speeds, errors, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit):
        command(chart, speeds, errors, tmp_path / "chart.png", "--tokens", 8192)
