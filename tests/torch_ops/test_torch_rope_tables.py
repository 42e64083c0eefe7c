"""RoPE gives transformers' formula for whichever table it is handed."""

import pytest
import torch

import stepfuse.torch as sf
from reference.inputs import Maker
from reference.rope import qk_norm_rope, rope
from torch_accuracy import run

# From 8 angles a row, or 16, to the 16 columns of a table.
TABLES = {
    "repeated": lambda angles: angles[..., :8].tile(2),
    "interleaved": lambda angles: angles[..., :8].repeat_interleave(2, -1),
    "all different": lambda angles: angles,
    "two equal axes": lambda angles: angles[..., :4].repeat_interleave(2, -1).tile(2),
}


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

    def theirs(q, k):
        return (qk_norm_rope if normed else rope)(q, k, *meant, style=style, full_width=True)

    torch.testing.assert_close(run(ours, heads), run(theirs, heads))


def _expected(heads, angles):
    return rope(heads, heads, angles.cos(), angles.sin(), style="interleaved", full_width=True)[0]


def test_one_compiled_graph_serves_both_interleaved_conventions():
    heads, angles = Maker("cpu").normal(1, 2, 5, 16), Maker("cpu").normal(1, 5, 16).detach()
    compiled = torch.compile(sf.rope, fullgraph=True, backend="aot_eager")
    meant = TABLES["interleaved"](angles)
    for table in (TABLES["repeated"](angles), meant):
        q, _ = compiled(heads, heads, table.cos(), table.sin(), style="interleaved")
        torch.testing.assert_close(q, _expected(heads, meant))


both_operators = pytest.mark.parametrize("rotate", [sf.rope, sf.qk_norm_rope])


def _interleaved(rotate, heads, angles, **options):
    tables = angles.cos(), angles.sin()
    return run(lambda q, k: rotate(q, k, *tables, style="interleaved", **options), heads)


@both_operators
@pytest.mark.parametrize("table", ["repeated", "interleaved"])
@pytest.mark.parametrize("batch", [(), (1,), (2,)])
@pytest.mark.parametrize("rows", [None, [7, 0, 7], [[7, 0, 2]], [[7, 0, 2], [1, 8, 8]]])
def test_unused_rows_change_nothing(rotate, table, batch, rows, device):
    make = Maker(device)
    heads, angles = [make.normal(2, n, 3, 16) for n in (3, 1)], make.normal(*batch, 9, 16).detach()
    positions = None if rows is None else torch.tensor(rows, dtype=torch.int32, device=device)
    given, meant = TABLES[table](angles), TABLES["interleaved"](angles)
    given[..., 4, :], given[..., 5, :] = torch.nan, angles[..., 5, :]
    torch.testing.assert_close(
        _interleaved(rotate, heads, given, positions=positions),
        _interleaved(rotate, heads, meant, positions=positions, full_width=True),
    )


@pytest.mark.parametrize("batch", [1, 2])
def test_each_section_reads_its_rows(batch, device):
    make = Maker(device)
    heads, angles = [make.normal(2, 3, n, 16) for n in (4, 1)], make.normal(3, batch, 9, 16)
    positions = torch.tensor([[7, 0, 2], [1, 8, 8]], device=device)
    options = {"positions": positions, "mrope_section": [2, 3, 3], "layout": "bshd"}
    given = TABLES["repeated"](angles.detach())
    torch.testing.assert_close(
        _interleaved(sf.rope, heads, given, **options),
        _interleaved(sf.rope, heads, given, **options, full_width=False),
    )


def test_a_nan_spoils_only_its_own_pair(device):
    make = Maker(device)
    heads, angles = make.normal(1, 2, 5, 16), make.normal(1, 5, 16).detach()
    given = TABLES["repeated"](angles)
    given[0, 2, 3] = torch.nan
    q, _ = sf.rope(heads, heads, given.cos(), given.sin(), style="interleaved")
    torch.testing.assert_close(q, _expected(heads, TABLES["interleaved"](given)), equal_nan=True)


@both_operators
@pytest.mark.parametrize("stray", [-1, 9])
def test_a_position_outside_an_interleaved_table(rotate, stray, device):
    heads, table = Maker(device).normal(1, 2, 3, 16), torch.ones(9, 16, device=device)
    options = {"positions": torch.tensor([8, stray, 0], device=device), "style": "interleaved"}
    if device == "cpu":
        with pytest.raises(IndexError, match=f"positions holds {stray}, .* 0 to 8"):
            rotate(heads, heads, table, table, **options)
    else:
        q, _ = rotate(heads, heads, table, table, **options)
        assert q[:, :, 1].isnan().all()
        assert q[:, :, ::2].isfinite().all()


@pytest.mark.parametrize("shape", [(), (4,), (3, 3), (1, 1, 3)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_wrong_positions_are_refused_by_name(shape, dtype):
    heads, table = torch.ones(2, 1, 3, 16), torch.ones(2, 9, 16)
    positions = torch.zeros(shape, dtype=dtype)
    with pytest.raises(ValueError, match="positions has"):
        sf.rope(heads, heads, table, table, positions=positions, style="interleaved")


@both_operators
@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("positions", [None, torch.tensor([[7, 0, 2], [1, 8, 8]])])
def test_memory_does_not_grow_with_the_table(rotate, batch, positions):
    def allocated(rows):
        heads, table = Maker("cpu").normal(2, 1, 3, 16), torch.ones(*batch, rows, 32)[..., ::2]
        with torch.autograd.profiler.profile(profile_memory=True) as seen:
            q, _ = rotate(heads, heads, table, table, positions=positions, style="interleaved")
            q.sum().backward()
        return sum(max(event.self_cpu_memory_usage, 0) for event in seen.function_events)

    assert 0 < allocated(4096) == allocated(16)
