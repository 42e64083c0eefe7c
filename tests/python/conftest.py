from types import SimpleNamespace

import numpy as np
import pytest

from stepfuse import abi
from stepfuse._operator import Operator


@pytest.fixture(scope="session")
def cupy(no_gpu):
    try:
        import cupy

        cupy.cuda.Device(0).synchronize()
    except (ImportError, RuntimeError) as error:
        no_gpu(f"CuPy has no GPU: {error}")
    return cupy


@pytest.fixture(params=["numpy", "cupy"])
def xp(request):
    return np if request.param == "numpy" else request.getfixturevalue("cupy")


@pytest.fixture
def bfloat16():
    return np.dtype(pytest.importorskip("ml_dtypes").bfloat16)


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request):
    name = request.param
    return request.getfixturevalue(name) if name == "bfloat16" else np.dtype(name)


@pytest.fixture
def normal(xp):
    """Makes seeded arrays on the device under test."""
    random = np.random.default_rng(0)
    return lambda *shape, dtype="float32": xp.asarray(random.standard_normal(shape).astype(dtype))


@pytest.fixture
def launches(monkeypatch):
    """What each operator call hands to the library, which still runs it."""
    seen, run = [], Operator.run

    def record(operator, context, args, stream, workspace, size):
        fields = getattr(abi, f"stepfuse_{operator.name}_args").from_buffer_copy(args)
        seen.append(SimpleNamespace(args=fields, stream=stream, max_workspace_bytes=size))
        run(operator, context, args, stream, workspace, size)

    monkeypatch.setattr(Operator, "run", record)
    return seen
