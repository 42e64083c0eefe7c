"""Saving, resuming, and the faults of both."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
from itertools import accumulate, pairwise
from pathlib import Path

import pytest

from comparisons import assert_identical, assert_same_bits
from documents import input_tokens
from jobs import ENDLESS, pause, wait_until
from reference.models import relative_error
from reference_model import load_export, weights_of
from saved_state import (
    checkpoint,
    checkpoint_names,
    contents_of,
    read_manifest,
    read_state,
    rewrite_manifest,
)
from trainer_cli import (
    SMALL,
    VERSION_1,
    command_line,
    placed,
    read_metrics,
    refusal,
    sequences_per_epoch,
    succeed,
    summary_row,
    train,
    train_in_two_parts,
)


def test_a_run_in_three_parts_is_the_straight_run(tmp_path, text, device):
    """An epoch has 33 sequences and a step takes 6, so one ends inside step 6."""
    os.truncate(text, 33 * 8 + 1)
    inputs = {"model": "tiny", "data": text, "save_every": 4, "keep_checkpoints": 3}
    recipe = {"seq_len": 8, "batch_size": 2, "steps": 12, "seed": 7, "dtype": "fp32"}
    three = inputs | placed(device, 3)
    straight = train(tmp_path / "straight", **three, **recipe)

    parts = tmp_path / "parts"
    succeed(output=parts, metrics=parts / "metrics.jsonl", stop_after=4, **three, **recipe)
    succeed(output=parts, metrics=parts / "metrics.jsonl", stop_after=8, resume=True, **three)
    assert not (parts / "model").exists()
    fewer = Path(shutil.copytree(parts, tmp_path / "fewer"))
    resumed = train(parts, resume=True, **three)

    assert [step["step"] for step in resumed.metrics] == list(range(1, 13))
    assert_identical(resumed, straight)
    expected = read_state(checkpoint(tmp_path / "straight", 12))
    assert_same_bits(read_state(checkpoint(parts, 12)), expected)

    on_two = train(fewer, resume=True, batch_size=3, **inputs, **placed(device, 2))
    assert on_two.losses == pytest.approx(straight.losses, rel=1e-5)
    assert on_two.grad_norms == pytest.approx(straight.grad_norms, rel=1e-5)
    for name, tensor in read_state(checkpoint(fewer, 12)).items():
        assert relative_error(tensor, expected[name]) < 1e-4, name


@pytest.mark.parametrize("state", ["fp32", "bf16", "int8"])
def test_a_resume_keeps_its_dtypes_and_its_rounding(tmp_path, device, state):
    flags = SMALL | {"device": device, "seq_len": 64, "deterministic": True, "save_every": 2}
    train(tmp_path, steps=4, dtype="bf16", optimizer_state=state, **flags)
    expected = read_state(checkpoint(tmp_path, 4))
    assert ("master/model.norm.weight" in expected) == (state == "fp32")
    assert read_manifest(checkpoint(tmp_path, 4))["version"] == (2 if state == "int8" else 1)

    shutil.rmtree(checkpoint(tmp_path, 4))
    run = train(tmp_path, resume=True, **flags)
    assert f"weights bf16, optimizer state {state}" in summary_row(run.log, "precision")
    assert_same_bits(read_state(checkpoint(tmp_path, 4)), expected)


def test_tied_embeddings_stay_one_parameter_on_several_ranks(tied, tmp_path, device):
    flags = tied.flags | placed(device, 2) | {"batch_size": 2}
    succeed(output=tmp_path, metrics=tmp_path / "metrics.jsonl", stop_after=3, **flags)
    assert not any("lm_head" in name for name in read_state(checkpoint(tmp_path, 3)))
    run = train(tmp_path, resume=True, **flags)
    assert run.grad_norms == pytest.approx(tied.reference.grad_norms, rel=1e-5)

    model = load_export(run)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for name, weight in weights_of(model).items():
        assert relative_error(weight, tied.reference.weights[name]) < 1e-4, name


def test_format_version_1_is_still_read(tmp_path):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    flags = {"model": tmp_path / "initial", "data": tmp_path / "text", "device": "cpu"}
    run = train(tmp_path, resume=True, batch_size=2, **flags)
    expected = json.loads((VERSION_1 / "losses.json").read_text())
    assert [step["step"] for step in run.metrics] == [3, 4, 5]
    assert run.losses == pytest.approx(expected[2:], rel=1e-5)
    assert {(step["total_tokens"], step["elapsed_s"]) for step in run.metrics} == {(None, None)}


def test_totals_go_on_through_a_resume(packed):
    flags = packed.flags | {"device": "cpu", "batch_size": 1, "validate_every": 0}
    run = train_in_two_parts(4, **flags)
    totals = [step["total_tokens"] for step in run.metrics]
    assert totals == list(accumulate(run.step_tokens))
    epoch = sequences_per_epoch(run.log)
    assert totals[epoch - 1] == input_tokens(packed.documents)
    assert [step["epoch"] for step in run.metrics] == pytest.approx(
        [step / epoch for step in range(1, 7)]
    )
    assert {step["total_steps"] for step in run.metrics} == {6}
    for before, step in pairwise(run.metrics):
        assert step["elapsed_s"] >= before["elapsed_s"] + step["step_ms"] / 1000


def flip_a_bit(path):
    stored = bytearray(path.read_bytes())
    stored[-100] ^= 1
    path.write_bytes(stored)


def change_the_position(path):
    path.write_text(path.read_text().replace('"next_sequence": 6', '"next_sequence": 7'))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("rank-00000-of-00001.safetensors", lambda path: os.truncate(path, 999), "has 999 bytes"),
        ("rank-00000-of-00001.safetensors", flip_a_bit, "its checksum is"),
        ("rank-00000-of-00001.safetensors", Path.unlink, "No such file"),
        ("manifest.json", lambda path: os.truncate(path, 99), "not valid JSON"),
        ("manifest.json", change_the_position, "does not match manifest.crc32"),
    ],
)
def test_a_damaged_file_is_named_and_passed_over(finished, output, name, damage, message):
    damage(checkpoint(output, 6) / name)
    run = train(output, resume=True, save_every=2, **SMALL)
    assert str(checkpoint(output, 6) / name) in summary_row(run.log, "damaged")
    assert message in summary_row(run.log, "damaged")
    assert "step-00000004" in summary_row(run.log, "resume")
    assert run.losses == finished.losses
    assert checkpoint_names(output) == ["step-00000004", "step-00000006", "step-00000006.damaged"]


def test_all_ranks_pass_over_a_shard_that_one_finds_damaged(tmp_path):
    flags = SMALL | {"ranks": 2, "steps": 2, "save_every": 1}
    straight = train(tmp_path, **flags)
    os.truncate(checkpoint(tmp_path, 2) / "rank-00001-of-00002.safetensors", 999)
    run = train(tmp_path, resume=True, **flags)
    assert "rank-00001-of-00002.safetensors is damaged" in summary_row(run.log, "damaged")
    assert_same_bits(run.weights, straight.weights)


def test_a_manifest_is_checked_against_its_files(output):
    model = read_manifest(checkpoint(output, 6))["model"]
    rewrite_manifest(checkpoint(output, 6), model=model | {"vocab_size": 2**24})
    rewrite_manifest(checkpoint(output, 4), shards=[])
    message = refusal(output=output, resume=True, **SMALL)
    assert "no checkpoint is whole" in message
    assert "the pieces of weights/model.embed_tokens.weight do not make up" in message
    assert "weights/model.embed_tokens.weight is missing" in message
    assert checkpoint_names(output) == ["step-00000004", "step-00000006"]


def test_a_later_format_is_refused_rather_than_passed_over(output):
    rewrite_manifest(checkpoint(output, 6), version=3)
    assert "has format version 3" in refusal(output=output, resume=True, **SMALL)


def test_a_kill_during_a_save_costs_only_that_save(job, tmp_path):
    def paused_in_a_save():
        pause(process)
        if any(tmp_path.glob("checkpoints/*.partial/*.safetensors")):
            return True
        process.send_signal(signal.SIGCONT)
        return False

    flags = SMALL | {"steps": ENDLESS, "save_every": 1, "keep_checkpoints": 1000}
    flags |= {"output": tmp_path, "metrics": tmp_path / "metrics.jsonl"}
    process = job.start(**flags)
    wait_until(checkpoint(tmp_path, 1).exists, "a checkpoint")
    wait_until(paused_in_a_save, "a save")
    job.kill()
    *whole, debris = checkpoint_names(tmp_path)
    assert debris == f"step-{len(whole) + 1:08}.partial"

    succeed(resume=True, stop_after=len(whole) + 1, **flags)
    assert checkpoint_names(tmp_path) == [*whole, debris.removesuffix(".partial")]
    metrics = read_metrics(tmp_path / "metrics.jsonl")
    assert [step["step"] for step in metrics] == list(range(1, len(whole) + 2))


def test_a_failed_write_on_one_rank_stops_all_and_spares_the_last_checkpoint(job):
    ranks = job.start_ranks(2, output=job.folder, save_every=2, steps=ENDLESS)
    job.await_steps(3)
    resource.prlimit(ranks[1].pid, resource.RLIMIT_FSIZE, (4096, 4096))
    for rank, process in enumerate(ranks):
        log = job.outcome(process, 1)
        assert f"stepfuse-train: rank {rank}: cannot write" in log
        assert "rank-00001-of-00002.safetensors: File too large" in log
    latest = checkpoint_names(job.folder)[-1]
    assert not latest.endswith(".partial")
    log = succeed(output=job.folder, resume=True, dry_run=True, **SMALL)
    assert latest in summary_row(log, "resume")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "qwen3-0.6b"}, "the model's head_dim is 128, but"),
        ({"data": __file__}, "was saved with random tokens"),
        ({"seed": 1}, "--seed is 1, but"),
        ({"seq_len": 16}, "--seq-len is 16, but"),
        ({"no_shuffle": True}, "--no-shuffle is true, but"),
        ({"dtype": "bf16"}, "--dtype is bf16, but"),
        ({"optimizer_state": "bf16"}, "--optimizer-state is bf16, but"),
        ({"steps": 5}, "--steps is 5, but"),
        ({"overwrite": True}, "excludes"),
    ],
)
def test_resuming_as_another_run_is_refused_by_name(finished, change, message):
    assert message in refusal(output=finished.model_folder.parent, resume=True, **SMALL | change)


def test_ranks_with_different_settings_say_which(job):
    ranks = [job.start_rank(rank, of=2, seed=rank) for rank in range(2)]
    job.assert_all_fail(ranks, "--seed is 0 on rank 0, but 1 on rank 1")


def test_a_run_can_be_made_longer(output):
    with (output / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 7, "lo')
    run = train(output, resume=True, steps=9, save_every=2, keep_checkpoints=3, **SMALL)
    changes = re.findall(r"^changed +(.*)$", run.log, re.MULTILINE)
    assert changes == ["--keep-checkpoints 3 (was 2)", "--steps 9 (was 6)"]
    assert [step["step"] for step in run.metrics] == list(range(1, 10))
    assert checkpoint_names(output) == ["step-00000006", "step-00000008", "step-00000009"]


def test_a_failed_export_spares_the_model_and_a_resume_repeats_it(job, finished, output):
    before = contents_of(output / "model")
    with job.held_in_training(output=output, resume=True, steps=7, keep_checkpoints=0) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (2**20, 2**20))
    assert "model.safetensors: File too large" in job.outcome(process, 1)
    assert contents_of(output / "model") == before

    shutil.rmtree(output / "model")
    assert_same_bits(train(output, resume=True, **SMALL).weights, finished.weights)


def test_checkpoints_are_replaced_only_on_request(output):
    shutil.rmtree(output / "model")
    assert "already holds a run; pass --resume" in refusal(output=output, **SMALL)
    succeed(output=output, overwrite=True, steps=1, **SMALL)
    assert checkpoint_names(output) == ["step-00000001"]
    succeed(output=output, overwrite=True, steps=1, keep_checkpoints=0, **SMALL)
    assert checkpoint_names(output) == []
    assert "there is no checkpoint" in refusal(output=output, resume=True, **SMALL)


def test_a_resume_saves_as_often_and_keeps_as_many_checkpoints_as_before(tmp_path):
    succeed(output=tmp_path, steps=3, save_every=1, keep_checkpoints=10, **SMALL)
    succeed(output=tmp_path, steps=5, resume=True, **SMALL)
    assert checkpoint_names(tmp_path) == [checkpoint(tmp_path, step).name for step in range(1, 6)]


def test_overwrite_deletes_nothing_for_a_run_that_cannot_start(output):
    before = checkpoint_names(output)
    assert "metrics" in refusal(output=output, overwrite=True, metrics="absent/metrics", **SMALL)
    assert checkpoint_names(output) == before


def test_a_file_that_cannot_be_reached_is_not_taken_for_damage(output):
    before = checkpoint_names(output)
    shard = next(checkpoint(output, 6).glob("*.safetensors"))
    shard.unlink()
    shard.symlink_to(shard)
    assert shard.name in refusal(output=output, resume=True, **SMALL)
    assert checkpoint_names(output) == before


def test_a_signal_saves_even_when_the_log_has_lost_its_reader(tmp_path):
    metrics = tmp_path / "metrics.jsonl"
    command = command_line(steps=ENDLESS, metrics=metrics, output=tmp_path, **SMALL)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
        try:
            wait_until(lambda: metrics.exists() and metrics.stat().st_size > 0, "a step")
            assert run.stdout is not None
            run.stdout.close()
            run.send_signal(signal.SIGINT)
            assert run.wait(timeout=60) == 0
        finally:
            run.kill()
    assert len(checkpoint_names(tmp_path)) == 1
