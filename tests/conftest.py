import os
from pathlib import Path

import pytest

_BUILT = Path(__file__).resolve().parents[1] / "build/lib/libstepfuse.so"
os.environ.setdefault("STEPFUSE_LIBRARY", str(_BUILT))
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # The other workers have the other cores.


@pytest.fixture(scope="session")
def no_gpu():
    """Call it with the reason that there is no GPU to use."""
    return pytest.fail if os.environ.get("STEPFUSE_REQUIRE_GPU") == "1" else pytest.skip


@pytest.fixture
def cuda(no_gpu):
    import torch

    if not torch.cuda.is_available():
        no_gpu("PyTorch sees no GPU")
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"
