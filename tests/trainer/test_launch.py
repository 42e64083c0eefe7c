"""Every way to start ranks gives the one-rank losses, and a bad launch is refused by name."""

import os
import socket
import sys
from contextlib import ExitStack, suppress
from functools import cache
from ipaddress import ip_address
from pathlib import Path

import pytest

from jobs import mpirun, torchrun, wait_until
from trainer_cli import SMALL, read_metrics, succeed


@cache
def losses_of_one_rank(device, batch_size):
    flags = SMALL | {"device": device, "batch_size": batch_size}
    succeed(dtype="fp32", steps=3, metrics="alone.jsonl", **flags)
    return [step["loss"] for step in read_metrics(Path("alone.jsonl"))]


def assert_train_as_one_rank(job, *processes, ranks=None):
    """Returns what they printed. Each process is a rank, unless `ranks` gives their number."""
    log = "".join(job.outcome(process, 0) for process in processes)
    assert not job.processes()
    assert len(job.losses()) == 3
    expected = losses_of_one_rank(job.device, ranks or len(processes))
    assert job.losses() == pytest.approx(expected, rel=1e-5)
    return log


def test_ranks_flag(job, device):
    log = assert_train_as_one_rank(job, job.start(ranks=2), ranks=2)
    assert log.count("trained 3 steps") == 1


def test_torchrun(job, device):
    assert_train_as_one_rank(job, job.start(torchrun(2)), ranks=2)


def test_mpirun_needs_no_address(job):
    assert_train_as_one_rank(job, job.start(mpirun("-n", "3")), ranks=3)


def test_an_mpi_library_that_cannot_be_used_is_named(job):
    (job.folder / "libmpi.so.40").write_text("not a library")
    variables = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}
    variables["LD_LIBRARY_PATH"] = f"{job.folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    log = job.outcome(job.start(variables=variables), 1)
    assert "cannot load libmpi.so.40" in log
    assert "--rendezvous HOST:PORT" in log


@pytest.mark.parametrize(
    ("rank_name", "count_name"),
    [
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        ("SLURM_PROCID", "SLURM_NTASKS"),
        ("PMI_RANK", "PMI_SIZE"),
    ],
)
def test_srun_and_mpich_variables(job, rank_name, count_name):
    shared = {count_name: "3", "MASTER_ADDR": "localhost", "MASTER_PORT": str(job.port - 1)}
    ranks = [job.start(variables=shared | {rank_name: rank}) for rank in "210"]
    assert_train_as_one_rank(job, *ranks)


BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
SRUN_SHELL = BATCH_SCRIPT | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}
SRUN_SHELL |= {"SLURM_PTY_PORT": "40000"}
IN_A_TERMINAL = [
    sys.executable,
    "-c",
    "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))",
]


@pytest.mark.parametrize(
    ("variables", "ranks"), [(BATCH_SCRIPT, None), *((SRUN_SHELL, n) for n in (None, 1, 2, 4))]
)
def test_a_batch_script_or_an_srun_shell_is_not_a_rank(job, variables, ranks):
    process = job.start(variables=variables, **({"ranks": ranks} if ranks else {}))
    assert_train_as_one_rank(job, process, ranks=ranks)


@pytest.mark.parametrize(
    "variables",
    [
        SRUN_SHELL | {"PMI_RANK": "0", "PMI_SIZE": "4"},
        SRUN_SHELL | {"PMIX_RANK": "0"},
        SRUN_SHELL | {"MASTER_ADDR": "127.0.0.1"},
        SRUN_SHELL | {"SLURM_STEP_ID": "4294967290", "SLURM_PTY_PORT": ""},
    ],
    ids=["pmi2", "pmix", "address", "salloc"],
)
def test_other_slurm_shells_are_not_ranks(job, variables):
    assert_train_as_one_rank(job, job.start(IN_A_TERMINAL, variables))


@pytest.mark.parametrize("by_flag", [False, True])
def test_srun_in_an_srun_shell_starts_ranks(job, by_flag):
    step = SRUN_SHELL | {"SLURM_STEP_ID": "1", "SLURM_STEP_NUM_TASKS": "2"}
    step |= {} if by_flag else {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(job.port - 1)}
    flags = {"rendezvous": f"127.0.0.1:{job.port}"} if by_flag else {}
    ranks = [job.start((), step | {"SLURM_PROCID": rank}, **flags) for rank in "01"]
    assert_train_as_one_rank(job, *ranks)


def test_the_task_that_srun_starts_in_a_terminal_is_a_rank(job):
    as_the_task = [*IN_A_TERMINAL, "sh", "-c", 'SLURM_TASK_PID=$$ exec "$@"', "sh"]
    assert "4 ranks need --rendezvous" in job.outcome(job.start(as_the_task, SRUN_SHELL), 1)


@pytest.mark.parametrize(
    ("rank_name", "count_name", "id_name"),
    [
        ("RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"),
        ("RANK", "WORLD_SIZE", "SLURM_JOB_ID"),
        ("RANK", "WORLD_SIZE", "STEPFUSE_JOB_ID"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"),
        ("PMI_RANK", "PMI_SIZE", "PMI_JOBID"),
    ],
)
def test_a_rank_of_another_job_is_turned_away(job, rank_name, count_name, id_name):
    def start(rank, job_id):
        variables = {rank_name: rank, count_name: "2", id_name: job_id}
        return job.start(variables=variables, rendezvous=f"127.0.0.1:{job.port}")

    first = start("0", "7")
    assert "belongs to another job" in job.outcome(start("1", "8"), 1)
    assert_train_as_one_rank(job, start("1", "7"), first)


@pytest.mark.parametrize(
    ("shared", "slurm_jobs"), [({}, ["7", ""]), ({"STEPFUSE_JOB_ID": "ours"}, ["7", "8"])]
)
def test_a_job_may_reach_beyond_one_of_slurms(job, shared, slurm_jobs):
    shared = shared | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    shared |= {"MASTER_PORT": str(job.port - 1)}
    own = [{"RANK": str(rank), "SLURM_JOB_ID": name} for rank, name in enumerate(slurm_jobs)]
    assert_train_as_one_rank(job, *[job.start(variables=shared | variables) for variables in own])


def test_rank_zero_listens_only_at_the_address_named(job):
    variables = {"RANK": "0", "WORLD_SIZE": "2"}
    job.start(variables=variables, rendezvous=f"127.0.0.2:{job.port}")
    wait_until(job.listening_hosts, "rank 0 to listen")
    assert job.listening_hosts() == {"127.0.0.2"}


def test_ranks_on_one_machine_listen_only_on_loopback(job, device):
    job.start_training(ranks=2)
    assert [host for host in job.listening_hosts() if not ip_address(host).is_loopback] == []


def test_stray_connections_are_ignored(job):
    first = job.start_rank(0, of=2)
    with ExitStack() as strays:

        def connect(words=b""):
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
        assert_train_as_one_rank(job, job.start_rank(1, of=2), first)


def test_a_rank_cannot_join_twice(job):
    job.start_rank(0, of=3)
    twins = [job.start_rank(1, of=3), job.start_rank(1, of=3)]
    wait_until(lambda: any(twin.poll() is not None for twin in twins), "a refusal")
    (refused,) = (twin for twin in twins if twin.poll() is not None)
    assert "already has a rank 1" in job.outcome(refused, 1)


@pytest.mark.parametrize(
    "address", ["localhost", "localhost:", ":80", "localhost:0", "[::1]:65536"]
)
def test_bad_address(job, address):
    log = job.outcome(job.start(ranks=2, rendezvous=address), 1, 2)
    assert log.count("HOST:PORT") == 1


def test_port_in_use(job):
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
def test_bad_variables(job, variables, complaint):
    assert complaint in job.outcome(job.start(variables=variables, ranks=2), 1)
