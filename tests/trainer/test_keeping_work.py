"""Whatever ends a run, what it has learnt is on the disk."""

import os
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from documents import random_documents, write_documents
from jobs import ENDLESS, pause, wait_until
from saved_state import checkpoint, checkpoint_names, contents_of, read_manifest, read_state
from trainer_cli import SMALL, Flags, command_line, invoke, refusal, succeed, summary_row, train


def latest_step(output):
    return int(read_manifest(output / "checkpoints" / checkpoint_names(output)[-1])["step"])


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_with_data_saves_to_a_fresh_folder_and_names_it(text, ranks):
    logs = [succeed(data=text, steps=2, ranks=ranks, **SMALL) for _ in range(2)]
    folders = [Path(summary_row(log, "output").partition(":")[0]) for log in logs]
    assert sorted(folders) == sorted(Path("runs").iterdir())
    for log, folder in zip(logs, folders, strict=True):
        assert log.endswith(f"wrote {folder}/model\n")
        assert (folder / "model/model.safetensors").exists()
        assert checkpoint_names(folder) == ["step-00000002"]
    assert "after step 2" in succeed(data=text, steps=3, resume=True, output=folders[0], **SMALL)


@pytest.mark.parametrize("flag", ["no_save", "dry_run"])
def test_saving_can_be_declined(text, working_folder, flag):
    succeed(data=text, steps=2, **SMALL, **{flag: True})
    assert summary_row(succeed(steps=2, **SMALL), "output") == "nothing is saved"
    assert not list(working_folder.iterdir())


def test_by_default_a_checkpoint_is_saved_every_15_minutes_and_at_the_end(tmp_path):
    log = succeed(output=tmp_path, steps=3, **SMALL)
    assert "a checkpoint every 15 minutes, at the end and on a stop" in summary_row(log, "output")
    assert read_manifest(checkpoint(tmp_path, 3))["flags"]["save-minutes"] == "15"


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_clock_saves_a_run_that_is_then_killed(job, device, ranks):
    job.start(output=job.output, ranks=ranks, steps=ENDLESS, save_minutes=0.005)
    wait_until(lambda: any(job.output.glob("checkpoints/step-????????")), "a checkpoint")
    job.kill()
    log = succeed(output=job.output, resume=True, dry_run=True, **SMALL)
    assert re.search(r"after step [1-9]", summary_row(log, "resume"))
    assert "every 0.005 minutes" in summary_row(log, "output")


# Schedulers send the last three before they end a job.
HANGUP_AND_WARNINGS = ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"]


@pytest.mark.parametrize(
    ("device", "ranks", "name", "rank"),
    [
        *((device, 2, "SIGINT", None) for device in ("cpu", "cuda")),
        *(("cpu", ranks, name, None) for ranks in (1, 2) for name in HANGUP_AND_WARNINGS),
        ("cpu", 2, "SIGTERM", 1),
        ("cpu", 3, "SIGTERM", 2),
    ],
    indirect=["device"],
)
def test_a_signal_saves_and_stops_all_ranks_at_one_step(job, device, ranks, name, rank):
    """With no rank named, the signal goes to the launcher."""
    launcher = job.start_training(output=job.output, ranks=ranks)
    if rank is None:
        launcher.send_signal(signal.Signals[name])
    else:
        job.signal_rank(rank, signal.Signals[name])
    log, step = job.outcome(launcher, 0), len(job.losses())
    assert not job.processes()
    assert rank or log.count("stopping after the step in hand") == 1
    assert f"stopped at step {step}" in log
    assert checkpoint_names(job.output) == [checkpoint(job.output, step).name]
    manifest = read_manifest(checkpoint(job.output, step))
    assert manifest["step"] == manifest["updates_made"] == step


def test_under_nohup_a_hangup_stops_nothing(job):
    process = job.start_training(launcher=["nohup"])
    process.send_signal(signal.SIGHUP)
    job.await_steps(5)
    assert process.poll() is None


def test_a_stop_takes_only_the_step_in_hand(job):
    """The process is paused, so the step in hand is known."""
    process = job.start_training(steps_taken=2, output=job.output, seq_len=128, batch_size=8)
    pause(process)
    in_hand = len(job.losses()) + 1
    process.send_signal(signal.SIGTERM)
    process.send_signal(signal.SIGCONT)
    job.outcome(process, 0)
    assert in_hand - 1 <= latest_step(job.output) <= in_hand


def test_a_stop_does_not_wait_for_a_long_validation(job, tmp_path, text):
    held_out = tmp_path / "held-out"
    held_out.write_bytes(text.read_bytes() * 256)
    flags = {"data": text, "validation_data": held_out, "validate_every": 3}
    # A resume does not validate before its first step.
    succeed(output=job.output, data=text, steps=ENDLESS, stop_after=1, **SMALL)
    process = job.start_training(output=job.output, resume=True, **flags)
    process.terminate()
    assert "validation loss" not in job.outcome(process, 0)
    assert latest_step(job.output) <= 3

    process = job.start(**flags, no_save=True)
    wait_until(lambda: "\nmemory " in job.logs[process].read_text(), "the summary")
    process.terminate()
    assert "validation loss" not in (log := job.outcome(process, 0))
    assert "stopped at step 0" in log


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_failed_metrics_write_saves_the_run(job, device, ranks):
    process = job.start(output=job.output, ranks=ranks, steps=99, metrics="/dev/full")
    assert "cannot write /dev/full: No space left" in job.outcome(process, 1)
    assert 1 <= latest_step(job.output) <= 3


def shorten(path):
    os.truncate(path, 10)


def rewrite(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"changed!")


@pytest.mark.parametrize(
    ("kind", "change", "ranks"),
    [
        ("text", shorten, 1),
        ("text", rewrite, 2),
        ("documents", shorten, 2),
        ("held-out", shorten, 1),
    ],
)
def test_data_that_changes_under_a_run_costs_no_step(job, text, device, kind, change, ranks):
    victim = Path(shutil.copy(text, job.folder / "victim"))
    if kind == "documents":
        write_documents(victim, random_documents([9] * 999, vocab=256))
    whole = victim.read_bytes()
    flags: Flags = {"data": victim}
    if kind == "held-out":
        flags = {"data": text, "validation_data": victim}
        flags |= {"validate_every": 3, "validation_sequences": 2}
    process = job.start_training(steps_taken=2, output=job.output, ranks=ranks, **flags)
    change(victim)
    assert re.search(f"{victim} was (cut short|changed)", job.outcome(process, 1))
    assert None not in job.losses()
    assert latest_step(job.output) == len(job.losses())
    victim.write_bytes(whole)
    succeed(output=job.output, resume=True, dry_run=True, **SMALL, **flags)


def test_data_that_is_only_touched_or_renamed_over_stops_nothing(job, text):
    process = job.start_training(data=text, no_save=True)
    os.utime(text, (1, 1))
    job.await_steps(5)
    (job.folder / "new").write_text("other")
    (job.folder / "new").replace(text)
    job.await_steps(5)
    assert process.poll() is None


def test_a_limit_on_file_size_is_found_before_the_first_step(job):
    process = job.start(["prlimit", "--fsize=65536"], output=job.output)
    assert "no room for the run's files" in job.outcome(process, 1)
    assert job.losses() == []
    assert not job.output.exists()


def test_a_disk_with_no_room_is_refused_before_the_first_step(tmp_path):
    """No disk holds a thousand million checkpoints of 10 MiB."""
    flags = {"steps": 10**9, "save_every": 1, "keep_checkpoints": 10**9}
    result = invoke(output=tmp_path / "run", **SMALL, **flags)
    assert result.returncode == 1
    assert "no room on the disk" in result.stderr
    assert "step 1/" not in result.stdout


def test_the_model_is_written_though_the_last_checkpoint_cannot_be(job):
    with job.held_in_training(output=job.output) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (2**22, 2**22))
    assert "rank-00000-of-00001.safetensors: File too large" in job.outcome(process, 1)
    assert (job.output / "model/model.safetensors").exists()


def start_in_own_folders(job, **flags):
    (job.folder / "second").mkdir(exist_ok=True)
    outputs = [job.output, job.folder / "second/run"]
    return [job.start_rank(rank, of=2, output=outputs[rank], **flags) for rank in range(2)]


def test_ranks_that_do_not_share_the_output_are_refused_at_the_start(job):
    (job.folder / "second/run").mkdir(parents=True)
    ranks = start_in_own_folders(job, timeout=6)
    job.assert_all_fail(ranks, "all ranks must share the --output folder")
    assert job.losses() == []


def test_a_rank_may_see_the_output_late(job, tmp_path):
    ranks = start_in_own_folders(job)
    wait_until(lambda: any(tmp_path.glob("run/.stepfuse-probe-*")), "rank 0's file")
    (tmp_path / "second/run").symlink_to(job.output)
    for process in ranks:
        job.outcome(process, 0)
    assert sorted(path.name for path in job.output.iterdir()) == ["checkpoints", "model"]


def test_a_ranks_stale_view_gets_no_checkpoint_renamed(job, output):
    stale = Path(shutil.copytree(output, job.folder / "second/run"))
    shutil.rmtree(checkpoint(stale, 6))
    before = contents_of(output)
    ranks = start_in_own_folders(job, resume=True, steps=8, timeout=6)
    assert "step-00000006 is whole on rank 0, but not" in job.outcome(ranks[0], 1)
    job.outcome(ranks[1], 1)
    assert contents_of(output) == before


@pytest.mark.parametrize(("ranks", "lr"), [(1, 1e5), (2, 1e5), (1, 30)])
def test_a_run_that_diverges_stops_and_keeps_its_last_good_checkpoint(job, device, ranks, lr):
    """At the lower rate the loss stays finite."""
    flags = {"output": job.output, "ranks": ranks, "save_every": 1, "keep_checkpoints": 1}
    job.outcome(job.start(steps=4, **flags), 0)
    before = contents_of(job.output)
    log = job.outcome(job.start(resume=True, steps=300, lr=lr, **flags), 1)
    assert len(job.losses()) <= 4 + 8
    assert "training has diverged" in log
    assert f"The last good checkpoint is {checkpoint(job.output, 4)}" in log
    assert contents_of(job.output) == before


@pytest.mark.parametrize(("steps", "lr"), [(300, 1e5), (3, 1e5), (30, 10), (10, 0.5), (1, 1e9)])
def test_a_new_run_that_diverges_exports_nothing(tmp_path, steps, lr):
    flags = {"steps": steps, "lr": lr, "save_every": 1, "weight_decay": 1e9 if steps == 1 else 0.1}
    assert "training has diverged" in refusal(output=tmp_path, **SMALL, **flags)
    assert not (tmp_path / "model").exists()
    for folder in tmp_path.glob("checkpoints/*"):
        assert read_state(folder)["weights/lm_head.weight"].abs().max() < 1


def test_a_run_with_no_trained_token_exports_nothing(tmp_path):
    (tmp_path / "text").write_text("a" * 99)
    flags = {"data": tmp_path / "text", "ignore_token": ord("a"), "output": tmp_path}
    assert "no step had a token to train on" in refusal(**SMALL, **flags)
    assert not (tmp_path / "model").exists()


def test_metrics_may_go_to_a_log_that_is_a_file(tmp_path):
    with (tmp_path / "log").open("w") as log:
        command = command_line(steps=2, metrics="/dev/stdout", **SMALL)
        subprocess.run(command, stdout=log, check=True)
    text = (tmp_path / "log").read_text()
    assert text.startswith("model ")
    assert text.count('{"step":') == 2


def test_a_resume_takes_a_new_interval_in_place_of_the_clock(tmp_path):
    train(tmp_path, steps=1, **SMALL)
    log = succeed(output=tmp_path, resume=True, steps=4, save_every=2, **SMALL)
    assert "a checkpoint every 2 steps, at the end" in summary_row(log, "output")
