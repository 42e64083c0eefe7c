"""Bad input is refused by name, and nothing runs."""

import pytest
import torch

import stepfuse
import stepfuse.torch as sf
from reference import PLAIN
from reference.inputs import Maker
from torch_cases import plain_cases
from torch_recording import library_calls

X, W, IDS = torch.ones(4, 8), torch.ones(8), torch.zeros(4, dtype=torch.int64)
HEADS, TABLE = torch.ones(1, 2, 4, 8), torch.ones(1, 4, 8)
SCORES = torch.ones(1, 2, 4, 4)
TRAINED = torch.ones(8, requires_grad=True)

REFUSALS = [
    ("normalized_shape is", lambda: sf.rms_norm(X, (4,))),
    ("weight has shape", lambda: sf.rms_norm(X, (8,), W[:7])),
    ("weight has shape", lambda: sf.rms_norm(X, (4, 8), X.T)),
    ("weight has dtype torch.float64", lambda: sf.rms_norm(X, (8,), W.double())),
    ("weight is on meta, expected cpu", lambda: sf.rms_norm(X, (8,), W.to("meta"))),
    ("rounding is 'gemma'", lambda: sf.rms_norm(X, (8,), rounding="gemma")),
    ("eps is -1", lambda: sf.rms_norm(X, (8,), eps=-1.0)),
    ("residual has shape", lambda: sf.add_rms_norm(X, X.T, (8,))),
    ("bias has shape", lambda: sf.layer_norm(X, (4, 8), X, X.T)),
    ("scale has shape", lambda: sf.layer_norm(TABLE, 8, scale=X)),
    ("shift has shape", lambda: sf.rms_norm(X, 8, shift=W[:7])),
    ("shift has shape", lambda: sf.modulate(X, None, TABLE)),
    ("gate has shape", lambda: sf.gated_residual(X, W[0], X)),
    ("residual has shape", lambda: sf.gated_residual(W, W, X)),
    ("tensors is empty", lambda: sf.concat([])),
    ("tensor 1 has shape", lambda: sf.concat([X, X.T])),
    ("tensor 1 is on meta", lambda: sf.concat([X, X.to("meta")])),
    ("dim is -3", lambda: sf.concat([X, X], -3)),
    ("add up to 4", lambda: sf.split(X, [3, 2])),
    ("split_size_or_sections is 0", lambda: sf.split(X, 0)),
    ("norm_weight has shape", lambda: sf.flash_norm_linear(X, W[:7], X)),
    ("weight has shape", lambda: sf.flash_norm_linear(X, None, X.T)),
    ("down_weight has shape", lambda: sf.tiled_mlp(X, X, X, X)),
    ("activation is 'relu'", lambda: sf.tiled_mlp(X, X, X, X.T, activation="relu")),
    ("activation is 'relu'", lambda: sf.TiledMLP(4, 8, activation="relu")),
    ("scores and weight have shapes", lambda: sf.multi_token_attention(X, SCORES)),
    ("stride is 0", lambda: sf.multi_token_attention(SCORES, SCORES, stride=0)),
    ("padding is 'same'", lambda: sf.multi_token_attention(SCORES, SCORES, padding="same")),
    ("square", lambda: sf.multi_token_attention(SCORES, SCORES, padding=(1, 0))),
    ("groups is 3", lambda: sf.MultiTokenAttention(4, 4, 3, groups=3)),
    ("multiple of 256", lambda: sf.conv_rot_quantize(X)),
    ("q has dtype", lambda: sf.conv_rot_dequantize(X.tile(32), W[:4])),
    ("beta is 2", lambda: sf.jsd(X, X, beta=2.0)),
    ("row_mask and labels", lambda: sf.tvd(X, X, row_mask=IDS, labels=IDS)),
    ("temperature is 0", lambda: sf.linear_jsd(X, X, X, X, temperature=0.0)),
    ("layout is 'sbhd'", lambda: sf.rope(HEADS, HEADS, TABLE, TABLE, layout="sbhd")),
    ("mrope_section is", lambda: sf.rope(HEADS, HEADS, TABLE, TABLE, mrope_section=[2, 2])),
    ("freqs_cis has dtype", lambda: sf.complex_rope(HEADS, HEADS, TABLE)),
    ("x has rank 9", lambda: sf.softmax(X.view(1, 1, 1, 1, 1, 1, 1, 4, 8), -1)),
    ("groups is 3", lambda: sf.group_norm(X, 3)),
    ("groups is -1", lambda: sf.group_norm(X, -1)),
    ("up has shape", lambda: sf.swiglu(X, W)),
    ("gate_up has", lambda: sf.packed_swiglu(X[:, :7])),
    ("dim is 2", lambda: sf.softmax(X, 2)),
    ("dim is None", lambda: sf.softmax(TABLE)),
    ("causal needs the last", lambda: sf.softmax(X, 0, causal=True)),
    ("q and k have shapes", lambda: sf.rope(X, X, TABLE, TABLE)),
    ("cos and sin have shapes", lambda: sf.rope(HEADS, HEADS, TABLE, TABLE[..., :4])),
    ("rotary_dim is 7", lambda: sf.rope(HEADS, HEADS, TABLE[..., :7], TABLE[..., :7])),
    ("cos has 3 rows", lambda: sf.rope(HEADS, HEADS, TABLE[:, :3], TABLE[:, :3])),
    ("rotary_dim is 7", lambda: sf.rope_table(IDS, 7)),
    ("or class probabilities of shape", lambda: sf.cross_entropy(X, IDS.float())),
    ("or class probabilities of shape", lambda: sf.cross_entropy(X, X[:1])),
    ("probabilities must be floating", lambda: sf.cross_entropy(X, X.long())),
    ("probabilities must be floating", lambda: sf.cross_entropy(TABLE, TABLE.bool())),
    ("target has dtype U8", lambda: sf.cross_entropy(X, IDS.byte())),
    ("target has type ndarray", lambda: sf.cross_entropy(X, IDS.numpy())),
    ("target has type NoneType", lambda: sf.cross_entropy(X, None)),
    ("weight has type list", lambda: sf.cross_entropy(X, IDS, W.tolist())),
    ("token_weight has type ndarray", lambda: sf.cross_entropy(X, X, token_weight=W.numpy())),
    ("target has type list", lambda: sf.linear_cross_entropy(X, X, IDS.tolist())),
    ("linear_weight has type ndarray", lambda: sf.linear_cross_entropy(X, X.numpy(), IDS)),
    (
        "ignore_index is 0.*token_weight.*denominator",
        lambda: sf.cross_entropy(X, X, ignore_index=0),
    ),
    ("not support prediction_out", lambda: sf.cross_entropy(X, X, prediction_out=IDS)),
    ("not support invalid_count", lambda: sf.cross_entropy(X, X, invalid_count=IDS[0])),
    ("takes only class indices", lambda: sf.linear_cross_entropy(X, X, X @ X.T)),
    ("size_average", lambda: sf.cross_entropy(X, IDS, size_average=True)),
    ("reduction is 'batchmean'", lambda: sf.cross_entropy(X, IDS, reduction="batchmean")),
    ("target has shape", lambda: sf.cross_entropy(X, IDS[:3])),
    ("denominator is set", lambda: sf.cross_entropy(X, IDS, reduction="sum", denominator=2)),
    ("prediction_out has shape", lambda: sf.cross_entropy(X, IDS, prediction_out=IDS.view(2, 2))),
    ("prediction_out has dtype", lambda: sf.cross_entropy(X, IDS, prediction_out=IDS.bfloat16())),
    ("z_loss_out has dtype", lambda: sf.linear_cross_entropy(X, X, IDS, z_loss_out=IDS[0])),
    ("invalid_count has dtype", lambda: sf.embedding(IDS, X, invalid_count=IDS[0].byte())),
    ("invalid_count is on meta", lambda: sf.cross_entropy(X, IDS, invalid_count=IDS[0].to("meta"))),
    ("weight has dtype BF16", lambda: sf.linear_cross_entropy(X, X.bfloat16(), IDS)),
    ("reduce", lambda: sf.kl_div(X, X, reduce=False)),
    ("does not broadcast", lambda: sf.kl_div(W, X)),
    ("max_norm", lambda: sf.embedding(IDS, X, max_norm=1.0)),
    ("scale_grad_by_freq", lambda: sf.embedding(IDS, X, scale_grad_by_freq=True)),
    ("sparse", lambda: sf.embedding(IDS, X, sparse=True)),
    ("padding_idx is 4", lambda: sf.embedding(IDS, X, 4)),
    ("do not multiply", lambda: sf.matmul(X, X)),
    ("out has .* overlap", lambda: sf.fill_(W.expand(4, 8))),
    ("amsgrad", lambda: sf.AdamW([TRAINED], amsgrad=True)),
    ("differentiable", lambda: sf.AdamW([TRAINED], differentiable=True)),
    ("lr has shape", lambda: sf.AdamW([TRAINED], lr=W)),
    ("lr is -1.0", lambda: sf.AdamW([TRAINED], lr=-W[0])),
    ("in a parameter group", lambda: sf.AdamW([{"params": [TRAINED], "max_grad_norm": 1.0}])),
    ("betas is", lambda: sf.AdamW([{"params": [TRAINED], "betas": (0.9, 1.0)}])),
    ("lr is -1", lambda: sf.AdamW([TRAINED], lr=-1)),
    ("state_dtype is", lambda: sf.AdamW([TRAINED], state_dtype=torch.float16)),
    ("max_grad_norm is 0", lambda: sf.AdamW([TRAINED], max_grad_norm=0)),
]


@pytest.mark.parametrize(("message", "call"), REFUSALS, ids=[message for message, _ in REFUSALS])
def test_refusal(message, call):
    with library_calls() as calls, pytest.raises(stepfuse.Error, match=message):
        call()
    assert calls == []


def test_a_gradient_that_does_not_exist_is_not_dropped_silently():
    with pytest.raises(stepfuse.UnsupportedError, match="class_weight requires a gradient"):
        sf.cross_entropy(X, IDS, TRAINED)
    with pytest.raises(stepfuse.UnsupportedError, match="cos requires a gradient"):
        sf.rope(HEADS, HEADS, TABLE * TRAINED, TABLE)
    with pytest.raises(stepfuse.UnsupportedError, match="teacher_weight requires a gradient"):
        sf.linear_jsd(X, X, X, X * TRAINED)


# Attention hands it to PyTorch.
@pytest.mark.parametrize("case", [c for c in PLAIN if "dot_product" not in c.name], ids=str)
def test_float64_is_refused(case):
    inputs = case.inputs(Maker("cpu", torch.float64))
    with library_calls() as calls, pytest.raises(stepfuse.UnsupportedError, match="float64"):
        case.ours(*inputs)
    assert calls == []


@plain_cases
def test_a_cpu_tensor_beside_cuda_ones(case, cuda):
    inputs = case.inputs(Maker(cuda))
    for stray in range(len(inputs) if len(inputs) > 1 else 0):
        mixed = [x.cpu() if i == stray else x for i, x in enumerate(inputs)]
        refused = pytest.raises(stepfuse.InvalidArgumentError, match=r"\w+ is on (cpu|cuda:0), ")
        with library_calls() as calls, refused:
            case.ours(*mixed)
        assert calls == []
    case.ours(*inputs)
