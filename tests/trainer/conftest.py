import shutil
from functools import cache
from pathlib import Path

import pytest

from documents import PackedProblem
from jobs import Job
from reference_model import VARIED, Problem, altered_copy, random_model
from trainer_cli import SMALL, invoke, train


@cache
def why_no_gpu():
    """Any other failure on a GPU is for the tests to report."""
    message = invoke(model="tiny", device="cuda", dtype="fp32", steps=0).stderr
    return message.strip() if "no usable GPU" in message else None


@pytest.fixture(autouse=True)
def working_folder(tmp_path_factory, monkeypatch):
    """Where a run with no --output saves."""
    folder = tmp_path_factory.mktemp("cwd")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture(params=["cpu", "cuda"])
def device(request, no_gpu):
    if request.param == "cuda" and (reason := why_no_gpu()):
        no_gpu(reason)
    return str(request.param)


@pytest.fixture
def job(request, tmp_path):
    """It runs on the test's `device`, or on the CPU if the test has none."""
    device = request.getfixturevalue("device") if "device" in request.fixturenames else "cpu"
    started = Job(tmp_path, device)
    yield started
    started.kill()


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text"
    path.write_bytes(bytes(32 + index**2 % 89 for index in range(2**16)))
    return path


@pytest.fixture
def model_folder(tied, tmp_path):
    """A copy of the tied model's, for a test to change."""
    return altered_copy(tied, tmp_path / "model")


@pytest.fixture(scope="session")
def untied(tmp_path_factory):
    return Problem(tmp_path_factory.mktemp("untied"), random_model(tied=False))


@pytest.fixture(scope="session")
def tied(tmp_path_factory):
    return Problem(tmp_path_factory.mktemp("tied"), random_model(tied=True))


@pytest.fixture(scope="session")
def packed(tmp_path_factory):
    return PackedProblem(tmp_path_factory.mktemp("packed"), random_model(tied=True))


@pytest.fixture(scope="session")
def varied(tmp_path_factory):
    """Makes the problem of a model in VARIED."""

    @cache
    def make(model_type, kind=Problem):
        model = random_model(model_type=model_type, **VARIED[model_type])
        return kind(tmp_path_factory.mktemp(model_type), model)

    return make


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    return train(tmp_path_factory.mktemp("finished"), steps=6, save_every=2, **SMALL)


@pytest.fixture
def output(finished, tmp_path):
    """A run of six steps, with checkpoints of steps 4 and 6."""
    return Path(shutil.copytree(finished.model_folder.parent, tmp_path / "run"))


@pytest.fixture(params=["untied", "tied"])
def problem(request):
    chosen: Problem = request.getfixturevalue(request.param)
    return chosen


@pytest.fixture(scope="session")
def solve(tmp_path_factory):
    """Trains a problem with some of its flags changed. Tests that ask for one run share it."""

    @cache
    def run(problem, **changes):
        return train(tmp_path_factory.mktemp("run"), **(problem.flags | changes))

    return run
