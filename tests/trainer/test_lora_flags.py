"""What LoRA's flags accept and refuse, on a new run and on a resume."""

import json
import re
import shutil

import pytest

from comparisons import assert_identical
from reference_model import add_tensors, altered_copy, weights_of
from saved_state import checkpoint, contents_of, read_manifest, read_state
from trainer_cli import (
    SMALL,
    VERSION_1,
    VERSION_2,
    VERSION_2_LORA,
    invoke,
    refusal,
    succeed,
    summary_row,
    train,
)

ALL = "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj"
KNOWN = f"choose from {ALL.replace(',', ', ')}, or all-linear"
LORA = {"lora_rank": 3, "lora_alpha": 0.1, "lora_targets": "v_proj,q_proj"}


def targets_of(*words, **flags):
    result = invoke(*words, lora_rank=4, dry_run=True, **SMALL, **flags)
    assert result.returncode == 0, result.stderr
    return summary_row(result.stdout, "model").rpartition(" targets ")[2]


def test_the_summary_gives_the_defaults_and_the_counts(tied):
    flags = {key: tied.flags[key] for key in ("model", "data")} | {"device": "cpu", "dry_run": True}
    log = succeed(lora_rank=8, **flags)
    frozen = sum(weight.numel() for weight in weights_of(tied.model).values())
    trained = 2 * 8 * (2 * (96 + 256) + 2 * (96 + 128) + 3 * (96 + 160))
    model = summary_row(log, "model")
    assert f": {frozen} frozen parameters" in model
    assert model.endswith(f"LoRA: {trained} trained parameters, rank 8, alpha 32, targets {ALL}")
    assert "warm-up to 0.0002," in summary_row(log, "schedule")
    assert ": the adapter, and a checkpoint" in summary_row(log, "output")
    assert "merged model" in summary_row(succeed(lora_rank=8, merge=True, **flags), "output")


@pytest.mark.parametrize(
    ("words", "targets"),
    [
        (["v_proj,q_proj"], "q_proj,v_proj"),
        ([" Q_PROJ, v_proj,q_proj, "], "q_proj,v_proj"),
        (["q_proj,", "v_proj"], "q_proj,v_proj"),
        (["q_proj", "v_proj"], "q_proj,v_proj"),
        (["['q_proj', \"v_proj\"]"], "q_proj,v_proj"),
        (["up_proj", "k_proj", "--lora-targets", "o_proj"], "o_proj"),
        (["All-Linear"], ALL),
    ],
    ids=str,
)
def test_targets_may_be_written_in_many_ways(words, targets):
    assert targets_of("--lora-targets", *words) == targets


@pytest.mark.parametrize("value", ['["v_proj", "q_proj"]', '"q_proj, v_proj"'])
def test_a_file_gives_targets_as_a_list_or_a_string(tmp_path, value):
    (tmp_path / "run.toml").write_text(f"lora_targets = {value}\n")
    assert targets_of(config=tmp_path / "run.toml") == "q_proj,v_proj"
    assert targets_of(config=tmp_path / "run.toml", lora_targets="o_proj") == "o_proj"


@pytest.mark.parametrize(("value", "message"), [("[]", "is empty"), ("[1]", "'1' is not a target")])
def test_a_bad_list_in_a_file_is_named(tmp_path, value, message):
    (tmp_path / "run.toml").write_text(f"lora-rank = 4\nlora-targets = {value}\n")
    assert re.search(f"line 2: .*{message}", refusal(config=tmp_path / "run.toml", **SMALL))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lora_rank": 0}, "--lora-rank: 0 is not between 1 and 4096"),
        ({"lora_rank": 4097}, "--lora-rank: 4097 is not between"),
        ({"lora_alpha": 0}, "--lora-alpha: 0 is not between"),
        ({"lora_targets": "q_proj,lm_head"}, f"--lora-targets: 'lm_head' is not a target; {KNOWN}"),
        ({"lora_targets": ""}, f"--lora-targets: the list is empty; {KNOWN}"),
        ({"lora_targets": " , "}, "--lora-targets: the list is empty"),
        ({"lora_targets": "[]"}, "--lora-targets: "),
        ({"fp8": True}, "does not run with --fp8"),
        ({"int8_backward": True}, "does not run with --int8-backward"),
        ({"optimizer_state": "bf16"}, "--optimizer-state must be fp32"),
        ({"optimizer_state": "int8"}, "--optimizer-state must be fp32"),
        ({"dtype": "bf16", "grad_accum_dtype": "bf16"}, "--grad-accum-dtype must be fp32"),
        ({"dtype": "bf16", "reduce_dtype": "bf16"}, "--reduce-dtype must be fp32"),
        ({"metrics": "run/adapter/metrics"}, "--metrics lies where the run writes run/adapter"),
    ],
    ids=str,
)
def test_bad_flags_are_named_before_anything_is_written(working_folder, flags, message):
    assert message in refusal(output="run", **SMALL | {"lora_rank": 4} | flags)
    assert not list(working_folder.iterdir())


@pytest.mark.parametrize("words", ["--lora-alpha 8", "--lora-targets q_proj", "--merge"])
def test_the_other_flags_need_a_rank(words):
    message = refusal(*words.split(), output="run", **SMALL)
    assert f"{words.split()[0]} requires --lora-rank" in message


def test_a_merge_needs_somewhere_to_go():
    assert "--merge requires --output" in refusal(lora_rank=4, merge=True, **SMALL)


@pytest.mark.parametrize(
    "other", [{"lora_rank": 4}, {"lora_alpha": 2}, {"lora_targets": "k_proj"}, {"merge": True}]
)
def test_ranks_must_agree(job, other):
    flags = LORA | {"output": job.output}
    ranks = [job.start_rank(0, of=2, **flags), job.start_rank(1, of=2, **flags | other)]
    job.assert_all_fail(ranks, "settings differ: --" + next(iter(other)).replace("_", "-"))


@pytest.fixture
def stopped(tied, tmp_path):
    """The flags that resume a run with LoRA."""
    flags = tied.flags | {"device": "cpu", "seq_len": 8, "output": tmp_path / "run"}
    succeed(stop_after=1, **flags, **LORA)
    return flags | {"resume": True}


def test_a_checkpoint_holds_only_the_adapters_and_their_state(stopped):
    folder = checkpoint(stopped["output"], 1)
    manifest = read_manifest(folder)
    assert manifest["lora"] == {"rank": 3, "alpha": 0.1, "targets": ["q_proj", "v_proj"]}
    assert read_state(folder).keys() == {
        f"{kind}/model.layers.{layer}.self_attn.{target}_proj.lora_{factor}.weight"
        for kind in ("weights", "exp_avg", "exp_avg_sq")
        for layer in range(2)
        for target in "qv"
        for factor in "AB"
    }


def test_a_resume_takes_what_is_omitted_from_the_checkpoint(tmp_path, text):
    """The seed too, on which a preset's frozen weights depend."""
    inputs = {"model": "tiny", "data": text, "device": "cpu"}
    flags = inputs | SMALL | LORA | {"steps": 4, "seed": 7, "int8": True, "merge": True}
    succeed(output=tmp_path, metrics=tmp_path / "metrics.jsonl", stop_after=2, **flags)
    straight, resumed = train(**flags), train(tmp_path, resume=True, **inputs)
    assert_identical(resumed, straight)
    assert contents_of(resumed.model_folder) == contents_of(straight.model_folder)


def test_a_resume_takes_the_same_settings_in_other_words(stopped):
    succeed(lora_alpha="1e-1", lora_targets="Q_proj v_proj", **stopped)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lora_rank": 4}, "--lora-rank is 4, but .* was saved with 3"),
        ({"lora_alpha": 32}, "--lora-alpha is 32, but .* was saved with 0.1"),
        ({"lora_targets": "q_proj"}, "--lora-targets is q_proj, but .* with q_proj,v_proj"),
        ({"fp8": True}, "does not run with --fp8"),
        ({"reduce_dtype": "bf16"}, "--reduce-dtype must be fp32"),
    ],
    ids=str,
)
def test_a_resume_refuses_other_settings(stopped, flags, message):
    before = contents_of(stopped["output"])
    assert re.search(message, refusal(**stopped | flags))
    assert contents_of(stopped["output"]) == before


def test_a_resume_refuses_another_base_but_not_one_that_has_moved(stopped, tied, tmp_path):
    moved = altered_copy(tied, tmp_path / "moved")
    succeed(**stopped | {"model": moved})
    add_tensors(moved, {"model.norm.weight": tied.model.model.norm.weight.detach() + 1e-3})
    assert "--resume: --model is weights with checksum" in refusal(**stopped | {"model": moved})


def test_the_merged_model_cannot_stand_in_for_the_base(stopped):
    succeed(merge=True, **stopped)
    message = refusal(**stopped | {"model": stopped["output"] / "model", "steps": 7})
    assert "give the --model that the run started from" in message


@pytest.mark.parametrize("words", ["--lora-rank 4", "--lora-alpha 32", "--merge"])
def test_a_checkpoint_without_lora_cannot_go_on_with_it(tmp_path, words):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    flags = {"model": tmp_path / "initial", "data": tmp_path / "text", "device": "cpu"}
    message = refusal(*words.split(), output=tmp_path, resume=True, **flags)
    assert re.search(f"{words.split()[0]} is given, but .* was saved without LoRA", message)


def test_format_version_2_is_still_read(tmp_path):
    shutil.copytree(VERSION_2_LORA, tmp_path, dirs_exist_ok=True)
    assert read_manifest(checkpoint(tmp_path, 2))["version"] == 2
    flags = {"model": VERSION_2 / "initial", "data": VERSION_2 / "text", "device": "cpu"}
    run = train(tmp_path, resume=True, batch_size=2, **flags)
    expected = json.loads((VERSION_2_LORA / "losses.json").read_text())
    assert run.losses == pytest.approx(expected[2:], rel=1e-5)
