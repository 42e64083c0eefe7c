"""Inputs that would train without complaint, and give another model than was meant."""

import json
import re
import shutil
import struct
import zlib
from pathlib import Path

import pytest
from transformers import GenerationConfig

from documents import Document, random_documents, write_documents
from reference_model import add_tensors, altered_copy, random_model, weights_of
from saved_state import checkpoint, read_manifest, rewrite_manifest
from trainer_cli import SMALL, refusal, succeed, summary_row

END_OF_TEXT, END_OF_TURN, TOOL = 0, 2, 3
TOKENIZER = {
    "model": {"vocab": {"é": 4, "b": 5}},
    "added_tokens": [
        {"id": id_, "content": f"<{id_}>", "special": True}
        for id_ in (END_OF_TEXT, END_OF_TURN, TOOL)
    ],
}


def chats(count, length=47, end=END_OF_TURN):
    trained = [place >= length - 9 for place in range(length)]
    return [
        Document([*document.ids[:-1], end], trained)
        for document in random_documents([length] * count, vocab=256)
    ]


def with_tokenizer(problem, folder, tokenizer=TOKENIZER):
    altered_copy(problem, folder, eos_token_id=END_OF_TEXT)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def prepared_for(model, path, with_vocabulary=True):
    """Chats, under a header that names the model's tokenizer as docs/token-files.md says."""
    stored = (model / "tokenizer.json").read_bytes()
    tokenizer = json.loads(stored)
    tokens = {id_: text for text, id_ in tokenizer["model"]["vocab"].items()}
    tokens |= {added["id"]: added["content"] for added in tokenizer["added_tokens"]}
    encoded = [(id_, text.encode()) for id_, text in sorted(tokens.items())]
    listed = b"".join(struct.pack("<II", id_, len(text)) + text for id_, text in encoded)
    with write_documents(path, chats(3)).open("r+b") as file:
        file.seek(40)
        file.write(struct.pack("<II", zlib.crc32(stored), with_vocabulary * zlib.crc32(listed)))
    return path


def with_one_weight_changed(problem, folder):
    name = "model.layers.1.mlp.up_proj.weight"
    weight = weights_of(problem.model)[name].clone()
    weight[77, 7] += 1
    add_tensors(altered_copy(problem, folder), {name: weight})
    return folder


def test_a_folder_wins_over_the_preset_of_its_name(tied):
    altered_copy(tied, Path("qwen3-0.6b"))
    log = succeed(model="qwen3-0.6b", device="cpu", dry_run=True)
    assert summary_row(log, "model").endswith("vocabulary 264 (tied), pretrained weights")
    assert "warm-up to 2e-05" in summary_row(log, "schedule")


def test_a_preset_never_stands_in_for_a_folder(tied):
    Path("qwen3-4b").mkdir()
    assert "a folder here, which has no config.json" in refusal(model="qwen3-4b", dry_run=True)
    altered_copy(tied, Path("Qwen3-0.6B"))
    assert "write --model Qwen3-0.6B" in refusal(model="qwen3-0.6b", dry_run=True)
    assert "hf download" in refusal(model="Qwen/Qwen3-0.6B")


def test_a_presets_own_run_may_have_its_name():
    for output in ("tiny", "tiny/first"):
        succeed(output=output, steps=1, **SMALL)
        succeed(output=output, steps=2, resume=True, **SMALL)
    assert "is both a preset" in refusal(output="next", **SMALL)


def test_chats_are_not_trained_into_a_presets_random_weights(tied):
    data = prepared_for(with_tokenizer(tied, Path("base")), Path("chats.tokens"))
    Path("chats.jsonl").write_text('{"text": "a few words"}\n')
    for file in (data, "chats.jsonl"):
        assert "is a preset with random weights" in refusal(model="qwen3-0.6b", data=file)


def test_a_folder_is_not_trained_on_noise_and_saved(tied):
    flags = SMALL | {"model": tied.flags["model"]}
    assert "--data is missing" in refusal(output="run", **flags)
    assert not Path("run").exists()
    succeed(output="run", steps=0, **flags)
    succeed(steps=1, **flags)


def test_a_folder_with_an_adapter_is_not_trained_without_it(tied):
    (altered_copy(tied, Path("base")) / "adapter_config.json").write_text("{}")
    assert "PEFT adapter" in refusal(model="base")


@pytest.mark.parametrize(
    ("count", "flags", "steps", "epochs"),
    [
        (40, {}, (30, 60), (3, 3)),
        (40, {"seq_len": 2048}, (10, 10), (10, 10)),
        (40, {"grad_accum": 8}, (30, 30), (3, 10)),
        (40, {"epochs": 1}, (30, 40), (1, 1)),
        (2, {}, (10, 30), (3, 10)),
        (4000, {}, (270, 285), (3, 3)),
    ],
)
def test_the_length_follows_the_data(tied, count, flags, steps, epochs):
    data = write_documents(Path("chats.tokens"), chats(count))
    log = succeed(model=tied.flags["model"], data=data, device="cpu", dry_run=True, **flags)
    pattern = r"(\d+) steps: (\d+) of warm-up .*; ([\d.]+) epochs?"
    ((taken, warm_up, passes),) = re.findall(pattern, summary_row(log, "schedule"))
    assert steps[0] <= int(taken) <= steps[1]
    assert int(warm_up) == int(taken) // 10 >= 1
    assert epochs[0] <= float(passes) <= epochs[1]


def test_a_resume_keeps_the_length_that_followed_the_data(tied):
    data = write_documents(Path("chats.tokens"), chats(40))
    flags = {"model": tied.flags["model"], "data": data, "device": "cpu", "output": "run"}
    first = succeed(stop_after=1, **flags)
    second = succeed(resume=True, dry_run=True, **flags)
    for row in ("batch", "schedule"):
        assert summary_row(second, row) == summary_row(first, row)


def test_a_resume_is_refused_where_any_byte_of_the_data_differs():
    """The byte lies between two of the samples that the manifest's fingerprint takes."""
    text = bytearray(b"abcdefgh" * 2**21)
    Path("text").write_bytes(text)
    flags = SMALL | {"output": "run", "steps": 2}
    succeed(data="text", stop_after=1, **flags)
    text[100_000] += 1
    Path("other").write_bytes(text)
    assert "--resume: --data is 16777216 bytes" in refusal(data="other", resume=True, **flags)
    succeed(data=Path("text").rename("moved"), resume=True, **flags)


def test_a_resume_is_refused_with_other_weights_but_not_with_other_files(tied):
    flags = tied.flags | {"device": "cpu", "output": "run", "steps": 2}
    succeed(stop_after=1, **flags)
    other = with_one_weight_changed(tied, Path("other"))
    assert "--resume: --model is weights with" in refusal(resume=True, **flags | {"model": other})
    tied.model.save_pretrained("sharded", max_shard_size="200KB")
    succeed(resume=True, **flags | {"model": "sharded"})


def test_a_resume_may_name_the_runs_own_export(tied):
    flags = tied.flags | {"device": "cpu", "output": "run"}
    succeed(**flags | {"steps": 1})
    assert "its model is run/model" in refusal(model="run")
    succeed(resume=True, **flags | {"model": "run/model", "steps": 2})
    succeed(resume=True, **flags | {"steps": 3})


def test_ranks_that_differ_only_in_what_they_take_from_a_checkpoint_are_refused(job):
    succeed(output="run", steps=1, lr=0.005, **SMALL)
    flags = [{}, {"lr": 0.001}]
    ranks = [job.start_rank(r, of=2, output="run", resume=True, **flags[r]) for r in range(2)]
    job.assert_all_fail(ranks, r"--lr is 0\.005 on rank 0, but 0\.001 on rank 1")


def test_a_resume_is_refused_with_another_tokenizer(tied):
    data = prepared_for(with_tokenizer(tied, Path("base")), Path("chats.tokens"))
    flags = {"data": data, "device": "cpu", "output": "run", "seq_len": 64, "steps": 2}
    succeed(model="base", stop_after=1, **flags)
    with_tokenizer(tied, Path("other"), TOKENIZER | {"model": {"vocab": {"é": 5, "b": 4}}})
    assert "--resume: the model's tokenizer is" in refusal(model="other", resume=True, **flags)


def test_ranks_with_different_weights_are_refused(job, tied, tmp_path):
    models = [tied.flags["model"], with_one_weight_changed(tied, tmp_path / "other")]
    ranks = [job.start_rank(rank, of=2, model=models[rank]) for rank in range(2)]
    job.assert_all_fail(ranks, "differ: --model is weights with checksum")


@pytest.mark.parametrize("flag", ["data", "validation_data"])
@pytest.mark.parametrize("with_vocabulary", [True, False])
def test_data_from_another_tokenizer_is_refused(tied, flag, with_vocabulary):
    data = prepared_for(with_tokenizer(tied, Path("base")), Path("chats.tokens"), with_vocabulary)
    with_tokenizer(tied, Path("other"), TOKENIZER | {"model": {"vocab": {"é": 5, "b": 4}}})
    flags = {flag: data, "device": "cpu", "dry_run": True}
    succeed(model="base", **flags)
    assert f"{data} was prepared with another tokenizer" in refusal(model="other", **flags)


def test_a_tokenizer_that_was_saved_again_is_the_same(tied):
    data = prepared_for(with_tokenizer(tied, Path("base")), Path("chats.tokens"))
    Path("base/tokenizer.json").write_text(json.dumps(TOKENIZER, indent=2, sort_keys=True))
    succeed(model="base", data=data, device="cpu", dry_run=True)


def test_a_model_that_was_fetched_without_its_tokenizer_is_refused(tied):
    random_model(tied=True, vocab_size=2048, eos_token_id=1).save_pretrained("base")
    Path("chats.jsonl").write_text('{"text": "a few words"}\n')
    assert "needs its tokenizer" in refusal(model="base", data="chats.jsonl", seq_len=8)
    data = prepared_for(with_tokenizer(tied, Path("other")), Path("chats.tokens"))
    assert "base has no tokenizer files" in refusal(model="base", data=data)


@pytest.mark.parametrize("split", ["training", "validation"])
def test_a_chat_is_never_cut(split):
    text = random_documents([200], trained_share=1, vocab=256)
    short, long = chats(3, length=20) + text, chats(2, length=40) + chats(1, length=50)
    data = write_documents(
        Path("tokens"), *((long, short) if split == "training" else (short, long))
    )
    flags = SMALL | {"data": data, "dry_run": True}
    message = refusal(**flags | {"seq_len": 32})
    assert "has a chat of 50 tokens" in message
    assert "Pass --seq-len 49 or more" in message
    assert "1 cut" in succeed(**flags | {"seq_len": 49})


def test_a_run_that_began_by_cutting_chats_can_still_be_resumed():
    flags = SMALL | {"output": "run", "steps": 2, "seq_len": 64}
    succeed(data=write_documents(Path("tokens"), chats(3)), stop_after=1, **flags)
    folder = checkpoint(Path("run"), 1)
    recorded = read_manifest(folder)["flags"]
    rewrite_manifest(folder, flags=recorded | {"seq-len": "16"}, identities=None)
    assert "3 cut" in succeed(data="tokens", resume=True, **flags | {"seq_len": 16})


@pytest.mark.parametrize(
    "generation", [None, {"eos_token_id": END_OF_TEXT}, {"repetition_penalty": 2}]
)
def test_the_export_stops_at_the_token_that_ends_a_turn(tied, generation):
    """One truncated reply happens to end with another special token."""
    config = with_tokenizer(tied, Path("base")) / "generation_config.json"
    config.unlink()
    if generation:
        config.write_text(json.dumps(generation))
    data = write_documents(Path("chats.tokens"), chats(1, end=TOOL) + chats(2))
    flags = {"data": data, "device": "cpu", "seq_len": 64, "steps": 1}
    succeed(model="base", output="run", **flags)
    exported = GenerationConfig.from_pretrained("run/model")
    assert exported.eos_token_id == [END_OF_TEXT, END_OF_TURN]
    assert exported.repetition_penalty == (generation or {}).get("repetition_penalty")

    shutil.copy("run/model/generation_config.json", config)
    config.write_text(config.read_text() + "\n")
    succeed(model="base", output="again", **flags)
    assert Path("again/model/generation_config.json").read_text() == config.read_text()
