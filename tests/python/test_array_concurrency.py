"""Threads, streams, CUDA graphs and several GPUs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from threading import Barrier

import numpy as np
import pytest

import array_formulas as formulas
import stepfuse
from array_checks import assert_close, assert_equal, host

RANDOM = np.random.default_rng(0)
X, WEIGHT = (RANDOM.standard_normal(shape, "float32") for shape in [(64, 32), (256, 32)])
TARGET = RANDOM.integers(256, size=64)
SPIN = """extern "C" __global__ void spin() {
  const long long start = clock64();
  while (clock64() - start < 200000000) {}
}"""


def step(x, weight, target, dloss=1.0):
    """The loss and dweight, from a call that needs a workspace."""
    result = stepfuse.linear_cross_entropy_forward(x, weight, target, dweight=True, dloss=dloss)
    return result.loss, result.dweight


def assert_same(actual, expected):
    for array, wanted in zip(actual, expected, strict=True):
        assert_equal(array, wanted)


def test_threads_keep_their_own_results_and_errors(xp):
    threads = 4
    together = Barrier(threads)

    def run(number):
        return [host(array) for array in step(*map(xp.asarray, (X * number, WEIGHT, TARGET)))]

    def work(number):
        together.wait()
        with nullcontext() if xp is np else xp.cuda.Stream(non_blocking=True):
            for _ in range(10):
                assert_same(run(number), alone[number])
                with pytest.raises(stepfuse.InvalidArgumentError, match=f"eps is {-1 - number},"):
                    stepfuse.rms_norm_forward(xp.asarray(X), eps=-1 - number)

    alone = [run(number) for number in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))


def test_work_waits_its_turn_on_the_current_stream(cupy, launches):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        source, weight, target = map(cupy.asarray, (X, WEIGHT, TARGET))
        x = cupy.zeros_like(source)
        # Loading a kernel may wait for the whole device, so each is run before the delay.
        expected = step(source, weight, target)
        cupy.RawKernel(SPIN, "spin")((1,), (1,), ())
        x.data.copy_from_device_async(source.data, source.nbytes, stream)
        assert_same(step(x, weight, target), expected)
    assert {launch.stream for launch in launches} == {stream.ptr}


def test_a_captured_graph_reads_new_values(cupy):
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, weight, target, dloss = map(cupy.asarray, (X, WEIGHT, TARGET, np.ones(1, "float32")))
        step(x, weight, target, dloss)
        with cupy.cuda.using_allocator(pool.malloc):
            stream.begin_capture()
            try:
                captured = step(x, weight, target, dloss)
            finally:
                graph = stream.end_capture()
        for kept in 64, 3, 0:
            target.set(np.where(np.arange(64) < kept, TARGET, -100))
            dloss.set(np.array([kept + 2], "float32"))
            graph.launch(stream)
            assert_same(captured, step(x, weight, target, dloss))


def test_a_call_runs_on_its_arrays_gpu(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        x, weight, target = map(cupy.asarray, (X, np.asfortranarray(WEIGHT), TARGET))
    loss, dweight = step(x, weight, target)
    assert (dweight.device.id, cupy.cuda.get_device_id()) == (1, 0)
    assert_close(loss, formulas.cross_entropy(X.astype(float) @ WEIGHT.T, TARGET))
    with pytest.raises(
        stepfuse.InvalidArgumentError, match="weight is on GPU 0, but x is on GPU 1"
    ):
        step(x, cupy.asarray(WEIGHT), target)
