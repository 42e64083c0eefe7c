"""Whatever ends a run, what it has learnt is on the disk."""

import os
import re
import resource
import shutil
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest

from documents import random_documents, write_documents
from jobs import ENDLESS, Job, wait_until
from saved_state import checkpoint, checkpoint_names, contents_of, read_manifest, read_state
from trainer_cli import BINARY, SMALL, invoke, refusal, succeed, summary_row, train


@pytest.fixture
def text(tmp_path: Path) -> Path:
    path = tmp_path / "text"
    path.write_bytes(bytes(32 + index**2 % 89 for index in range(2**16)))
    return path


def latest_step(output: Path) -> int:
    return int(read_manifest(output / "checkpoints" / checkpoint_names(output)[-1])["step"])


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_with_data_saves_to_a_fresh_folder_and_names_it(text: Path, ranks: int) -> None:
    logs = [succeed(data=text, steps=2, ranks=ranks, **SMALL) for _ in range(2)]
    folders = [Path(summary_row(log, "output").partition(":")[0]) for log in logs]
    assert sorted(folders) == sorted(Path("runs").iterdir())
    for log, folder in zip(logs, folders, strict=True):
        assert log.endswith(f"wrote {folder}/model\n")
        assert (folder / "model/model.safetensors").exists()
        assert checkpoint_names(folder) == ["step-00000002"]
    assert "after step 2" in succeed(data=text, steps=3, resume=True, output=folders[0], **SMALL)


@pytest.mark.parametrize("flag", ["no_save", "dry_run"])
def test_saving_can_be_declined(text: Path, working_folder: Path, flag: str) -> None:
    succeed(data=text, steps=2, **SMALL, **{flag: True})
    assert summary_row(succeed(steps=2, **SMALL), "output") == "nothing is saved"
    assert not list(working_folder.iterdir())


def test_by_default_a_checkpoint_is_saved_every_15_minutes_and_at_the_end(tmp_path: Path) -> None:
    log = succeed(output=tmp_path, steps=3, **SMALL)
    assert "a checkpoint every 15 minutes, at the end and on a stop" in summary_row(log, "output")
    assert read_manifest(checkpoint(tmp_path, 3))["flags"]["save-minutes"] == "15"


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_clock_saves_a_run_that_is_then_killed(tmp_path: Path, device: str, ranks: int) -> None:
    output = tmp_path / "run"
    with Job(tmp_path, device) as job:
        job.start(output=output, ranks=ranks, steps=ENDLESS, save_minutes=0.005)
        wait_until(lambda: any(output.glob("checkpoints/step-????????")), "a checkpoint")
    log = succeed(output=output, resume=True, dry_run=True, **SMALL)
    assert re.search(r"after step [1-9]", summary_row(log, "resume"))
    assert "every 0.005 minutes" in summary_row(log, "output")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_a_hangup_or_a_schedulers_warning_saves(tmp_path: Path, name: str, ranks: int) -> None:
    with Job(tmp_path) as job:
        process = job.start(output=tmp_path / "run", ranks=ranks, steps=ENDLESS)
        job.await_step(1)
        process.send_signal(signal.Signals[name])
        log = job.outcome(process, 0)
        assert log.count("stopping after the step in hand") == 1
        assert latest_step(tmp_path / "run") == len(job.losses())


def test_under_nohup_a_hangup_stops_nothing(tmp_path: Path) -> None:
    with Job(tmp_path) as job:
        process = job.start(["nohup"], steps=ENDLESS)
        job.await_step(1)
        process.send_signal(signal.SIGHUP)
        job.await_step(len(job.losses()) + 5)
        assert process.poll() is None


def test_a_stop_takes_only_the_step_in_hand(tmp_path: Path) -> None:
    """The process is paused, so the step in hand is known."""
    with Job(tmp_path) as job:
        process = job.start(output=tmp_path / "run", steps=ENDLESS, seq_len=128, batch_size=8)
        job.await_step(2)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        in_hand = len(job.losses()) + 1
        process.send_signal(signal.SIGTERM)
        process.send_signal(signal.SIGCONT)
        job.outcome(process, 0)
    assert in_hand - 1 <= latest_step(tmp_path / "run") <= in_hand


def test_a_stop_does_not_wait_for_a_long_validation(tmp_path: Path, text: Path) -> None:
    held_out = tmp_path / "held-out"
    held_out.write_bytes(text.read_bytes() * 256)
    flags = {"data": text, "validation_data": held_out, "validate_every": 2, "steps": ENDLESS}
    with Job(tmp_path) as job:
        process = job.start(output=tmp_path / "run", **flags)
        job.await_step(1)
        process.terminate()
        assert "validation loss" not in job.outcome(process, 0)
    assert latest_step(tmp_path / "run") <= 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_failed_metrics_write_saves_the_run(tmp_path: Path, device: str, ranks: int) -> None:
    with Job(tmp_path, device) as job:
        process = job.start(output=tmp_path / "run", ranks=ranks, steps=99, metrics="/dev/full")
        assert "cannot write /dev/full: No space left" in job.outcome(process, 1)
    assert 1 <= latest_step(tmp_path / "run") <= 3


def shorten(path: Path) -> None:
    os.truncate(path, 10)


def rewrite(path: Path) -> None:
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
def test_data_that_changes_under_a_run_costs_no_step(
    tmp_path: Path, text: Path, device: str, kind: str, change: Callable[[Path], None], ranks: int
) -> None:
    victim = Path(shutil.copy(text, tmp_path / "victim"))
    if kind == "documents":
        write_documents(victim, random_documents([9] * 999, vocab=256))
    whole = victim.read_bytes()
    flags: dict[str, object] = {"data": victim}
    if kind == "held-out":
        flags = {"data": text, "validation_data": victim}
        flags |= {"validate_every": 3, "validation_sequences": 2}
    with Job(tmp_path, device) as job:
        process = job.start(output=tmp_path / "run", ranks=ranks, steps=ENDLESS, **flags)
        job.await_step(2)
        change(victim)
        assert re.search(f"{victim} was (cut short|changed)", job.outcome(process, 1))
        assert None not in job.losses()
        assert latest_step(tmp_path / "run") == len(job.losses())
    victim.write_bytes(whole)
    succeed(output=tmp_path / "run", resume=True, dry_run=True, **SMALL, **flags)


def test_data_that_is_only_touched_or_renamed_over_stops_nothing(
    tmp_path: Path, text: Path
) -> None:
    with Job(tmp_path) as job:
        process = job.start(data=text, no_save=True, steps=ENDLESS)
        job.await_step(1)
        os.utime(text, (1, 1))
        job.await_step(len(job.losses()) + 5)
        (tmp_path / "new").write_text("other")
        (tmp_path / "new").replace(text)
        job.await_step(len(job.losses()) + 5)
        assert process.poll() is None


def test_a_limit_on_file_size_is_found_before_the_first_step(tmp_path: Path) -> None:
    with Job(tmp_path) as job:
        process = job.start(["prlimit", "--fsize=65536"], output=tmp_path / "run")
        assert "no room for the run's files" in job.outcome(process, 1)
        assert job.losses() == []
    assert not (tmp_path / "run").exists()


def test_a_disk_with_no_room_is_refused_before_the_first_step(tmp_path: Path) -> None:
    """No disk holds a thousand million checkpoints of 10 MiB."""
    flags = {"steps": 10**9, "save_every": 1, "keep_checkpoints": 10**9}
    result = invoke(output=tmp_path / "run", **SMALL, **flags)
    assert result.returncode == 1
    assert "no room on the disk" in result.stderr
    assert "step 1/" not in result.stdout


def test_the_model_is_written_though_the_last_checkpoint_cannot_be(tmp_path: Path) -> None:
    with Job(tmp_path) as job:
        with job.held_in_training(output=tmp_path / "run") as process:
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (2**22, 2**22))
        assert "rank-00000-of-00001.safetensors: File too large" in job.outcome(process, 1)
    assert (tmp_path / "run/model/model.safetensors").exists()


def start_in_own_folders(job: Job, folders: list[Path], **flags: object) -> list[subprocess.Popen]:
    ranks = []
    for rank, folder in enumerate(folders):
        folder.mkdir(exist_ok=True)
        ranks.append(job.start_rank(rank, of=len(folders), output=folder / "run", **flags))
    return ranks


def test_ranks_that_do_not_share_the_output_are_refused_at_the_start(tmp_path: Path) -> None:
    (tmp_path / "second/run").mkdir(parents=True)
    with Job(tmp_path) as job:
        for process in start_in_own_folders(job, [tmp_path, tmp_path / "second"], timeout=6):
            assert "all ranks must share the --output folder" in job.outcome(process, 1)
        assert job.losses() == []


def test_a_rank_may_see_the_output_late(tmp_path: Path) -> None:
    with Job(tmp_path) as job:
        ranks = start_in_own_folders(job, [tmp_path, tmp_path / "second"])
        wait_until(lambda: any(tmp_path.glob("run/.stepfuse-probe-*")), "rank 0's file")
        (tmp_path / "second/run").symlink_to(tmp_path / "run")
        for process in ranks:
            job.outcome(process, 0)
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["checkpoints", "model"]


def test_a_ranks_stale_view_gets_no_checkpoint_renamed(output: Path, tmp_path: Path) -> None:
    stale = Path(shutil.copytree(output, tmp_path / "second/run"))
    shutil.rmtree(checkpoint(stale, 6))
    before = contents_of(output)
    with Job(tmp_path) as job:
        folders = [tmp_path, tmp_path / "second"]
        ranks = start_in_own_folders(job, folders, resume=True, steps=8, timeout=6)
        assert "step-00000006 is whole on rank 0, but not" in job.outcome(ranks[0], 1)
        job.outcome(ranks[1], 1)
    assert contents_of(output) == before


@pytest.mark.parametrize(("ranks", "lr"), [(1, 1e5), (2, 1e5), (1, 30)])
def test_a_run_that_diverges_stops_and_keeps_its_last_good_checkpoint(
    tmp_path: Path, device: str, ranks: int, lr: float
) -> None:
    """At the lower rate the loss stays finite."""
    with Job(tmp_path, device) as job:
        flags = {"output": tmp_path / "run", "ranks": ranks, "save_every": 1, "keep_checkpoints": 1}
        job.outcome(job.start(steps=4, **flags), 0)
        before = contents_of(tmp_path / "run")
        log = job.outcome(job.start(resume=True, steps=300, lr=lr, **flags), 1)
        assert len(job.losses()) <= 4 + 8
    assert "training has diverged" in log
    assert f"The last good checkpoint is {checkpoint(tmp_path / 'run', 4)}" in log
    assert contents_of(tmp_path / "run") == before


@pytest.mark.parametrize(("steps", "lr"), [(300, 1e5), (3, 1e5), (30, 10), (10, 0.5), (1, 1e9)])
def test_a_new_run_that_diverges_exports_nothing(tmp_path: Path, steps: int, lr: float) -> None:
    flags = {"steps": steps, "lr": lr, "save_every": 1, "weight_decay": 1e9 if steps == 1 else 0.1}
    assert "training has diverged" in refusal(output=tmp_path, **SMALL, **flags)
    assert not (tmp_path / "model").exists()
    for folder in tmp_path.glob("checkpoints/*"):
        assert read_state(folder)["weights/lm_head.weight"].abs().max() < 1


def test_a_run_with_no_trained_token_exports_nothing(tmp_path: Path) -> None:
    (tmp_path / "text").write_text("a" * 99)
    flags = {"data": tmp_path / "text", "ignore_token": ord("a"), "output": tmp_path}
    assert "no step had a token to train on" in refusal(**SMALL, **flags)
    assert not (tmp_path / "model").exists()


def test_metrics_may_go_to_a_log_that_is_a_file(tmp_path: Path) -> None:
    with (tmp_path / "log").open("w") as log:
        flags = ["--model=tiny", "--device=cpu", "--seq-len=8", "--steps=2"]
        subprocess.run([BINARY, *flags, "--metrics=/dev/stdout"], stdout=log, check=True)
    text = (tmp_path / "log").read_text()
    assert text.startswith("model ")
    assert text.count('{"step":') == 2


def test_a_resume_takes_a_new_interval_in_place_of_the_clock(tmp_path: Path) -> None:
    train(tmp_path, steps=1, **SMALL)
    log = succeed(output=tmp_path, resume=True, steps=4, save_every=2, **SMALL)
    assert "a checkpoint every 2 steps, at the end" in summary_row(log, "output")
