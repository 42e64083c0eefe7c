"""A rank that dies, stalls or never joins ends the job."""

import re
import signal
import time

import pytest

from jobs import ENDLESS, mpirun, wait_until

# Long enough for start-up, which the same deadline covers.
TIMEOUT = {"cpu": 2, "cuda": 8}


@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_never_joins(job, absent):
    ranks = [job.start_rank(rank, of=3, timeout=1) for rank in {0, 1, 2} - {absent}]
    job.assert_all_fail(ranks, f"start-up: .*rank {absent} never joined")


def test_a_rank_never_reaches_mpi_init(job):
    launcher = mpirun("-n", "1", "sleep", "60", ":", "-n", "1")
    assert "starting MPI: timed out" in job.outcome(job.start(launcher, timeout=0.5), 1)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_dead_rank_is_noticed_at_once(job, victim):
    ranks = job.start_ranks(3, steps=ENDLESS)
    job.await_steps(3)
    ranks.pop(victim).kill()
    job.assert_all_fail(ranks, rf"step \d+: rank {victim} has exited")


@pytest.mark.parametrize("victim", [0, 2])
def test_a_paused_rank_is_named_at_the_deadline(job, victim):
    ranks = job.start_ranks(3, steps=ENDLESS, timeout=2)
    job.await_steps(3)
    ranks.pop(victim).send_signal(signal.SIGSTOP)
    paused = time.monotonic()
    job.assert_all_fail(ranks, rf"step \d+: timed out after 2 s.*no answer from rank {victim}")
    assert 1 < time.monotonic() - paused < 10


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=lambda fault: fault.name)
def test_the_launcher_leaves_nothing_after_a_fault(job, device, fault):
    timeout = TIMEOUT[device] if fault == signal.SIGSTOP else 600
    launcher = job.start_training(steps_taken=3, ranks=2, timeout=timeout)
    job.signal_rank(1, fault)
    assert re.search(r"rank 0: step \d+: .*rank 1", job.outcome(launcher, 1))
    assert not job.processes()


def test_a_killed_launcher_takes_even_a_paused_rank_along(job, device):
    launcher = job.start_training(ranks=2)
    job.signal_rank(1, signal.SIGSTOP)
    launcher.kill()
    wait_until(lambda: not job.processes(), "the ranks to go")


def test_one_ranks_own_failure_ends_the_job(job):
    healthy = job.start_rank(0, of=2)
    failing = job.start_rank(1, of=2, data=job.folder / "missing.txt")
    assert "missing.txt" in job.outcome(failing, 1)
    assert re.search(r"rank 0: .*rank 1", job.outcome(healthy, 1))


def test_a_signal_ends_the_wait_for_other_ranks(job):
    waiting = job.start_rank(0, of=2)
    # Being refused shows that rank 0 is up.
    job.outcome(job.start_rank(1, of=3), 1)
    waiting.terminate()
    assert "stopped by a signal: rank 1 never joined" in job.outcome(waiting, 1)
