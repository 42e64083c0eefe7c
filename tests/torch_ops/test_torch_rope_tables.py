"""RoPE gives transformers' formula for whichever table it is handed."""

import pytest
import torch
import torch.nn.functional as F

import stepfuse.torch as sf
from torch_accuracy import Maker, run

# From 8 angles a row, or 16, to the 16 columns of a table.
TABLES = {
    "repeated": lambda angles: angles[..., :8].tile(2),
    "interleaved": lambda angles: angles[..., :8].repeat_interleave(2, -1),
    "all different": lambda angles: angles,
    "two equal axes": lambda angles: angles[..., :4].repeat_interleave(2, -1).tile(2),
}


def _formula(x, cos, sin, style):
    if style == "half":
        turned = torch.cat([-x[..., 8:], x[..., :8]], -1)
    else:
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * cos[:, None] + turned * sin[:, None]


@pytest.mark.parametrize("normed", [False, True], ids=["rope", "qk_norm_rope"])
@pytest.mark.parametrize(
    ("style", "table", "full_width", "meant"),
    [
        *(("half", table, None, table) for table in TABLES),
        *(("interleaved", table, None, table) for table in TABLES if table != "repeated"),
        ("interleaved", "repeated", None, "interleaved"),  # as in GLM
        ("interleaved", "repeated", True, "repeated"),
        ("interleaved", "all different", False, "interleaved"),
        ("half", "all different", False, "repeated"),
    ],
)
def test_each_channel_gets_its_angle(normed, style, table, full_width, meant, device):
    make = Maker(device)
    heads, angles = [make.normal(2, n, 5, 16) for n in (3, 1)], make.normal(2, 5, 16).detach()
    given, meant = ((a.cos(), a.sin()) for a in (TABLES[table](angles), TABLES[meant](angles)))
    options = {"style": style} | ({} if full_width is None else {"full_width": full_width})

    def ours(q, k):
        return (sf.qk_norm_rope if normed else sf.rope)(q, k, *given, **options)

    def theirs(*heads):
        return tuple(_formula(F.rms_norm(x, [16]) if normed else x, *meant, style) for x in heads)

    torch.testing.assert_close(run(ours, heads), run(theirs, heads))


def test_one_compiled_graph_serves_both_interleaved_conventions():
    heads, angles = Maker("cpu").normal(1, 2, 5, 16), Maker("cpu").normal(1, 5, 16).detach()
    compiled = torch.compile(sf.rope, fullgraph=True, backend="aot_eager")
    meant = TABLES["interleaved"](angles)
    for table in (TABLES["repeated"](angles), meant):
        q, _ = compiled(heads, heads, table.cos(), table.sin(), style="interleaved")
        torch.testing.assert_close(q, _formula(heads, meant.cos(), meant.sin(), "interleaved"))
