"""stepfuse-finetune on a tiny random model."""

import fcntl
import json
import os
import pty
import re
import shutil
import signal
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from finetuning import (
    REPLY,
    REPOSITORY,
    RUN,
    contents_of,
    read_metrics,
    read_scalars,
    wait_until,
    write_chats,
)
from stepfuse.finetune._flags import split_flags
from stepfuse.finetune._trainer import trainer_help


def start(base, flags, **options):
    command = [sys.executable, "-m", "stepfuse.finetune", "chats.jsonl", f"--model={base}"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    # A shell's background job, as the tests may be, passes on that it ignores Ctrl-C.
    return subprocess.Popen(
        [*command, *flags.split()],
        env=environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )


def answer_of(log):
    """Of the model that the log's last lines load."""
    loaded = {}
    exec(log.partition("which this loads:\n")[2], loaded)
    tokenizer, model = loaded["tokenizer"], loaded["model"]
    chat = [{"role": "user", "content": "Who is 7?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(prompt["input_ids"], max_new_tokens=20, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :]), model.dtype


@pytest.mark.parametrize("flags", ["", "--full --lr 3e-3"], ids=["lora", "full"])
def test_the_result_answers_as_taught_and_stops(workplace, base, device, flags):
    process = start(base, f"--device {device} {flags}", stdout=subprocess.PIPE, text=True)
    log, _ = process.communicate()
    assert process.returncode == 0, log
    assert answer_of(log) == (f"{REPLY}<end>", torch.bfloat16)
    assert (RUN / "adapter").exists() == (flags == "")
    assert f"⟦{REPLY}<end>⟧" in log
    assert re.search(r"^chose +--seq-len 256 --batch-size 1 --grad-accum 1 --epochs", log, re.M)

    first, *_, last = metrics = read_metrics(RUN)
    assert f"loss {first['initial_val_loss']:.4f} before, {last['val_loss']:.4f} after" in log
    assert last["val_loss"] < first["initial_val_loss"] / 10
    assert re.search(rf"^step {last['step']}/{last['step']}  loss ", log, re.M)
    assert (RUN / "loss.png").read_bytes().startswith(b"\x89PNG")
    losses = [(step["step"], pytest.approx(step["loss"])) for step in metrics]
    assert read_scalars(RUN / "tensorboard", "loss") == losses


def test_a_terminal_gets_a_bar_in_place_of_the_lines(workplace, base):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    process = start(base, "--device cpu --steps 5", stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            shown += chunk
    assert process.wait() == 0, shown
    assert re.search(rb"\| \d/5 \[", shown)
    assert b"grad norm" not in shown
    assert b"validation loss" in shown


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), (os.killpg, signal.SIGKILL), (os.kill, signal.SIGKILL)],
    ids=["ctrl-c", "kill-all", "kill-parent"],
)
def test_an_interrupted_run_goes_on_to_the_same_result(finetune, base, send, number):
    flags = "--device cpu --steps 100000 --validate-every 2 --save-every 2"
    process = start(base, flags, start_new_session=True)
    try:
        wait_until(lambda: any(RUN.glob("checkpoints/step-*[0-9]")))
        send(process.pid, number)
        assert process.wait(60) == (-number if number == signal.SIGKILL else 128 + number)
        with (RUN / ".lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # A trainer that has lost its parent saves and stops.
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    last = len(read_metrics(RUN)) + 2
    for more in ("", "--output straight"):
        with pytest.raises(SystemExit, match=r"^0$"):
            finetune(f"{flags} --stop-after {last} {more}")
    resumed, straight = read_metrics(RUN), read_metrics(Path("straight"))
    for key in ("step", "loss", "total_tokens"):
        assert [step[key] for step in resumed] == [step[key] for step in straight]
    assert [step for step, _ in read_scalars(RUN / "tensorboard", "loss")] == [*range(1, last + 1)]


def test_a_stopped_run_is_finished_and_a_finished_one_reported(finetune):
    with pytest.raises(SystemExit, match=r"^0$"):
        finetune("--steps 4 --stop-after 2")
    log = finetune("--steps 4 --validate-every 3")
    assert "after step 2" in log
    before = contents_of(RUN)
    again = finetune("--steps=4 --recompute all")
    assert again.startswith("This run has finished")
    assert log.endswith(again.partition("\n")[2])
    assert contents_of(RUN) == before

    model = contents_of(RUN / "model")
    shutil.rmtree(RUN / "model")
    assert "trained 0 steps" in finetune("--steps 4")
    assert contents_of(RUN / "model") == model
    log = finetune("--steps 4 --export best")
    assert "step-00000004/adapter" in log
    assert (
        f'model = AutoModelForCausalLM.from_pretrained("{RUN}/exports/step-00000004/model")' in log
    )
    assert f"unchanged   {RUN}/model" in log


def test_an_export_that_cannot_be_made_names_its_cause_and_makes_no_folder(finetune):
    finetune("--steps 2 --full")
    with pytest.raises(SystemExit, match="train it again with --keep-best --overwrite"):
        finetune("--steps 2 --full --export best")
    with pytest.raises(SystemExit, match=r"differs in --steps \(was 2\); give the command"):
        finetune("--steps 3 --full --export 2")
    assert list(RUN.parent.iterdir()) == [RUN]
    finetune("--steps 2 --validation-fraction 0")
    with pytest.raises(SystemExit, match="held nothing out"):
        finetune("--steps 2 --validation-fraction 0 --export best")


def test_a_run_that_makes_the_model_worse_ends_with_a_warning(finetune):
    write_chats("test.jsonl", 0, {"question": "Q", "answer": "zj" * 20})
    log = finetune("--steps 10 --full --lr 1e-2 --validation-data test.jsonl")
    assert "warning     the model is worse on held-out data" in log
    assert re.search(r"^warning +the loss was lowest at step \d, .* --export best", log, re.M)


@pytest.mark.parametrize("change", ["the data", "the model", "--lr", "--full", "--skip-unsuitable"])
def test_a_change_makes_another_run_and_spares_the_first(finetune, base, change):
    flags = f"--steps 2 --model {shutil.copytree(base, 'base')}"
    finetune(flags)
    before = contents_of(RUN)
    if change == "the data":
        write_chats("chats.jsonl", 41)
    elif change == "the model":
        template = Path("base/chat_template.jinja")
        template.write_text(template.read_text().replace("kind", "brief"))
    else:
        flags += " --lr 0.01" if change == "--lr" else f" {change}"
        change += " (was not given)"
    with pytest.raises(SystemExit, match=re.escape(f"holds a run that differs in {change}.")):
        finetune(f"{flags} --output {RUN}")
    assert f"differs in {change}, so this run is {RUN}-2" in finetune(flags)
    assert contents_of(RUN) == before
    shutil.rmtree(RUN)
    assert f"has finished, in {RUN}-2" in finetune(flags)


@pytest.mark.parametrize(
    ("flag", "name"), [("", "the data"), ("--validation-data", "--validation-data")]
)
def test_the_same_bytes_in_another_format_make_another_run(finetune, flag, name):
    for file in ("c.txt", "c.csv"):
        Path(file).write_text("question,answer\nQ,A\n")
    finetune(f"--steps 1 {flag} c.txt")
    log = finetune(f"--steps 1 {flag} c.csv")
    assert f"differs in the format of {name}, so this run is {RUN}-2" in log


def test_the_export_has_the_dtype_of_the_latest_command(finetune):
    for flag, dtype in (("--export-dtype fp32", "float32"), ("", "bfloat16")):
        finetune(f"--steps 2 {flag}")
        assert json.loads((RUN / "model/config.json").read_text())["torch_dtype"] == dtype


def test_another_export_with_no_checkpoint_is_refused_and_changes_nothing(finetune):
    flags = "--steps 2 --keep-checkpoints 0"
    finetune(flags)
    before = contents_of(RUN)
    with pytest.raises(SystemExit, match="no checkpoint from which to export it again"):
        finetune(f"{flags} --export-dtype fp32")
    assert contents_of(RUN) == before
    assert finetune(flags).startswith("This run has finished")


def test_records_of_the_validation_data_are_not_trained(finetune):
    write_chats("test.jsonl", 7)
    log = finetune("--dry-run --validation-data test.jsonl")
    assert "dropped     7 records with the same tokens as one that is held out" in log
    assert re.findall(r"^(\w+) +(\d+) documents,", log, re.M) == [
        ("training", "33"),
        ("validation", "7"),
    ]
    with pytest.raises(SystemExit, match="every record is in --validation-data"):
        finetune("--validation-data chats.jsonl")


def test_each_of_the_trainers_flags_is_found_in_its_help(workplace):
    table = (REPOSITORY / "training/cli/flags.cpp").read_text()
    flags = dict(re.findall(r'\badd\(\s*"(--[\w-]+)",\s*(\w+)', table))
    assert flags.keys() >= {"--lr", "--resume", "--lora-targets", "--optimizer-state"}
    text = trainer_help()
    for name, kind in flags.items():
        expected = ({name: "true"}, ["1"]) if kind == "toggle" else ({name: "1"}, [])
        assert split_flags([name, "1"], text, own=()) == expected
    assert split_flags(["--lora-targets", "a", "b"], text, own=())[0] == {"--lora-targets": "a,b"}


def test_overwrite_keeps_the_earlier_run_and_the_users_files(finetune):
    finetune("--steps 2 --output out")
    Path("out/notes").write_text("mine")
    weights = Path("out/model/model.safetensors").read_bytes()
    before = contents_of(Path("out"))
    for mistake in ("--lr fast", "--validation-fraction 0 --keep-best"):
        with pytest.raises(SystemExit, match=r"^[12]$"):
            finetune(f"--output out --overwrite {mistake}")
    assert contents_of(Path("out")) == before
    log = finetune("--steps 3 --output out --overwrite --merge=false")
    assert len(read_metrics(Path("out"))) == 3
    assert 'AutoPeftModelForCausalLM.from_pretrained("out/adapter")' in log
    assert Path("out/earlier-1/model/model.safetensors").read_bytes() == weights
    assert Path("out/notes").read_text() == "mine"
    assert "wrote out/model" in finetune("--steps 3 --output out")
    with pytest.raises(SystemExit, match="is in this run's way"):
        finetune("--model out/model --output out --overwrite")


def test_a_folder_is_taken_again_after_a_failure_but_not_from_a_user(finetune):
    (RUN / "model").mkdir(parents=True)
    with pytest.raises(SystemExit, match="did not write"):
        finetune(f"--output {RUN} --overwrite")
    with pytest.raises(SystemExit, match=r"^2$"):
        finetune("--lr fast")
    assert f"wrote {RUN}-2/model" in finetune("--steps 1")


def test_given_flags_replace_the_choices(finetune):
    Path("run.toml").write_text('epochs = 9\nlora_targets = ["q_proj"]\nlr = 0.5\noutput = "out"')
    log = finetune("--config run.toml --steps 3 --lr=0.25 --seq-len 96 --lora-rank 2 --seed 5")
    assert re.search(r"^chose +--batch-size 3 --grad-accum 1 --warmup-steps 0$", log, re.M)
    manifest = json.loads(Path("out/checkpoints/step-00000003/manifest.json").read_text())
    assert manifest["lora"] == {"rank": 2, "alpha": 32, "targets": ["q_proj"]}
    expected = {"lr": "0.25", "seq-len": "96", "seed": "5", "steps": "3"}
    assert expected.items() <= manifest["flags"].items()


def test_several_ranks_share_a_step(finetune):
    assert "x ranks 2" in finetune("--ranks 2 --steps 2")
    assert (RUN / "model/model.safetensors").exists()


def test_an_outlier_is_truncated_unless_room_is_asked_for(finetune):
    write_chats("chats.jsonl", 40, {"question": "Q", "answer": "zj" * 2000})
    log = finetune("--dry-run")
    assert "truncated   1 record" in log
    assert "--seq-len 2048 " in log
    log = finetune("--dry-run --max-length 5000")
    assert "truncated   none" in log
    assert "--seq-len 4032 " in log
    assert not Path("runs").exists()


def test_validation_data_is_a_file_of_its_own_or_may_be_lacking(finetune):
    write_chats("chats.jsonl", 3)
    assert "held out    nothing" in finetune("--steps 1")
    write_chats("test.jsonl", 0, {"question": "Q", "answer": "zj" * 200})
    assert re.search(
        r"held out +loss .* before", finetune("--steps 1 --validation-data test.jsonl")
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epoch 3", "unrecognized arguments: --epoch"),
        ("--lr", "--lr needs a value"),
        ("--full --lora-rank 4", "--full excludes --lora-rank"),
        ("--data other", "--data is for stepfuse-train alone"),
        ("--model .", "has no config.json"),
        ("--model ./absent", "--model ./absent: is not a folder"),
        ("--seq-len 4", "--seq-len, which sets --max-length, is too small"),
        ("--resume", "has no checkpoint"),
        ("--config chats.jsonl", "is not valid TOML"),
        ("--seq-len 0", "--seq-len: 0 is not between"),
        ("absent.csv", "absent.csv: No such file"),
    ],
)
def test_a_mistake_is_named(finetune, capsys, flags, message):
    with pytest.raises(SystemExit) as stop:
        finetune(flags)
    assert stop.value.code
    assert message in f"{stop.value.code}{capsys.readouterr().err}"
