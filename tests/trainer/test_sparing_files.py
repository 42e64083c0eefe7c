"""A run replaces only what a run wrote."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from reference_model import altered_copy
from saved_state import checkpoint, checkpoint_names, contents_of
from trainer_cli import FIXTURES, SMALL, refusal, succeed, train


def write_files(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)


@pytest.mark.parametrize(
    "contents",
    [
        b'{"messages": [{"role": "user", "content": "Hello"}]}\n',
        b'{"step": 1, "loss": 2.5}\n',
        b'{"step": "Boil the water."}',
        b"\x00\x01\x02",
        None,
    ],
    ids=["chats", "another-log", "a-recipe", "binary", "metrics-with-a-note"],
)
@pytest.mark.parametrize("mode", ["overwrite", "resume"])
def test_only_a_metrics_file_is_replaced(output, contents, mode):
    path = output / "mine.jsonl"
    path.write_bytes(contents or (output / "metrics.jsonl").read_bytes() + b"This run was best.\n")
    before = contents_of(output)
    message = refusal(output=output, metrics=path, steps=7, **SMALL, **{mode: True})
    assert f"--metrics would overwrite {path}, which is not a metrics file" in message
    assert contents_of(output) == before


@pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda text: "\ufeff" + text, id="byte-order-mark"),
        pytest.param(lambda text: text.replace("\n", "\r\n").rstrip(), id="crlf-and-no-last-end"),
        pytest.param(lambda text: "\n" + text.replace("\n", "\n\n"), id="blank-lines"),
        pytest.param(lambda text: text.replace(" ", ""), id="compact"),
    ],
)
def test_metrics_that_were_saved_again_keep_their_history(finished, output, save):
    path = output / "metrics.jsonl"
    path.write_bytes(save(path.read_text()).encode())
    run = train(output, resume=True, steps=7, **SMALL)
    assert run.metrics[:6] == finished.metrics
    assert [step["step"] for step in run.metrics] == list(range(1, 8))


@pytest.mark.parametrize("name", ["model", "checkpoints", "model/config.json"])
def test_metrics_cannot_take_the_place_of_the_runs_own_files(name):
    assert "--metrics lies where" in refusal(output="run", metrics=f"run/{name}", **SMALL)


@pytest.mark.parametrize(("flag", "ranks"), [("metrics", 1), ("output", 2)])
def test_two_runs_cannot_write_to_one_place(job, flag, ranks):
    place = {flag: getattr(job, flag)}
    job.start_training(ranks=ranks, **place)
    assert "another run is writing" in refusal(steps=1, **place, **SMALL)


@pytest.mark.parametrize("mode", ["resume", "overwrite"])
def test_a_users_files_stay_in_the_model_and_in_old_checkpoints(output, mode):
    mine = {"model/README.md": b"Mine", "model/.git/HEAD": b"main", "model.partial/notes": b"Draft"}
    mine |= {"checkpoints/step-best.partial/notes": b"Keep", "checkpoints/best.pt": b"Another's"}
    write_files(output, mine | {"checkpoints/step-00000004/scores.txt": b"0.9"})
    weights = (output / "model/model.safetensors").read_bytes()
    succeed(output=output, steps=8, **SMALL, **{mode: True})
    after = contents_of(output)
    assert after.items() >= mine.items()
    assert after["model/model.safetensors"] != weights
    assert contents_of(output / "checkpoints/step-00000004.kept") == {"scores.txt": b"0.9"}


def test_a_file_that_the_user_edited_is_kept_beside_the_new_one(output):
    config = output / "model/config.json"
    original = config.read_text()
    for steps, kept in [(7, "config.json.kept"), (8, "config.json.2.kept")]:
        config.write_text(edited := json.dumps(json.loads(original) | {"note": steps}))
        assert kept in succeed(output=output, resume=True, steps=steps, **SMALL)
        assert (config.read_text(), config.with_name(kept).read_text()) == (original, edited)


def test_overwriting_leaves_no_tokenizer_of_the_old_model_in_use(tied, tmp_path):
    write_files(altered_copy(tied, tmp_path / "base"), {"chat_template.jinja": b"Exported"})
    flags = SMALL | {"output": tmp_path / "run", "steps": 0}
    succeed(**flags | {"model": tmp_path / "base"})
    write_files(tmp_path / "run/model", {"tokenizer.json": b"Added"})
    succeed(overwrite=True, **flags)
    files = contents_of(tmp_path / "run/model")
    assert files.keys() == {"config.json", "model.safetensors", "tokenizer.json.kept"}


def test_a_model_folder_that_is_a_link_stays_one(output, tmp_path):
    elsewhere = (output / "model").rename(tmp_path / "elsewhere")
    (output / "model").symlink_to(elsewhere)
    before = contents_of(elsewhere)
    succeed(output=output, resume=True, steps=7, **SMALL)
    assert (output / "model").is_symlink()
    assert contents_of(elsewhere).keys() == before.keys()
    assert contents_of(elsewhere) != before


@pytest.mark.parametrize("flags", [{}, {"overwrite": True}], ids=["plain", "overwrite"])
@pytest.mark.parametrize("other", ["pretrained", "package", "file", "checkpoint"])
def test_what_no_run_of_ours_wrote_is_never_offered_for_overwriting(
    tied, working_folder, other, flags
):
    if other == "pretrained":
        altered_copy(tied, Path("model"))
    else:
        names = {"package": "model/__init__.py", "file": "model"}
        write_files(Path(), {names.get(other, "checkpoints/step-00000001/state.pt"): b"Mine"})
    before = contents_of(working_folder)
    message = refusal(output=".", steps=1, **SMALL, **flags)
    assert "stepfuse-train; move it, or choose another --output" in message
    assert "--overwrite" not in message
    assert contents_of(working_folder) == before


def test_weights_that_the_user_saved_over_an_export_are_not_replaced(output):
    path = output / "model/model.safetensors"
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file({name: 2 * weight for name, weight in load_file(path).items()}, path, metadata)
    assert "was not written by" in refusal(output=output, resume=True, steps=7, **SMALL)


def test_a_model_that_appears_during_the_run_is_not_replaced(job, tied):
    with job.held_in_training(output=job.output) as process:
        before = contents_of(altered_copy(tied, job.output / "model"))
    assert f"this run's model is in {job.output}/model.other" in job.outcome(process, 1)
    assert contents_of(job.output / "model") == before
    assert (job.output / "model.other/model.safetensors").exists()


def test_overwrite_deletes_nothing_before_its_replacement_is_whole(job, output):
    before = contents_of(output)
    job.start_training(steps_taken=3, output=output, overwrite=True)
    job.kill()
    assert contents_of(output) == before | {".stepfuse-overwriting": b""}
    assert "are the earlier run's" in refusal(output=output, resume=True, **SMALL)

    succeed(output=output, overwrite=True, steps=9, stop_after=4, seed=1, **SMALL)
    assert checkpoint_names(output) == ["step-00000004"]
    assert contents_of(output)["model/model.safetensors"] == before["model/model.safetensors"]
    assert "after step 4" in succeed(output=output, resume=True, seed=1, **SMALL)


def test_an_earlier_damaged_checkpoint_is_not_replaced_by_a_later_one(output):
    for _ in range(2):
        (checkpoint(output, 6) / "manifest.json").write_text("{")
        succeed(output=output, resume=True, **SMALL)
    assert {"step-00000006.damaged", "step-00000006.2.damaged"} < set(checkpoint_names(output))


def test_the_first_releases_export_is_known_as_ours(tmp_path):
    shutil.copytree(FIXTURES / "checkpoint-v1", tmp_path, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "export-0.1.0", tmp_path / "model")
    flags = {"model": tmp_path / "initial", "data": tmp_path / "text", "device": "cpu"}
    before = contents_of(tmp_path / "model")
    succeed(output=tmp_path, resume=True, batch_size=2, **flags)
    assert contents_of(tmp_path / "model").keys() == before.keys()
    assert contents_of(tmp_path / "model") != before
