"""The registered operators: opcheck, torch.compile, export and meta tensors."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch import config as functorch_config
from torch._inductor import config as inductor_config
from torch.utils._pytree import tree_map_only

import stepfuse.torch as sf
from reference import CASES, PLAIN
from reference.case import as_tuple
from reference.inputs import Maker
from stepfuse.torch._operators.int8 import int8_mlp_forward, int8_qkv_forward
from stepfuse.torch._runtime.compile_cache import tag_compile_cache
from torch_accuracy import assert_same, check, run
from torch_cases import plain_cases
from torch_recording import DispatchedCalls


@pytest.fixture(autouse=True)
def fresh_compiler():
    """With no cached graph, which would skip the tracing, and no pool of workers to start."""
    torch.compiler.reset()
    with (
        functorch_config.patch(enable_autograd_cache=False),
        inductor_config.patch(compile_threads=1),
    ):
        yield


def test_the_compile_cache_is_keyed_by_the_operators_code(tmp_path):
    assert "stepfuse-" in torch.compiler.config.cache_key_tag
    tags = []
    for code in ("one", "another", "one"):
        (tmp_path / "operator.py").write_text(code)
        with torch.compiler.config.patch(cache_key_tag="the user's"):
            tag_compile_cache(tmp_path)
            tags.append(torch.compiler.config.cache_key_tag)
    assert tags[0] == tags[2] != tags[1]
    assert tags[0].startswith("the user's")


def _without_derivatives(param, grad, exp_avg, exp_avg_sq, positions):
    sf.fill_(grad, "normal", seed=3)
    norm, factor, skip = sf.clip_factor(exp_avg_sq.flatten(), 0.5)
    sf.adamw_(param, grad, exp_avg, exp_avg_sq, 2, grad_factor=factor, skip=skip)
    cos, sin = sf.rope_table(positions, 256)
    return norm, cos, sf.conv_rot_dequantize(*sf.conv_rot_quantize(sin))


def _state(device, rows=5):
    make = Maker(device)
    return [*(make.positive(rows, 4) for _ in range(4)), make.indices(99, rows)]


def _dispatched(function, *inputs):
    with DispatchedCalls() as mode:
        function(*inputs)
    return mode.calls


def _leaf(trainable, x):
    return x.detach().requires_grad_(x.untyped_storage().data_ptr() in trainable)


# Only these reach the backward operators of the linear losses.
_TWO_CALLS = [CASES["linear_cross_entropy-none"], CASES["linear_jsd-none"]]


@plain_cases
def test_opcheck(case, device):
    inputs = case.inputs(Maker(device))
    for op, args in _dispatched(run, case.ours, inputs):
        # A mode sees tensors below autograd. Only a forward operator's inputs have gradients.
        trainable = {x.untyped_storage().data_ptr() for x in inputs if x.requires_grad}
        if "backward" in op.name():
            trainable.clear()
        torch.library.opcheck(op, tree_map_only(torch.Tensor, partial(_leaf, trainable), args))


def _8_bit_calls(device):
    """Not among the cases, whose tolerances are those of wider dtypes."""
    make = Maker(device)
    shapes = (48, 16), (256, 16), (256,), (16, 256)
    x, weight, bias, down = (make.positive(*shape).requires_grad_() for shape in shapes)
    frozen = sf.Int8Weight(weight.detach())

    def layers(x, weight, bias, down):
        return (
            sf.fp8_linear(x, weight),
            sf.int8_linear(x, weight, bias),
            sf.lora_linear(x, frozen, x[:4], weight[:, :4], bias),
            *int8_qkv_forward(x, weight, bias, weight, None, weight, None, True, True)[:3],
            int8_mlp_forward(x, weight, weight, down, False, True)[0],
        )

    return _dispatched(run, layers, [x, weight, bias, down])


def test_opcheck_of_the_rest(device):
    calls = _dispatched(_without_derivatives, *_state(device)) + _8_bit_calls(device)
    calls += [_dispatched(run, case.ours, case.inputs(Maker(device)))[-1] for case in _TWO_CALLS]
    for op, args in calls:
        torch.library.opcheck(op, tuple(x.detach() if torch.is_tensor(x) else x for x in args))


def test_opcheck_reaches_every_operator():
    calls = _dispatched(_without_derivatives, *_state("cpu")) + _8_bit_calls("cpu")
    for case in PLAIN + _TWO_CALLS:
        calls += _dispatched(run, case.ours, case.inputs(Maker("cpu")))
    registered = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("stepfuse::")}
    assert {op.name() for op, _ in calls} == registered


def _backend(device):
    """Inductor's C++ builds would take minutes, and differ only in the code around our calls."""
    return CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")


_COMPILED = [
    *PLAIN,
    *map(
        CASES.get,
        [
            "rms_norm-two-dimensions",
            "group_norm-channels-last",
            "softmax-first-dim",
            "rope-positions",
            "rope-sections",
            "complex_rope",
            "embedding-padding",
            "matmul-broadcast",
            "cross_entropy-denominator",
            "linear_cross_entropy-all-per-token",
            "token_log_probs-alone",
            "kl_div-row-mask",
        ],
    ),
]


@pytest.mark.parametrize("case", _COMPILED, ids=str)
def test_one_graph_serves_every_length(case, device):
    backend = _backend(device)
    compiled = torch.compile(case.ours, fullgraph=True, backend=backend)
    for rows in (5, 10, 13):
        check(case, case.inputs(Maker(device, rows=rows)), function=compiled)
    assert backend.frame_count == 2  # the first length, then any


def test_compiled_updates_write_their_arguments(device):
    compiled = torch.compile(_without_derivatives, fullgraph=True, backend=_backend(device))
    ours, eager = _state(device), _state(device)
    assert_same([*compiled(*ours), *ours], [*_without_derivatives(*eager), *eager])


def test_compiled_loss_reports_and_takes_any_denominator():
    def loss(x, weight, target, denominator, invalid):
        with torch.autocast("cpu", torch.bfloat16):
            return sf.linear_cross_entropy(
                x, weight, target, denominator=denominator, invalid_count=invalid
            )

    backend = _backend("cpu")
    compiled = torch.compile(loss, fullgraph=True, backend=backend)
    inputs = CASES["linear_cross_entropy-sum"].inputs(Maker("cpu"))
    invalid = torch.zeros((), dtype=torch.int32)
    for denominator in (7, 9, 12):
        assert_same(
            [compiled(*inputs, denominator, invalid)], [loss(*inputs, denominator, invalid)]
        )
    assert backend.frame_count == 2
    inputs[2][0, 0] = 999
    assert compiled(*inputs, 5, invalid).isnan()
    assert invalid == 1


def test_export():
    module, x = sf.RMSNorm(8), Maker("cpu").normal(3, 8)
    program = torch.export.export(module, (x,))
    assert torch.ops.stepfuse.rms_norm_forward.default in {n.target for n in program.graph.nodes}
    assert torch.equal(program.module()(x), module(x))


@plain_cases
def test_meta_tensors_give_shapes(case):
    inputs = case.inputs(Maker("cpu"))
    outputs = as_tuple(case.ours(*(x.to("meta") for x in inputs)))
    for meta, real in zip(outputs, as_tuple(case.ours(*inputs)), strict=True):
        assert meta.is_meta
        assert (meta.shape, meta.stride(), meta.dtype) == (real.shape, real.stride(), real.dtype)
