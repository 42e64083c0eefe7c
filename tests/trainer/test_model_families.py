"""Each family's checkpoints against transformers."""

from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM

from comparisons import (
    assert_as_close_as_pytorchs_bf16,
    assert_gpu_attention_is_fused,
    assert_gradients_match,
    assert_identical,
    assert_matches,
    first_gradients,
)
from documents import PackedProblem
from reference_model import VARIED, Problem, altered_copy, edit_config, load_export, random_model
from trainer_cli import divided, placed, refusal, train, train_in_two_parts

# The original length is short, so that every band of frequencies matters within a sequence.
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 64}
SCALINGS = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | STRETCHED,
    "yarn": {"rope_type": "yarn"} | STRETCHED,
    "tuned-yarn": {"rope_type": "yarn", "beta_fast": 8, "beta_slow": 2, "truncate": False}
    | {"attention_factor": 1.3}
    | STRETCHED,
    "mscale-yarn": {"rope_type": "yarn", "mscale": 2.0, "mscale_all_dim": 0.5} | STRETCHED,
}
THETA = 5e4
ONE_STEP = {"device": "cpu", "steps": 1, "validate_every": 0}


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """As in most such checkpoints, config.json has no head_dim, which is hidden / heads."""

    @cache
    def make(model_type, scaling="default", tied=False, **options):
        rope = SCALINGS[scaling] | {"rope_theta": THETA}
        shape = {"hidden_size": 128, "head_dim": 32, "max_position_embeddings": 256}
        model = random_model(tied, model_type, rope_parameters=rope, **shape | options)
        folder = tmp_path_factory.mktemp(model_type)
        problem = Problem(folder, model)
        edit_config(folder / "model", "head_dim")
        return problem

    return make


def assert_export_is_the_model(problem, run):
    model = load_export(run)
    assert type(model) is type(problem.model)
    assert model.config.architectures == [type(model).__name__]
    tokens = problem.tokens[None, :128]
    assert torch.equal(model(tokens).logits, problem.model_with(run.weights)(tokens).logits)


@pytest.mark.parametrize(
    ("kind", "grad_accum"),
    [
        (("qwen2", "default", False), 1),
        (("qwen2", "yarn", True), 2),
        (("llama", "default", True), 1),
        (("llama", "linear", False), 4),
        (("llama", "llama3", True), 2),
        (("llama", "yarn", False), 1),
    ],
    ids=str,
)
def test_training_matches_transformers_which_loads_the_export(
    solve, family, device, kind, grad_accum
):
    problem = family(*kind)
    run = solve(problem, **divided(4, device, grad_accum=grad_accum), poison_memory=True)
    assert_matches(run, problem.reference)
    assert_export_is_the_model(problem, run)


@pytest.mark.parametrize("kind", [("qwen2", "default", False), ("llama", "llama3", True)], ids=str)
def test_two_ranks_and_a_resume_match_transformers(family, device, kind):
    problem = family(*kind)
    changes = placed(device, 2) | {"batch_size": 1, "grad_accum": 2, "recompute": "all"}
    run = train_in_two_parts(3, **problem.flags | changes)
    assert_matches(run, problem.reference)
    assert_export_is_the_model(problem, run)


@pytest.mark.parametrize("model_type", ["qwen2", "llama"])
def test_every_gradient_matches_on_packed_documents(tmp_path, solve, device, model_type):
    """Adam hides a gradient's scale, so the trained weights alone would not show a wrong one."""
    rope = SCALINGS["llama3"] | {"rope_theta": THETA}
    problem = PackedProblem(tmp_path, random_model(False, model_type, rope_parameters=rope))
    problem.reference = problem.train_in_pytorch(torch.float32, steps=1)
    flags = {"device": device, "batch_size": 2, "grad_accum": 2, "validate_every": 0}
    gradients = first_gradients(solve, problem, **flags)
    assert_gradients_match(gradients, problem.reference.first_gradients)
    gradients = first_gradients(solve, problem, dtype="bf16", **flags)
    assert_as_close_as_pytorchs_bf16(gradients, problem)


@pytest.mark.parametrize("kind", [Problem, PackedProblem], ids=["unpacked", "packed"])
@pytest.mark.parametrize("model_type", VARIED)
def test_every_gradient_matches_where_layers_differ(solve, varied, device, model_type, kind):
    problem = varied(model_type, kind)

    def solve_and_check(problem, **changes):
        run = solve(problem, **changes)
        assert_gpu_attention_is_fused(run, device)
        return run

    flags = {"device": device, "validate_every": 0, "poison_memory": True}
    gradients = first_gradients(solve, problem, **flags)
    assert_gradients_match(gradients, problem.reference.first_gradients)
    gradients = first_gradients(solve_and_check, problem, dtype="bf16", **flags)
    assert_as_close_as_pytorchs_bf16(gradients, problem)


@pytest.mark.parametrize(
    ("model_type", "kind", "ranks", "recompute"),
    [
        ("mistral", Problem, 2, "auto"),
        ("mistral", PackedProblem, 1, "attention"),
        ("gemma3_text", Problem, 1, "mlp"),
        ("gemma3_text", PackedProblem, 2, "attention"),
        ("smollm3", Problem, 2, "attention"),
        ("smollm3", PackedProblem, 1, "auto"),
        ("qwen2", Problem, 1, "all"),
        ("qwen3", PackedProblem, 1, "none"),
    ],
)
def test_a_resumed_run_and_its_export_match_where_layers_differ(
    varied, device, model_type, kind, ranks, recompute
):
    problem = varied(model_type, kind)
    changes = divided(4, device, ranks, grad_accum=2) | {"recompute": recompute}
    run = train_in_two_parts(3, poison_memory=True, **problem.flags | changes)
    assert_matches(run, problem.reference)
    assert_export_is_the_model(problem, run)


OLDER_GEMMA = {"rope_theta": 7e4, "rope_local_base_freq": 200, "sliding_window_pattern": 1}


@pytest.mark.parametrize(
    ("model_type", "removed", "changes"),
    [
        ("mistral", ["sliding_window", "rope_parameters"], {}),
        ("mistral", [], {"sliding_window": None}),
        ("mistral", [], {"layer_types": ["full_attention", "sliding_attention"]}),
        (
            "gemma3_text",
            ["rope_parameters", "layer_types"],
            OLDER_GEMMA | {"rope_scaling": SCALINGS["yarn"]},
        ),
        ("gemma3_text", ["rope_parameters"], OLDER_GEMMA | {"rope_scaling": SCALINGS["linear"]}),
        ("gemma3_text", ["rope_parameters", "query_pre_attn_scalar", "pad_token_id"], {}),
        ("gemma3_text", ["layer_types", "sliding_window_pattern", "tie_word_embeddings"], {}),
        ("smollm3", ["rope_parameters", "no_rope_layers", "layer_types"], {}),
        ("smollm3", ["layer_types", "tie_word_embeddings"], {"no_rope_layers": [0, 1]}),
        ("smollm3", ["layer_types"], {"use_sliding_window": False}),
        ("qwen2", ["layer_types"], {}),
        ("qwen3", ["layer_types", "max_window_layers"], {}),
    ],
    ids=str,
)
def test_older_spellings_and_absent_keys_mean_what_they_do_to_transformers(
    tmp_path, varied, model_type, removed, changes
):
    folder = edit_config(altered_copy(varied(model_type), tmp_path / "model"), *removed, **changes)
    problem = Problem(tmp_path / "loaded", AutoModelForCausalLM.from_pretrained(folder))
    run = train(**problem.flags | ONE_STEP | {"model": folder})
    expected = problem.train_in_pytorch(torch.float32, steps=1)
    assert run.losses == pytest.approx(expected.losses, rel=1e-5)
    assert run.grad_norms == pytest.approx(expected.grad_norms, rel=1e-5)
    tokens = problem.tokens[None, :128]
    assert torch.equal(
        load_export(run)(tokens).logits, problem.model_with(run.weights)(tokens).logits
    )


def test_gemmas_embedding_scale_is_rounded_as_the_weights_are(tmp_path, device):
    """bf16 moves sqrt(76) by 0.35%. With idle blocks and a huge eps, the logits follow it."""
    options = VARIED["gemma3_text"] | {"tied": False, "hidden_size": 76, "rms_norm_eps": 1e4}
    model = random_model(model_type="gemma3_text", **options)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "_proj" in name:
                parameter.zero_()
        model.lm_head.weight.mul_(1e4)
    problem = Problem(tmp_path, model)
    run = train(**problem.flags | ONE_STEP | {"device": device, "dtype": "bf16"})
    expected = problem.train_in_pytorch(torch.bfloat16, steps=1)
    assert run.losses == pytest.approx(expected.losses, rel=1e-4)


@pytest.mark.parametrize(
    ("model_type", "change", "name"),
    [
        ("gemma3_text", {"model_type": "gemma3", "text_config": {}}, "a multimodal model"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma3_text", {"sliding_window": None}, "sliding_window"),
        ("gemma3_text", {"rope_parameters": SCALINGS["linear"]}, "rope_parameters.factor"),
        ("gemma3_text", {"rope_scaling": SCALINGS["yarn"]}, "rope_scaling"),
        ("mistral", {"hidden_act": "gelu"}, "hidden_act"),
        ("smollm3", {"attention_bias": True}, "attention_bias"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("smollm3", {"use_sliding_window": False}, "the model has no sliding window"),
    ],
)
def test_other_kinds_of_layer_are_refused_by_name(tmp_path, varied, model_type, change, name):
    folder = altered_copy(varied(model_type), tmp_path / "model", **change)
    assert name in refusal(model=folder, device="cpu", dry_run=True).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("model_type", "change", "name"),
    [
        ("mistral", {"sliding_window": 10}, "sliding_window"),
        ("gemma3_text", {"query_pre_attn_scalar": 64}, "scale of attention"),
        ("smollm3", {"no_rope_layers": [1, 1]}, "list of layers without RoPE"),
    ],
)
def test_a_resume_with_other_layers_is_refused(tmp_path, varied, model_type, change, name):
    flags = varied(model_type).flags | ONE_STEP | {"save_every": 1}
    train(tmp_path / "run", **flags)
    other = altered_copy(varied(model_type), tmp_path / "model", **change)
    changes = {"model": other, "output": tmp_path / "run"}
    assert f"--resume: the model's {name}" in refusal(resume=True, **flags | changes)


def test_a_resume_with_another_family_is_refused_by_its_name(tmp_path, varied):
    flags = varied("qwen3").flags | ONE_STEP
    train(tmp_path, **flags)
    other = {"model": varied("gemma3_text").flags["model"], "output": tmp_path}
    assert "the model's model_type is gemma3_text, but" in refusal(resume=True, **flags | other)


@pytest.mark.parametrize("scaling", [name for name in SCALINGS if name != "default"])
def test_rope_scaling_is_read_as_older_transformers_wrote_it(tmp_path, family, scaling):
    problem = family("llama", scaling)
    older = dict(SCALINGS[scaling])
    if scaling != "llama3":
        older["type"] = older.pop("rope_type")
    folder = altered_copy(problem, tmp_path / "model")
    edit_config(folder, "rope_parameters", rope_scaling=older, rope_theta=THETA)
    run = train(**problem.flags | ONE_STEP | {"model": folder})

    expected = problem.train_in_pytorch(torch.float32, steps=1)
    assert run.losses == pytest.approx(expected.losses, rel=1e-5)
    assert run.grad_norms == pytest.approx(expected.grad_norms, rel=1e-5)
    unscaled = family("llama", "default", False)
    assert run.losses[0] != pytest.approx(unscaled.loss(unscaled.model, 0).item(), rel=1e-4)
    assert_export_is_the_model(problem, run)


def test_a_resume_with_other_scaling_is_refused(tmp_path, family):
    flags = family("llama", "linear").flags | ONE_STEP | {"save_every": 1}
    train(tmp_path, **flags)
    other = {"model": family("llama", "yarn").flags["model"], "output": tmp_path}
    assert "--resume: the model's rope" in refusal(resume=True, **flags | other)


@pytest.mark.parametrize(
    ("model_type", "change", "name"),
    [
        ("llama", {"model_type": "gemma2"}, "gemma2"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"attention_dropout": 0.1}, "attention_dropout"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ("llama", {"rope_scaling": {"type": "longrope", "factor": 2}}, "longrope"),
        ("llama", {"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ("llama", {"rope_parameters": {"rope_type": "llama3"} | STRETCHED}, "_freq_factor"),
        ("llama", {"use_sliding_window": True, "sliding_window": 16}, "use_sliding_window"),
        ("qwen2", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen2", {"model_type": "llama"}, "_proj.bias has no place"),
        ("llama", {"model_type": "qwen2"}, "_proj.bias is missing"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, family, model_type, change, name):
    folder = altered_copy(family(model_type, "default", False), tmp_path / "model", **change)
    assert name in refusal(model=folder, device="cpu", dry_run=True).replace(str(tmp_path), "")


def test_options_that_change_nothing_are_accepted(tmp_path, solve, family):
    """Qwen2.5's own config.json names a window that it does not use."""
    problem = family("qwen2", "default", False)
    idle = {"sliding_window": 16, "use_sliding_window": False, "max_window_layers": 1}
    folder = altered_copy(problem, tmp_path / "model", rope_scaling=None, use_mrope=False, **idle)
    assert_identical(solve(problem, model=folder, **ONE_STEP), solve(problem, **ONE_STEP))
