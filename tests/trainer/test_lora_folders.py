"""DIR/adapter and DIR/model are never stale when a run ends, and a user's files are never lost."""

import copy
import json
import shutil

import pytest
from peft import LoraConfig, get_peft_model

from saved_state import checkpoint_names, contents_of
from trainer_cli import ADAPTER_FILE, MODEL_FILE, SMALL, command_line, execute, refusal, succeed

LORA = SMALL | {"lora_rank": 2, "steps": 2}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def save_pefts_adapter(problem, folder):
    config = LoraConfig(target_modules=["q_proj"])
    get_peft_model(copy.deepcopy(problem.model), config).save_pretrained(folder)
    return contents_of(folder)


@pytest.fixture
def adapted(tmp_path):
    """A finished run with LoRA."""
    succeed(output=tmp_path / "adapted", **LORA)
    return tmp_path / "adapted"


def test_an_adapter_alone_is_a_run(tmp_path):
    succeed(output=tmp_path, keep_checkpoints=0, **LORA)
    assert contents_of(tmp_path).keys() == {ADAPTER_FILE, "adapter/adapter_config.json"}
    for flags in (LORA, SMALL):
        assert "already holds a run" in refusal(output=tmp_path, **flags)
    assert "resume that run with --merge" in refusal(**SMALL | {"model": tmp_path})


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_finished_run_can_be_merged_later(adapted, tmp_path, ranks):
    before = contents_of(adapted)
    succeed(output=adapted, resume=True, merge=True, ranks=ranks, **SMALL)
    succeed(output=tmp_path / "at-once", merge=True, **LORA)
    assert contents_of(adapted).items() >= before.items()
    assert contents_of(adapted / "model") == contents_of(tmp_path / "at-once/model")


def test_a_merged_model_stays_only_while_it_is_the_adapters(adapted):
    succeed(output=adapted, resume=True, merge=True, **SMALL)
    merged = contents_of(adapted / "model")
    succeed(output=adapted, resume=True, ranks=2, **SMALL)
    assert contents_of(adapted / "model") == merged
    assert "model was out of date" in succeed(output=adapted, resume=True, steps=3, **SMALL)
    assert names_in(adapted) == ["adapter", "checkpoints", "model.old"]
    assert contents_of(adapted / "model.old") == merged


def test_overwriting_leaves_only_the_new_kind_of_result(output):
    succeed(output=output, overwrite=True, **LORA)
    assert names_in(output) == ["adapter", "checkpoints", "metrics.jsonl"]
    assert checkpoint_names(output) == ["step-00000002"]
    (output / "adapter/README.md").write_text("Mine")
    succeed(output=output, overwrite=True, steps=1, **SMALL)
    assert contents_of(output / "adapter") == {"README.md": b"Mine"}
    succeed(output=output, overwrite=True, **LORA)
    assert (output / ADAPTER_FILE).exists()
    assert not (output / "model").exists()


def test_the_old_model_outlasts_an_overwrite_that_stops(output):
    old = contents_of(output / "model")
    succeed(output=output, overwrite=True, stop_after=1, **LORA)
    assert contents_of(output / "model") == old
    succeed(output=output, resume=True, **SMALL)
    assert not (output / "model").exists()
    assert contents_of(output / "model.old") == old


@pytest.mark.parametrize("flags", [{}, {"merge": True}], ids=["plain", "merge"])
@pytest.mark.parametrize("linked", ["folder", "weights"])
def test_the_base_is_never_overwritten(output, text, tmp_path, flags, linked):
    if linked == "folder":
        (tmp_path / "link").symlink_to(output / "model")
    else:
        shutil.copytree(
            output / "model", tmp_path / "link", ignore=lambda *_: ["model.safetensors"]
        )
        (tmp_path / "link/model.safetensors").symlink_to(output / MODEL_FILE)
    before = contents_of(output)
    flags = LORA | {"model": tmp_path / "link", "data": text} | flags
    assert "choose another --output" in refusal(output=output, overwrite=True, **flags)
    assert contents_of(output) == before


@pytest.mark.parametrize("mode", ["resume", "overwrite"])
def test_a_users_files_stay_in_the_adapter(adapted, mode):
    config = adapted / "adapter/adapter_config.json"
    config.write_text(edited := json.dumps(json.loads(config.read_text()) | {"lora_dropout": 0.1}))
    (adapted / "adapter/README.md").write_text("Mine")
    weights = (adapted / ADAPTER_FILE).read_bytes()
    succeed(output=adapted, **LORA | {"steps": 3, mode: True})
    after = contents_of(adapted / "adapter")
    assert (after["README.md"], after["adapter_config.json.kept"]) == (b"Mine", edited.encode())
    assert after["adapter_model.safetensors"] != weights


@pytest.mark.parametrize("mode", ["resume", "overwrite"])
def test_an_adapter_that_is_not_ours_is_never_replaced(adapted, tied, mode):
    save_pefts_adapter(tied, adapted / "adapter")
    before = contents_of(adapted)
    flags = SMALL if mode == "resume" else LORA
    assert "adapter was not written by" in refusal(output=adapted, **flags, **{mode: True})
    assert contents_of(adapted) == before


def test_a_run_without_lora_leaves_anothers_adapter_alone(output, tied):
    theirs = save_pefts_adapter(tied, output / "adapter")
    succeed(output=output, overwrite=True, steps=1, **SMALL)
    assert contents_of(output / "adapter") == theirs


def test_an_adapter_that_appears_during_the_run_is_not_replaced(job, tied):
    with job.held_in_training(output=job.output, lora_rank=2) as process:
        theirs = save_pefts_adapter(tied, job.output / "adapter")
    assert f"this run's adapter is in {job.output}/adapter.other" in job.outcome(process, 1)
    assert contents_of(job.output / "adapter") == theirs


def test_a_base_that_changes_during_the_run_is_not_merged(job, tied, model_folder):
    flags = {"model": model_folder, "data": tied.flags["data"], "lora_rank": 2, "merge": True}
    with (
        job.held_in_training(output=job.output, **flags) as process,
        (model_folder / "model.safetensors").open("r+b") as weights,
    ):
        weights.seek(-4, 2)
        weights.write(bytes(4))
    assert "have changed during the run" in job.outcome(process, 1)
    assert names_in(job.output) == ["adapter", "checkpoints"]


def test_only_a_merge_needs_room_for_a_model(tmp_path):
    if not shutil.which("prlimit"):
        pytest.skip("there is no prlimit")
    limited = ["prlimit", f"--fsize={2**20}", *command_line(output=tmp_path, **LORA)]
    assert "no room" in execute([*limited, "--merge"]).stderr
    assert execute(limited).returncode == 0
    assert not (tmp_path / MODEL_FILE).exists()
