"""Hugging Face folders, in and out."""

import copy
import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_model
from transformers import AutoConfig, AutoModelForCausalLM

from comparisons import assert_same_bits
from reference_model import add_tensors, altered_copy, load_export, weights_of
from trainer_cli import refusal, succeed, train, train_in_two_parts

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
COMPANIONS = [
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "generation_config.json",
]


def test_transformers_loads_the_export(solve, problem, device):
    run = solve(problem, device=device)
    model = load_export(run)
    assert weights_of(model).keys() == run.weights.keys() == weights_of(problem.model).keys()
    resumed = solve(problem, device=device, model=run.model_folder, steps=1)
    assert problem.loss(model, 0).item() == pytest.approx(resumed.losses[0], rel=1e-5)


def test_a_preset_exports_the_model_that_it_trained(tmp_path):
    text = bytes(range(33, 98))
    (tmp_path / "text").write_bytes(text)
    flags = {"model": "tiny", "device": "cpu", "data": tmp_path / "text", "seq_len": 64}
    run = train(steps=1, lr=0, **flags)

    model = AutoModelForCausalLM.from_pretrained(run.model_folder)
    tokens = torch.tensor([list(text)])
    assert model(tokens, labels=tokens).loss.item() == pytest.approx(run.losses[0], rel=1e-5)
    for name, weight in run.weights.items():
        if weight.dim() == 1:
            assert weight.eq(1).all(), name
        else:
            assert weight.std().item() == pytest.approx(0.02, rel=0.05), name


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_model_in_many_files_loads_exactly(untied, tmp_path, stored):
    model = copy.deepcopy(untied.model).to(stored)
    model.save_pretrained(tmp_path / "model", max_shard_size="200KB")
    shards = sorted((tmp_path / "model").glob("*.safetensors"))
    assert len(shards) > 2

    flags = {"model": tmp_path / "model", "device": "cpu", "seq_len": 8, "steps": 0}
    run = train(**flags)
    for name, weight in weights_of(model).items():
        assert torch.equal(run.weights[name], weight.float()), name

    shards[1].unlink()
    assert f"{shards[1]}: No such file" in refusal(**flags)


def test_a_tied_model_may_store_its_head_too(model_folder, tied):
    table = weights_of(tied.model)[EMBEDDING]
    flags = tied.flags | {"model": model_folder, "device": "cpu", "steps": 1}

    add_tensors(model_folder, {HEAD: table.clone()})
    run = train(**flags)
    assert run.grad_norms[0] == pytest.approx(tied.reference.grad_norms[0], rel=1e-5)
    assert HEAD not in run.weights

    add_tensors(model_folder, {HEAD: table + 1})
    assert f"{HEAD} differs from {EMBEDDING}" in refusal(**flags)


def test_a_tied_model_may_store_only_its_head(model_folder, tied):
    save_model(tied.model, str(model_folder / "model.safetensors"))
    assert EMBEDDING not in load_file(model_folder / "model.safetensors")
    run = train(model=model_folder, device="cpu", seq_len=8, steps=0)
    assert_same_bits(run.weights, weights_of(tied.model))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_metrics_never_overwrite_the_model(model_folder, name):
    flags = {"model": model_folder, "device": "cpu", "seq_len": 8, "steps": 0}
    assert f"would overwrite {model_folder / name}" in refusal(metrics=model_folder / name, **flags)
    succeed(**flags)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 128}, "has shape [264, 96], but config.json implies [264, 128]"),
        ({"num_hidden_layers": 3}, "model.layers.2.self_attn.q_proj.weight is missing"),
        ({"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight has no place"),
        ({"tie_word_embeddings": False}, f"{HEAD} is missing"),
        ({"vocab_size": 2**40}, "vocab_size is 1099511627776"),
        ({"attention_bias": True}, "attention_bias is true, which is not supported"),
    ],
)
def test_a_mismatched_config_is_refused(tied, tmp_path, change, message):
    assert message in refusal(model=altered_copy(tied, tmp_path / "model", **change))


def test_missing_and_damaged_files_are_named(model_folder):
    weights = model_folder / "model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-1000] + b"\r" + whole[-1000:])
    assert "is too long" in refusal(model=model_folder)
    weights.write_bytes(whole[:-1])
    assert "the file is truncated" in refusal(model=model_folder)
    weights.unlink()
    assert "holds neither model.safetensors nor" in refusal(model=model_folder)
    (model_folder / "config.json").unlink()
    assert "config.json: No such file" in refusal(model=model_folder)


@pytest.mark.parametrize(
    ("name", "mebibytes", "limit"),
    [("config.json", 90, "1.00 MiB"), ("tokenizer.json", 129, "128.00 MiB")],
)
def test_a_huge_file_is_refused_with_its_limit(model_folder, name, mebibytes, limit):
    path = model_folder / name
    path.touch()
    os.truncate(path, mebibytes * 2**20)
    message = refusal(model=path.parent)
    assert f"{path} is too large" in message
    assert limit in message


def test_a_run_is_replaced_only_on_request(tmp_path):
    flags = {"model": "tiny", "device": "cpu", "steps": 0, "output": tmp_path}
    weights = tmp_path / "model/model.safetensors"
    succeed(**flags)
    first = weights.read_bytes()

    assert "already holds a run" in refusal(seed=1, **flags)
    assert weights.read_bytes() == first

    for partial in ("model.stepfuse-partial", "model/.stepfuse-partial"):
        (tmp_path / partial).mkdir()
        (tmp_path / partial / "debris").touch()
    succeed(seed=1, overwrite=True, **flags)
    assert weights.read_bytes() != first
    left = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*"))
    assert left == ["model", "model/config.json", "model/model.safetensors"]


def test_a_gradient_that_is_not_finite_skips_its_update(untied, tmp_path, device):
    """Only the first of two batches looks up the row of NaN."""
    folder = altered_copy(untied, tmp_path / "model")
    table = weights_of(untied.model)[EMBEDDING].clone()
    table[ord("!")] = torch.nan
    add_tensors(folder, {EMBEDDING: table})
    (tmp_path / "both").write_text("!!!!abcde")
    (tmp_path / "second").write_text("abcde")
    flags = untied.flags | {"model": folder, "device": device, "seq_len": 4, "batch_size": 1}
    flags |= {"warmup_steps": 0, "min_lr_ratio": 1}

    run = train(**flags | {"data": tmp_path / "both", "steps": 2})
    assert "step 1: the gradient is not finite, so the update was skipped" in run.log
    assert [step["skipped"] for step in run.metrics] == [True, False]
    assert run.metrics[0]["loss"] is None

    unskipped = train(**flags | {"data": tmp_path / "second", "steps": 1})
    torch.testing.assert_close(run.weights, unskipped.weights, rtol=0, atol=0, equal_nan=True)
    assert "nothing was trained" in refusal(**flags | {"data": tmp_path / "both", "steps": 1})


@pytest.mark.parametrize("linked", [False, True], ids=["files", "links"])
def test_the_export_carries_the_tokenizer_and_generation_config(
    model_folder, tied, tmp_path, linked
):
    """In the hub's cache, each file is a relative link to a blob."""
    (model_folder / "additional_chat_templates").mkdir()
    for name in [*COMPANIONS, "README.md", "pytorch_model.bin"]:
        (model_folder / name).write_bytes(f"\ufeff{name}\r\n\0é".encode())
    if linked:
        (tmp_path / "blobs").mkdir()
        for index, path in enumerate([path for path in model_folder.rglob("*") if path.is_file()]):
            blob = path.rename(tmp_path / f"blobs/{index}")
            path.symlink_to(os.path.relpath(blob, path.parent))

    flags = tied.flags | {"model": model_folder, "device": "cpu", "seq_len": 8, "steps": 2}
    export = train_in_two_parts(1, **flags).model_folder
    files = {str(path.relative_to(export)) for path in export.rglob("*") if not path.is_dir()}
    assert files == {*COMPANIONS, "config.json", "model.safetensors"}
    for name in COMPANIONS:
        assert not (export / name).is_symlink()
        assert (export / name).read_bytes() == (model_folder / name).read_bytes()


@pytest.mark.parametrize("flag", ["data", "validation_data"])
def test_text_is_refused_for_a_model_with_a_tokenizer(model_folder, flag):
    (model_folder / "tokenizer.json").write_text("{}")
    Path("chats.jsonl").write_text('{"text": "a few words"}\n')
    assert "stepfuse-prepare" in refusal(model=model_folder, seq_len=8, **{flag: "chats.jsonl"})


def test_an_export_can_replace_its_own_source(tied, tmp_path):
    (altered_copy(tied, tmp_path / "base") / "tokenizer.json").write_text("{}")
    flags = tied.flags | {"device": "cpu", "steps": 1}
    first = train(tmp_path, **flags | {"model": tmp_path / "base"})
    second = train(tmp_path, overwrite=True, **flags | {"model": first.model_folder})
    assert second.losses[0] < first.losses[0]
    assert (second.model_folder / "tokenizer.json").read_text() == "{}"


@pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda text: "\ufeff" + text, id="byte-order-mark"),
        pytest.param(lambda text: text.replace("\n", "\r\n"), id="crlf"),
        pytest.param(lambda text: f"\n\n{text}\n\n".replace("  ", "\t"), id="blank-lines"),
        pytest.param(lambda text: text.replace("{", '{"note": "café",', 1), id="extra-key"),
    ],
)
def test_a_config_is_read_as_people_save_it(model_folder, solve, tied, save):
    config = model_folder / "config.json"
    config.write_bytes(save(json.dumps(json.loads(config.read_text()), indent=2)).encode())
    flags = {"device": "cpu", "seq_len": 16, "steps": 1}
    run = solve(tied, model=model_folder, **flags)
    assert run.losses == solve(tied, **flags).losses
    assert AutoConfig.from_pretrained(run.model_folder).head_dim == tied.model.config.head_dim


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\r\n"a": 1,\r\n}', "unexpected '}'"),
        ('{\n"a": 1\n"b": 2}', "unexpected string"),
        ('{\n"a": 1,\n"b": ', "unexpected end of input"),
    ],
)
def test_a_broken_config_gets_its_file_line_and_cause(tmp_path, text, cause):
    (tmp_path / "config.json").write_bytes(text.encode())
    message = refusal(model=tmp_path)
    assert str(tmp_path / "config.json") in message
    assert "line 3" in message
    assert cause in message
