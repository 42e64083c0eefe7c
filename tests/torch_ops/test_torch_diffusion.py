"""A FLUX-style block made of the operators, and the layouts that such models hand over."""

from types import SimpleNamespace

import pytest
import torch

import stepfuse.torch as sf
from reference import CASES, PLAIN
from reference.inputs import Maker
from torch_accuracy import assert_same, gradients, run, upstream_for
from torch_recording import library_calls, pytorch_work

BATCH, TOKENS, HEADS, HEAD_DIM, EPS = 2, (3, 8), 3, 8, 1e-6
WIDTH = HEADS * HEAD_DIM
STREAM_SHAPES = {
    "to_modulations": (WIDTH, 6 * WIDTH),
    "to_qkv": (WIDTH, 3 * WIDTH),
    "qkv_bias": (3 * WIDTH,),
    "q_gain": (HEAD_DIM,),
    "k_gain": (HEAD_DIM,),
    "to_out": (WIDTH, WIDTH),
    "gate_weight": (40, WIDTH),
    "up_weight": (40, WIDTH),
    "down_weight": (WIDTH, 40),
}


PYTORCH = SimpleNamespace(**{case.operator.__name__: case.operator for case in PLAIN})


def _attention(f, q, k, v, cos, sin):
    q, k = f.rope(q, k, cos, sin, style="interleaved", layout="bshd", full_width=True)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    scores = f.scale_add(f.matmul(q, k.mT), alpha=HEAD_DIM**-0.5)
    return f.matmul(f.softmax(scores, -1), v).transpose(1, 2).flatten(2)


def _double_stream_block(f, text, image, condition, cos, sin, *parameters):
    """Text and image tokens have their own weights, and attend to each other."""
    remaining = iter(parameters)
    streams, heads = [], []
    for x in (text, image):
        w = SimpleNamespace(**{name: next(remaining) for name in STREAM_SHAPES})
        shift, scale, *later = f.matmul(condition, w.to_modulations)[:, None].chunk(6, -1)
        normed = f.layer_norm(x, (WIDTH,), eps=EPS, scale=scale, shift=shift)
        qkv = f.modulate(f.matmul(normed, w.to_qkv), None, w.qkv_bias)
        q, k, v = qkv.unflatten(-1, (3, HEADS, HEAD_DIM)).unbind(2)
        q, k = f.rms_norm(q, (HEAD_DIM,), w.q_gain, EPS), f.rms_norm(k, (HEAD_DIM,), w.k_gain, EPS)
        streams.append((x, w, later))
        heads.append((q, k, v))

    joint = _attention(f, *(f.concat(both, 1) for both in zip(*heads, strict=True)), cos, sin)
    outputs = []
    for (x, w, later), attended in zip(streams, f.split(joint, TOKENS, 1), strict=True):
        attention_gate, shift, scale, mlp_gate = later
        x = f.gated_residual(x, attention_gate, f.matmul(attended, w.to_out))
        normed = f.layer_norm(x, (WIDTH,), eps=EPS, scale=scale, shift=shift)
        mlp = f.tiled_mlp(normed, w.gate_weight, w.up_weight, w.down_weight, activation="gelu_tanh")
        outputs.append(f.gated_residual(x, mlp_gate, mlp))
    return tuple(outputs)


def _block_inputs(device):
    make = Maker(device)
    angles = make.draw(sum(TOKENS), HEAD_DIM // 2).repeat_interleave(2, -1)
    shapes = [*STREAM_SHAPES.values()] * 2
    return [
        *(make.normal(BATCH, tokens, WIDTH) for tokens in TOKENS),
        make.normal(BATCH, WIDTH, scale=0.5),
        *(make.put(table, grad=False) for table in (angles.cos(), angles.sin())),
        *(make.normal(*shape, scale=WIDTH**-0.5 if len(shape) > 1 else 1) for shape in shapes),
    ]


def _block_results(f, inputs, upstream, autocast):
    with torch.autocast(inputs[0].device.type, torch.bfloat16, enabled=autocast):
        outputs = _double_stream_block(f, *inputs)
    return [*outputs, *gradients(outputs, inputs, upstream)]


@pytest.mark.parametrize("autocast", [False, True], ids=["fp32", "autocast"])
def test_a_double_stream_block_matches_pytorch(autocast, device):
    inputs = _block_inputs(device)
    upstream = upstream_for(inputs[:2])
    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    exact = _block_results(PYTORCH, wide, [dy.double() for dy in upstream], False)
    theirs, ours = (_block_results(f, inputs, upstream, autocast) for f in (PYTORCH, sf))
    assert len(ours) == 2 + 3 + 2 * len(STREAM_SHAPES)
    for index, (actual, peer, expected) in enumerate(zip(ours, theirs, exact, strict=True)):
        assert (actual.shape, actual.dtype) == (peer.shape, peer.dtype), index
        own_error = (peer - expected).norm() if autocast else 0
        assert (actual - expected).norm() <= 2 * own_error + 1e-5 * expected.norm(), index


@pytest.mark.parametrize("rows", [(2,), (2, 1), (2, 5)])
def test_the_chunks_of_one_projection_are_not_copied(rows):
    make = Maker("cpu")
    x, (shift, scale, gate) = make.normal(2, 5, 8), make.normal(*rows, 24).chunk(3, -1)

    def adaptive(shift, scale, gate):
        y = sf.layer_norm(x, 8, scale=scale, shift=shift)
        y = sf.rms_norm(y, 8, scale=scale, shift=shift)
        return sf.gated_residual(x, gate, sf.modulate(y, scale, shift))

    assert pytorch_work(lambda: adaptive(shift, scale, gate)) == []
    dense = [chunk.contiguous() for chunk in (shift, scale, gate)]
    assert_same(run(adaptive, [shift, scale, gate]), run(adaptive, dense))


@pytest.mark.parametrize(
    "shapes", [[(2, 1, 8), (8,)], [(1, 5, 8), (2, 1, 8)], [(1, 5, 8), (1, 5, 8)]], ids=str
)
def test_modulations_broadcast_to_each_other_and_over_the_batch(shapes, device):
    make = Maker(device)
    inputs = [make.normal(*shape) for shape in [(2, 5, 8), *shapes]]
    expected = run(lambda x, scale, shift: x * (1 + scale) + shift, inputs)
    torch.testing.assert_close(run(sf.modulate, inputs), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, m: sf.modulate(x, m, None),
        lambda x, m: sf.modulate(x, x, m),
        lambda x, m: sf.gated_residual(x, m, x),
        lambda x, m: sf.rms_norm(x, 8, scale=m),
        lambda x, m: sf.layer_norm(x, 8, shift=m),
        lambda x, m: sf.layer_norm(x.unflatten(-1, (2, 4)), (2, 4), scale=m.unflatten(-1, (2, 4))),
    ],
)
@pytest.mark.parametrize(
    ("rows", "leading"),
    [((3, 3), (3,)), ((3, 5, 3), (3,)), ((3, 3, 5), (3, 1)), ((2, 3, 3), (1, 3))],
)
def test_a_modulation_that_would_also_broadcast_is_refused(function, rows, leading):
    x, modulation = (Maker("cpu").normal(*sizes, 8) for sizes in (rows, leading))
    with pytest.raises(ValueError, match="ambiguous"):
        function(x, modulation)


@pytest.mark.parametrize("leading", [(3, 1), (1, 3), (3, 3), (1,), ()])
def test_other_modulations_broadcast_where_batch_equals_tokens(leading):
    x, scale = Maker("cpu").normal(3, 3, 8), Maker("cpu", seed=1).normal(*leading, 8)
    torch.testing.assert_close(sf.modulate(x, scale, None), x * (1 + scale))


def test_a_graph_for_any_length_refuses_the_ambiguous_one():
    compiled = torch.compile(lambda x, m: sf.modulate(x, m, None), backend="eager", dynamic=True)
    x, scale = torch.ones(3, 5, 8), torch.ones(3, 8)
    assert (compiled(x, scale) == 2).all()
    with pytest.raises(ValueError, match="ambiguous"):
        compiled(x[:, :3].contiguous(), scale)


def test_a_modulation_for_each_sample_exports_with_any_length():
    norm, x, scale = sf.RMSNorm(8), Maker("cpu").normal(3, 5, 8), Maker("cpu").normal(3, 8)
    shapes = {"x": {1: torch.export.Dim("tokens", max=64)}, "scale": None}
    program = torch.export.export(norm, (x,), {"scale": scale}, dynamic_shapes=shapes).module()
    assert torch.equal(program(x[:, :4], scale=scale), norm(x[:, :4], scale=scale))


@pytest.mark.parametrize(("name", "index"), [("gated_residual", 2), ("modulate-shift-alone", 0)])
def test_a_gradient_that_is_the_upstream_one_is_not_copied(name, index):
    inputs = CASES[name].inputs(Maker("cpu"))
    outputs = [CASES[name].ours(*inputs)]
    upstream = upstream_for(outputs)
    assert gradients(outputs, inputs, upstream)[index].data_ptr() == upstream[0].data_ptr()


def test_concat_and_split_copy_each_piece_once(device):
    make = Maker(device)
    pieces = [make.normal(2, 3, 4), make.normal(2, 4, 5, dtype=torch.bfloat16).mT]
    with library_calls() as calls:
        whole = sf.concat(pieces, 1)
        parts = sf.split(whole, [3, 5], 1)
    assert [name for name, *_ in calls] == ["copy"] * 4
    assert all(t.is_contiguous() for t in (whole, *parts))
    assert_same(parts, [piece.float() for piece in pieces])
    assert_same(gradients(parts, pieces, [None, parts[1]]), [torch.zeros_like(parts[0]), pieces[1]])


def test_concat_and_split_take_integers_and_have_second_derivatives(device):
    ids = torch.arange(12, device=device).view(3, 4)
    assert torch.equal(sf.concat(sf.split(ids, 3, 1), 1), ids)
    assert torch.equal(sf.concat([ids, ids / 2], 1), torch.cat([ids, ids / 2], 1))

    def second(f, x):
        cubes = f.concat(f.split(x, [1, 3], 1)[::-1], 1) ** 3 * ids
        return torch.autograd.grad(cubes.sum(), x, create_graph=True)

    x = Maker(device).normal(3, 4)
    assert_same(run(lambda x: second(sf, x), [x]), run(lambda x: second(PYTORCH, x), [x]))


@pytest.mark.parametrize("name", ["rope-sections", "complex_rope", "rope-full-width-interleaved"])
def test_rope_takes_tables_as_they_come(name):
    inputs = CASES[name].inputs(Maker("cpu", torch.bfloat16))
    upstream = upstream_for(inputs[:2])
    with library_calls() as calls:
        work = pytorch_work(lambda: gradients(CASES[name].ours(*inputs), inputs, upstream))
    assert (work, [name for name, *_ in calls]) == ([], ["rope_forward", "rope_backward"])


def test_sections_match_qwen2_vl(device):
    from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen

    make, sections = Maker(device), [1, 4, 3]
    parameters = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    config = qwen.Qwen2VLTextConfig(hidden_size=64, num_attention_heads=4)
    config.rope_parameters = parameters
    heads, positions = [make.normal(2, count, 5, 16) for count in (4, 2)], make.indices(9, 3, 2, 5)
    merged = qwen.Qwen2VLRotaryEmbedding(config).to(device)(heads[0], positions)
    planes = sf.rope_table(positions, 16, theta=100.0)
    torch.testing.assert_close(
        run(lambda q, k: sf.rope(q, k, *planes, mrope_section=sections), heads),
        run(lambda q, k: qwen.apply_rotary_pos_emb(q, k, *merged), heads),
    )


@pytest.mark.parametrize("conjugate", [False, True])
def test_complex_tables_match_llama_4(conjugate, device):
    from transformers.models.llama4.modeling_llama4 import apply_rotary_emb

    *heads, table = CASES["complex_rope-table-per-sequence"].inputs(Maker(device))
    inputs = [*heads, table.conj() if conjugate else table]
    torch.testing.assert_close(run(sf.complex_rope, inputs), run(apply_rotary_emb, inputs))
