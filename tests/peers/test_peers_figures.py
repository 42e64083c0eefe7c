"""The arithmetic behind the comparison's verdicts."""

import json

import pytest
import torch

from peers.cases import FURTHER, HEADLINE, Case
from peers.floor import parameter_count, phases_of
from peers.kernels import MOST_ERROR, Kernels, error_against_eager
from peers.operators import liger_chunking, reference
from peers.plan import MODELS, jobs, parse_arguments
from peers.run_file import RunFile
from peers.targets import kernel_speedup, targets, total_speedup


def passes(forward, backward, status="ok"):
    return {"status": status, "forward_us": forward, "backward_us": backward}


def step(contender, tokens, ms, layers=36, **more):
    row = {"contender": contender, "operator": "step", "case": f"step {tokens}", "status": "ok"}
    return row | {"tokens": tokens, "ms": ms, "layers": layers, **more}


@pytest.fixture
def verdict(tmp_path):
    def find(name, rows, card="NVIDIA H200"):
        path = tmp_path / "run.json"
        path.write_text(json.dumps({"options": {}, "machine": {"card": card}, "rows": rows}))
        (target,) = (target for target in targets(RunFile(path)) if name in target.name)
        return target.verdict

    return find


def test_the_floors_bound_depends_on_the_card(verdict):
    rows = [step("stepfuse-train", 4096, 107), step("floor", 4096, 100)]
    assert verdict("floor's, 4,096", rows) == "missed"
    assert verdict("floor's, 4,096", rows, card="NVIDIA H100 80GB HBM3") == "met"


def test_models_of_different_depths_are_not_compared(verdict):
    rows = [step("stepfuse-train", 4096, 100), step("floor", 4096, 100, layers=2)]
    assert verdict("floor's, 4,096", rows) == "not measured"


def test_a_cut_down_model_meets_no_target(verdict):
    rows = [step("stepfuse", 4096, 1, layers=2), step("liger", 4096, 2, layers=2)]
    assert verdict("speed over Liger's, 4,096", rows) == "not measured"


@pytest.mark.parametrize(("recompute", "expected"), [("none", "met"), ("mlp", "missed")])
def test_memory_saved_by_recomputing_does_not_count(verdict, recompute, expected):
    rows = [step("stepfuse-train", 8192, 1, peak_bytes=70 * 2**30, recompute=recompute)]
    assert verdict("no GEMM recomputed, 8,192", rows) == expected


def test_fp8_counts_only_for_its_own_targets(verdict):
    rows = [step("compile", 4096, 150), step("stepfuse-train-fp8", 4096, 100)]
    assert verdict("torch.compile's in bf16, 4,096", rows) == "met"
    assert verdict("torch.compile's, 4,096", rows) == "not measured"


def test_the_best_peer_is_chosen_for_each_pass():
    peers = {"liger": passes(1, 9), "compile": passes(9, 2), "quack": {"status": "unavailable"}}
    assert kernel_speedup({"stepfuse": passes(3, 3), **peers}) == 0.5
    assert kernel_speedup({"stepfuse": passes(3, 3, "inaccurate"), **peers}) is None


def test_the_kernels_mean_needs_every_case(verdict):
    rows = [
        {"contender": name, "operator": case.operator, "case": case.name} | passes(us, us)
        for case in HEADLINE
        for name, us in (("stepfuse", 1), ("liger", 2), ("compile", 3))
    ]
    assert verdict("geometric mean", rows) == "met"
    assert verdict("geometric mean", rows[3:]) == "not measured"
    without_liger = [row for row in rows if row["contender"] != "liger"]
    assert verdict("geometric mean", without_liger) == "not measured"


def test_a_peer_with_no_backward_work_lends_that_to_no_other():
    peers = {"liger": passes(9, 0), "compile": passes(2, 4), "quack": {"status": "refused"}}
    assert total_speedup({"stepfuse": passes(1, 2), **peers}) == 2
    assert total_speedup({"stepfuse": passes(1, 2, "inaccurate"), **peers}) is None


def test_the_further_operators_verdict_is_that_of_the_worst(verdict):
    rows = [
        {"contender": name, "operator": case.operator, "case": case.name} | passes(us, us)
        for case in FURTHER
        for name, us in (("stepfuse", 2), ("liger", 3), ("compile", 4))
    ]
    assert verdict("Further", rows) == "met"
    assert verdict("Further", rows[3:]) == "not measured"
    assert verdict("Further", [*rows[:-1], rows[-1] | passes(1, 1)]) == "missed"


def test_operators_are_chosen_by_name_or_by_set():
    def planned(operators):
        options = parse_arguments(["--parts", "kernels", "--operators", operators])
        found = [case for job in jobs(options) if job.contender == "compile" for case in job.cases]
        return sorted(case.name for case in found)

    assert planned("further") == sorted(case.name for case in FURTHER)
    assert planned("swiglu,jsd") == ["jsd 2048x151936", "swiglu 16384x12288"]
    with pytest.raises(SystemExit):
        planned("swish")


def test_a_refusal_is_told_from_a_failure():
    def measure(message):
        def raises(_):
            raise RuntimeError(message)

        kernels = Kernels("eager", parse_arguments(["--device", "cpu"]))
        kernels.operators["sparsemax"] = raises
        return kernels.measure(Case("sparsemax", (4, 16)))

    assert measure("n = 151936 exceeds the recommended Triton blocksize")["status"] == "refused"
    with pytest.raises(RuntimeError, match="illegal memory access"):
        measure("an illegal memory access was encountered")


def test_ligers_attention_is_checked_against_one_that_reads_no_later_row():
    scores, weight, bias = torch.zeros(1, 1, 8, 8), torch.ones(1, 1, 3, 3), torch.zeros(1)
    changed = scores.clone()
    changed[..., 5, 0] = 3

    def first_changed_row(contender):
        attend = reference(contender, "multi_token_attention")
        differs = attend(scores, weight, bias) != attend(changed, weight, bias)
        return int(differs[0, 0].nonzero()[0, 0])

    assert (first_changed_row("compile"), first_changed_row("liger")) == (4, 5)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x.softmax(0),
        lambda x: x.softmax(-1) * torch.nan,
        lambda x: x.softmax(-1).detach() + 0 * x,
    ],
    ids=["output", "nan", "gradient"],
)
def test_a_wrong_kernel_is_noticed(wrong):
    assert error_against_eager(wrong, Case("softmax", (4, 16)), "cpu") > MOST_ERROR


@pytest.mark.parametrize("tokens", [2048, 4096, 8192, 16384, 32768])
def test_liger_gets_the_chunks_that_were_asked_for(tokens):
    assert liger_chunking(tokens, 4096, 151936, 2048)["chunk_tokens"] == 2048
    assert liger_chunking(tokens, 4096, 151936, 1)["chunk_mem_const"] == 1


def test_the_floor_counts_every_parameter():
    assert parameter_count(MODELS["qwen3-8b"]) == 8_190_735_360


def test_the_floor_does_six_flops_for_each_weight_and_token():
    from torch.utils.flop_counter import FlopCounterMode

    sizes, tokens = MODELS["tiny"], 8
    with FlopCounterMode(display=False) as counter:
        for part, run in phases_of(sizes, tokens, 1, "cpu"):
            if part == "gemm":
                run()
    gains = sizes.layers * 2 * (sizes.hidden + sizes.head_dim) + sizes.hidden
    weights = parameter_count(sizes) - gains - sizes.vocab * sizes.hidden
    assert counter.get_total_flops() == 6 * weights * tokens
