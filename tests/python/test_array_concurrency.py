"""Threads, streams, CUDA graphs and several GPUs."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

import stepfuse
from array_checks import assert_close, assert_equal, assert_same, evaluate, host
from reference.loss import linear_cross_entropy
from stepfuse._call import Call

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


@pytest.fixture
def stream(cupy):
    """The current stream, which does not wait for the default one."""
    with cupy.cuda.Stream(non_blocking=True) as current:
        yield current


def test_threads_keep_their_own_results_and_errors(xp):
    threads = 4
    together = threading.Barrier(threads)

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


def test_work_waits_its_turn_on_the_current_stream(cupy, stream, launches):
    source, weight, target = map(cupy.asarray, (X, WEIGHT, TARGET))
    x = cupy.zeros_like(source)
    # Loading a kernel may wait for the whole device, so each is run before the delay.
    expected = step(source, weight, target)
    cupy.RawKernel(SPIN, "spin")((1,), (1,), ())
    x.data.copy_from_device_async(source.data, source.nbytes, stream)
    assert_same(step(x, weight, target), expected)
    assert {launch.stream for launch in launches} == {stream.ptr}


def capture(stream, function):
    stream.begin_capture()
    try:
        results = function()
    finally:
        graph = stream.end_capture()
    return graph, results


def wait_for_releases():
    """Each graph has a thread, which ends when it has given the graph's memory back."""
    for thread in threading.enumerate():
        if thread.name == "stepfuse-graph-memory":
            thread.join(30)


def test_a_graph_holds_its_memory_until_it_is_gone(cupy, stream):
    pool = cupy.cuda.MemoryPool()
    inputs = [cupy.asarray(array) for array in (X, np.asfortranarray(WEIGHT), TARGET)]
    expected = step(*inputs)
    with cupy.cuda.using_allocator(pool.malloc):
        graph, captured = capture(stream, lambda: step(*inputs))
    assert pool.free_bytes() == 0
    assert pool.used_bytes() > sum(array.nbytes for array in captured) + WEIGHT.nbytes
    for _ in range(2):
        graph.launch(stream)
        assert_same(captured, expected)
    stream.synchronize()
    del graph, captured
    wait_for_releases()
    assert pool.used_bytes() == 0


def test_a_graph_allocates_its_own_workspace_from_an_async_pool(cupy, stream):
    inputs = [cupy.asarray(array) for array in (X, WEIGHT, TARGET)]
    expected = stepfuse.linear_cross_entropy_forward(*inputs).loss
    loss = cupy.zeros_like(expected)
    with cupy.cuda.using_allocator(cupy.cuda.malloc_async):
        graph, _ = capture(
            stream, lambda: stepfuse.linear_cross_entropy_forward(*inputs, loss=loss).loss
        )
    for _ in range(2):
        graph.launch(stream)
        assert_equal(loss, expected)


class Driver:
    """CUDA's side of one capture."""

    def __init__(self):
        self.destructors, self.retained = [], 0

    def cuStreamGetCaptureInfo_v2(self, *arguments):
        return 0

    def cuUserObjectCreate(self, user_object, pointer, destroy, count, flags):
        self.destructors.append(lambda: destroy(pointer))

    def cuGraphRetainUserObject(self, graph, user_object, count, flags):
        self.retained += count


@pytest.fixture
def driver(monkeypatch):
    """Has calls on NumPy arrays behave as if a graph were capturing them."""
    driver = Driver()
    monkeypatch.setattr("stepfuse._capture._driver", lambda: driver)
    monkeypatch.setattr("stepfuse._arrays.is_capturing", lambda gpu: True)
    monkeypatch.setattr("stepfuse._arrays.is_pooled", lambda value: True)
    return driver


def test_captured_calls_free_nothing_until_the_driver_destroys_the_graph(driver, monkeypatch):
    allocated, empty = [], Call.empty

    def tracked_empty(*arguments):
        array = empty(*arguments)
        allocated.append(weakref.ref(array))
        return array

    monkeypatch.setattr(Call, "empty", tracked_empty)
    for _ in range(2):
        step(X, WEIGHT, TARGET)
    assert [array().dtype.name for array in allocated] == (["float32"] * 3 + ["uint8"]) * 2
    assert driver.retained == 1
    driver.destructors.pop()()
    wait_for_releases()
    assert [array() for array in allocated] == [None] * 8


def _reversed_input(track):
    stepfuse.softmax_forward(track(X.copy())[::-1])


def _input_that_the_library_refuses(track):
    stepfuse.softmax_forward(track(np.asfortranarray(X)))


def _gradient_copied_twice(track):
    x = np.ones((2, 3, 4), "float32").transpose(0, 2, 1)
    statistic = np.ones((2, 2), "float32")
    dy = track(np.ones(x.shape, "float32"))[::-1]
    stepfuse.group_norm_backward(dy, x, 2, None, mean=statistic, rstd=statistic)


def _input_of_a_refused_call(track):
    with pytest.raises(stepfuse.InvalidArgumentError):
        stepfuse.softmax_forward(track(X.copy())[::-1], out=np.empty(1, "float32"))


@pytest.mark.parametrize(
    "call",
    [
        _reversed_input,
        _input_that_the_library_refuses,
        _gradient_copied_twice,
        _input_of_a_refused_call,
    ],
)
def test_a_graph_holds_both_ends_of_each_copy(call, driver, monkeypatch):
    arrays, dense_copy = [], stepfuse._arrays.dense_copy

    def track(array):
        arrays.append(weakref.ref(array))
        return array

    monkeypatch.setattr("stepfuse._arrays.dense_copy", lambda array: track(dense_copy(array)))
    call(track)
    gc.collect()
    alive = [array() is not None for array in arrays]
    driver.destructors.pop()()
    wait_for_releases()
    assert alive == [True, True]
    assert all(array() is None for array in arrays)


def test_a_captured_graph_reads_new_values(cupy, stream):
    x, weight, target, dloss = map(cupy.asarray, (X, WEIGHT, TARGET, np.ones(1, "float32")))
    step(x, weight, target, dloss)
    graph, captured = capture(stream, lambda: step(x, weight, target, dloss))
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
    assert_close(loss, evaluate(linear_cross_entropy, X, WEIGHT, TARGET))
    with pytest.raises(
        stepfuse.InvalidArgumentError, match="weight is on GPU 0, but x is on GPU 1"
    ):
        step(x, cupy.asarray(WEIGHT), target)
