"""Every way to start ranks gives the one-rank losses, and a bad launch is refused by name."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from jobs import Job, torchrun, wait_until
from trainer_cli import BINARY, REPOSITORY, THREADS


@pytest.fixture
def job(tmp_path: Path) -> Iterator[Job]:
    with Job(tmp_path) as started:
        yield started


def assert_matches_one_rank(job: Job, ranks: int) -> None:
    assert not job.processes()
    with Job(job.folder, job.device) as alone:
        alone.outcome(alone.start(batch_size=ranks), 0)
        assert len(alone.losses()) == 3
        assert job.losses() == pytest.approx(alone.losses(), rel=1e-5)


def test_ranks_flag(tmp_path: Path, device: str) -> None:
    with Job(tmp_path, device) as job:
        log = job.outcome(job.start(ranks=2), 0)
        assert log.count("trained 3 steps") == 1
        assert_matches_one_rank(job, 2)


def test_torchrun(tmp_path: Path, device: str) -> None:
    with Job(tmp_path, device) as job:
        job.outcome(job.start(torchrun(2)), 0)
        assert_matches_one_rank(job, 2)


def test_mpirun_needs_no_address(job: Job) -> None:
    job.outcome(job.start(["mpirun", "-n", "3"]), 0)
    assert_matches_one_rank(job, 3)


@pytest.mark.parametrize(
    ("rank_name", "count_name"),
    [
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        ("SLURM_PROCID", "SLURM_NTASKS"),
        ("PMI_RANK", "PMI_SIZE"),
    ],
)
def test_srun_and_mpich_variables(job: Job, rank_name: str, count_name: str) -> None:
    shared = {count_name: "3", "MASTER_ADDR": "localhost", "MASTER_PORT": str(job.port - 1)}
    for process in [job.start(variables=shared | {rank_name: rank}) for rank in "210"]:
        job.outcome(process, 0)
    assert_matches_one_rank(job, 3)


def test_a_batch_script_is_not_a_rank(job: Job) -> None:
    variables = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
    job.outcome(job.start(variables=variables), 0)
    assert_matches_one_rank(job, 1)


def test_stray_connections_are_ignored(job: Job) -> None:
    first = job.start_rank(0, of=2)
    with ExitStack() as strays:

        def connect(words: bytes = b"") -> bool:
            with suppress(ConnectionRefusedError):
                stray = strays.enter_context(socket.create_connection(("127.0.0.1", job.port)))
                stray.sendall(words)
                return True
            return False

        wait_until(connect, "rank 0 to listen")
        for words in (b"GET / HTTP/1.1\r\n\r\n", b"\0\xff\xff\xff\xff", b"\0\2\0\0\0hi", b"\0\x09"):
            assert connect(words)
        assert all(connect() for _ in range(80))
        assert "its job has 2 ranks, not 3" in job.outcome(job.start_rank(1, of=3), 1)
        job.outcome(job.start_rank(1, of=2), 0)
        job.outcome(first, 0)
    assert_matches_one_rank(job, 2)


def test_a_rank_cannot_join_twice(job: Job) -> None:
    job.start_rank(0, of=3)
    twins = [job.start_rank(1, of=3), job.start_rank(1, of=3)]
    wait_until(lambda: any(twin.poll() is not None for twin in twins), "a refusal")
    (refused,) = (twin for twin in twins if twin.poll() is not None)
    assert "already has a rank 1" in job.outcome(refused, 1)


@pytest.mark.parametrize(
    "address", ["localhost", "localhost:", ":80", "localhost:0", "[::1]:65536"]
)
def test_bad_address(job: Job, address: str) -> None:
    log = job.outcome(job.start(ranks=2, rendezvous=address), 1, 2)
    assert log.count("HOST:PORT") == 1


def test_port_in_use(job: Job) -> None:
    with socket.create_server(("127.0.0.1", job.port)):
        log = job.outcome(job.start_rank(0, of=2), 1)
    assert f"cannot listen at 127.0.0.1:{job.port}" in log


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"WORLD_SIZE": "two", "RANK": "0"}, "WORLD_SIZE=two"),
        ({"WORLD_SIZE": "2", "RANK": "2"}, "RANK=2"),
        ({"WORLD_SIZE": "2"}, "RANK is not"),
        ({"WORLD_SIZE": "3", "RANK": "0"}, "--ranks 2 contradicts"),
        ({"WORLD_SIZE": "2", "RANK": "0"}, "--rendezvous HOST:PORT"),
        ({"WORLD_SIZE": "2", "RANK": "0", "MASTER_PORT": "65535"}, "MASTER_PORT=65535"),
    ],
)
def test_bad_variables(job: Job, variables: dict[str, str], complaint: str) -> None:
    assert complaint in job.outcome(job.start(variables=variables, ranks=2), 1)


def scaling_rows(*flags: str) -> list[list[str]]:
    command = [sys.executable, str(REPOSITORY / "bench/scaling.py"), "--trainer", str(BINARY)]
    command += ["--model", "tiny", "--device", "cpu", "--batch-size", "1", "--steps", "1", *flags]
    report = subprocess.check_output(command, env=os.environ | THREADS, text=True)
    return [line[2:-2].split(" | ") for line in report.splitlines() if line.startswith("| ")]


def test_scaling_benchmark_labels_projections_and_goes_past_out_of_memory() -> None:
    rows = scaling_rows("--project-ranks", "1,4", "--seq-len", "8192,8", "--memory-budget", "64MiB")
    assert rows[1][:4] == ["1", "8,192", "measured", "out of memory"]
    assert rows[2][:3] == ["1", "8", "measured"]
    assert all(row[2] == "projection" for row in rows if row[0] == "4")
    per_rank, total = (float(cell.replace(",", "")) for cell in rows[4][4:6])
    assert total == pytest.approx(4 * per_rank, abs=3)
    # Three quarters of a block's 196,992 parameters, gathered twice and reduced once in fp32.
    assert rows[7][3:5] == ["each of 4 blocks", f"{196_992 * 0.75 * 12 / 1e6:.2f}"]
