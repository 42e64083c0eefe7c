"""--fp8, --int8 and --int8-backward, whose rounding the CPU back end shares with a GPU."""

import copy
import itertools
import json
import math
import shutil

import pytest
import torch

from comparisons import assert_identical, first_gradients
from documents import random_documents, write_documents
from reference.models import assert_as_accurate, relative_error
from reference.quantize import fp8_rounded
from reference_model import Problem, random_model
from trainer_cli import (
    PRECISIONS,
    SMALL,
    VERSION_1,
    placed,
    refusal,
    succeed,
    summary_row,
    train,
    train_in_two_parts,
)

INT8_PRECISIONS = ["int8", "int8_backward"]
VARIED_FAMILIES = ["mistral", "gemma3_text", "smollm3"]

# What rounding both operands does to one product: a gradient has 2 bits of mantissa in FP8.
PRODUCT_ERRORS = {"fp8": 0.06, "int8": 0.012, "int8_backward": 0.012}


@pytest.fixture(params=PRECISIONS)
def precision(request):
    return str(request.param)


@pytest.fixture
def unquantised(device):
    common = {"model": "tiny", "dtype": "bf16", "seq_len": 16, "batch_size": 2, "steps": 4}
    return common | {"data": VERSION_1 / "text", "device": device, "deterministic": True}


@pytest.fixture
def flags(unquantised, precision):
    return unquantised | {precision: True}


@pytest.fixture(scope="module")
def qwen2(tmp_path_factory):
    return Problem(tmp_path_factory.mktemp("qwen2"), random_model(tied=False, model_type="qwen2"))


def precision_in(log):
    return summary_row(log, "precision").partition("the blocks' GEMMs ")[2]


def assert_near_the_reference(solve, problem, precision, **flags):
    """A gradient comes through about 16 products, whose errors add as squares."""
    gradients = first_gradients(solve, problem, **flags, **{precision: True})
    errors = {
        name: relative_error(gradients[name], expected)
        for name, expected in problem.reference.first_gradients.items()
    }
    assert 1 / 4 < max(errors.values()) / PRODUCT_ERRORS[precision] < 4, errors


def test_it_follows_bf16_and_exports_bf16(unquantised, flags, precision):
    plain, run = train(**unquantised), train(**flags)
    assert (precision_in(plain.log), precision_in(run.log)) == ("", PRECISIONS[precision])
    assert run.losses != plain.losses
    assert (run.losses[0] == plain.losses[0]) == (precision == "int8_backward")
    assert run.losses == pytest.approx(plain.losses, rel=0.01)
    assert run.grad_norms == pytest.approx(plain.grad_norms, rel=0.1)
    assert {weight.dtype for weight in run.weights.values()} == {torch.bfloat16}


@pytest.mark.parametrize("recompute", ["auto", "mlp", "all"])
def test_recompute_and_resume_change_no_bit(flags, recompute):
    straight = train(recompute="none", **flags)
    options = {"recompute": recompute, "poison_memory": True}
    assert_identical(train_in_two_parts(2, **flags, **options), straight)


def test_ranks_quantise_as_micro_batches_do(tmp_path, flags, device):
    tokens = write_documents(
        tmp_path / "tokens", random_documents([5, 9, 17, 3, 12] * 8, vocab=256)
    )
    flags |= {"data": tokens, "dtype": "fp32", "steps": 1}
    summed = train(grad_accum=2, **flags)
    sharded = train(**flags | placed(device, 2))
    assert sharded.losses == pytest.approx(summed.losses, rel=1e-5)
    assert sharded.grad_norms == pytest.approx(summed.grad_norms, rel=1e-5)


def test_packed_documents_in_micro_batches(solve, packed, device, precision):
    flags = {"device": device, "batch_size": 2, "grad_accum": 2, "poison_memory": True}
    assert_near_the_reference(solve, packed, precision, **flags)


def test_a_qwen2_with_biases(solve, qwen2, device, precision):
    assert_near_the_reference(solve, qwen2, precision, device=device, poison_memory=True)


class Fp8Product(torch.autograd.Function):
    """x weight^T, with the operands of all three GEMMs rounded."""

    @staticmethod
    def forward(ctx, x, weight):
        x, weight = (fp8_rounded(each, torch.float8_e4m3fn).float() for each in (x, weight))
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        dy = fp8_rounded(dy, torch.float8_e5m2).float()
        return dy @ weight, dy.flatten(0, 1).T @ x.flatten(0, 1)


@pytest.mark.parametrize("model_type", VARIED_FAMILIES)
def test_fp8_is_about_as_close_as_its_recipe_where_layers_differ(solve, varied, device, model_type):
    problem = varied(model_type)
    rounding = copy.deepcopy(problem.model)
    for layer in rounding.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda self, x, _: Fp8Product.apply(*x, self.weight))
    problem.loss(rounding, 0).backward()
    theirs = {name: weight.grad for name, weight in rounding.named_parameters()}
    ours = first_gradients(solve, problem, fp8=True, device=device, poison_memory=True)
    assert_as_accurate(ours, theirs, problem.reference.first_gradients)


@pytest.mark.parametrize("precision", INT8_PRECISIONS)
@pytest.mark.parametrize("model_type", VARIED_FAMILIES)
def test_int8_where_layers_differ(solve, varied, device, precision, model_type):
    problem = varied(model_type)
    assert_near_the_reference(solve, problem, precision, device=device, poison_memory=True)


@pytest.mark.parametrize("precision", INT8_PRECISIONS)
def test_int8_takes_any_token_count_and_width(tmp_path, text, flags, unquantised):
    sizes = {"hidden_size": 52, "intermediate_size": 259, "head_dim": 6}
    random_model(tied=False, **sizes).save_pretrained(tmp_path / "start")
    for seq_len in (1, 7, 257):
        changes = {"model": tmp_path / "start", "dtype": "fp32", "steps": 2, "poison_memory": True}
        changes |= {"data": text, "seq_len": seq_len, "batch_size": 1}
        plain, run = train(**unquantised | changes), train(**flags | changes)
        assert run.losses == pytest.approx(plain.losses, rel=0.01)
        assert run.grad_norms == pytest.approx(plain.grad_norms, rel=0.05)


def test_fp8_refuses_other_sizes():
    assert "multiple of 16" in refusal(model="tiny", fp8=True, seq_len=7, batch_size=1)


@pytest.mark.parametrize("outlier", [0, 1e6])
def test_zeros_and_an_outlier_give_no_nan(tmp_path, flags, outlier):
    model = random_model(tied=False)
    with torch.no_grad():
        # This also zeroes the inputs and gradients of the first block's products.
        for layer in model.model.layers[0].modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight.zero_()
        model.model.layers[1].mlp.up_proj.weight[0, 0] = outlier
    model.save_pretrained(tmp_path / "start")
    run = train(**flags | {"model": tmp_path / "start"})
    assert all(map(math.isfinite, run.losses + run.grad_norms))
    assert not any(step["skipped"] for step in run.metrics)
    assert all(weight.isfinite().all() for weight in run.weights.values())


@pytest.mark.parametrize(
    ("name", "value"), [("mlp.down_proj", math.nan), ("post_attention_layernorm", math.inf)]
)
def test_a_nan_or_infinity_is_not_hidden(tmp_path, flags, name, value):
    model = random_model(tied=False)
    model.model.layers[1].get_submodule(name).weight.data.view(-1)[3] = value
    model.save_pretrained(tmp_path / "start")
    assert "nothing was trained" in refusal(**flags | {"model": tmp_path / "start", "steps": 1})


@pytest.mark.parametrize(("first", "second"), list(itertools.combinations(PRECISIONS, 2)))
def test_two_precisions_are_refused_but_the_command_line_wins(tmp_path, first, second):
    small = SMALL | {"seq_len": 16, "dry_run": True}
    one, both = tmp_path / "one.toml", tmp_path / "both.toml"
    one.write_text(f"{first} = true\n{second} = false\n")
    both.write_text(f"{first} = true\n{second} = true\n")
    for given in ({first: True, second: True}, {"config": both}):
        words = refusal(**given, **small).split()
        assert {"--" + name.replace("_", "-") for name in (first, second)} <= set(words)
    assert precision_in(succeed(config=one, **small)) == PRECISIONS[first]
    assert precision_in(succeed(config=one, **{second: True}, **small)) == PRECISIONS[second]


def test_a_resume_keeps_the_precision_unless_another_is_given(tmp_path, precision):
    small = SMALL | {"seq_len": 16, "steps": 2}
    succeed(output=tmp_path / "saved", stop_after=1, **{precision: True}, **small)
    for other in [None, *PRECISIONS]:
        output = shutil.copytree(tmp_path / "saved", tmp_path / str(other))
        log = succeed(output=output, resume=True, **({other: True} if other else {}), **small)
        assert precision_in(log) == PRECISIONS[other or precision]


@pytest.mark.parametrize("precision", INT8_PRECISIONS)
def test_a_version_1_checkpoint_resumes_in_int8(tmp_path, precision):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    flags = {"model": tmp_path / "initial", "data": tmp_path / "text", "device": "cpu"}
    run = train(tmp_path, resume=True, batch_size=2, **{precision: True}, **flags)
    assert precision_in(run.log) == PRECISIONS[precision]
    expected = json.loads((VERSION_1 / "losses.json").read_text())
    assert run.losses == pytest.approx(expected[2:], rel=0.01)
