"""Presets, reports, memory budgets and bad input."""

import math
import re
from collections import Counter

import pytest

from trainer_cli import (
    REPOSITORY,
    command_line,
    execute,
    invoke,
    planned_bytes,
    read_metrics,
    refusal,
    succeed,
    summary_row,
    train,
)

TINY = {"model": "tiny", "device": "cpu", "seq_len": 32, "batch_size": 4, "steps": 2}


def test_tiny_learns_more_of_real_text_than_its_letter_counts(tmp_path, device):
    text = b"".join(path.read_bytes() for path in sorted(REPOSITORY.glob("include/**/*.h")))
    (tmp_path / "text").write_bytes(text)
    run = train(model="tiny", data=tmp_path / "text", device=device, steps=60)

    entropy = -sum(n / len(text) * math.log(n / len(text)) for n in Counter(text).values())
    assert run.losses[0] == pytest.approx(math.log(256), rel=0.02)
    assert sum(run.losses[-10:]) / 10 < 0.9 * entropy
    assert re.search(r"^step 60/60 +loss [\d.]+ .* tokens/s +0s left$", run.log, re.MULTILINE)

    assert [step["step"] for step in run.metrics] == list(range(1, 61))
    for step in run.metrics:
        assert step["tokens_per_s"] == pytest.approx(1024 * 1000 / step["step_ms"])
        assert f"({step['peak_bytes']} bytes)" in summary_row(run.log, "memory")
        assert step["device_bytes"] > step["peak_bytes"]


def test_random_tokens_are_announced_and_follow_the_seed():
    first, again, other = (train(seed=seed, **TINY) for seed in (1, 1, 2))
    assert "random tokens" in summary_row(first.log, "data")
    assert first.losses == again.losses != other.losses


def test_a_dry_run_predicts_the_peak_and_writes_nothing(tmp_path):
    planned = planned_bytes(output=tmp_path / "run", metrics=tmp_path / "metrics", **TINY)
    assert not list(tmp_path.iterdir())
    assert train(tmp_path / "run", **TINY).metrics[0]["peak_bytes"] == planned


def test_a_dry_run_plans_for_a_gpu_that_need_not_be_there():
    flags = {"model": "qwen3-8b", "device": "cuda", "seq_len": 4096, "optimizer_state": "bf16"}
    state_and_gradients = 8 * 8_190_735_360
    assert state_and_gradients < planned_bytes(memory_budget="200GiB", **flags) < 63 * 2**30


def test_a_dry_run_plans_one_of_several_ranks_and_predicts_the_drivers_count():
    flags = {"model": "qwen3-0.6b", "device": "cuda", "seq_len": 128, "memory_budget": "78GiB"}
    alone, of_four = planned_bytes(**flags), planned_bytes(ranks=4, **flags)
    assert alone / 4 < of_four < alone / 2
    assert f"({alone + 542 * 2**20} bytes)" in summary_row(succeed(dry_run=True, **flags), "driver")


def test_a_projection_is_labelled(tmp_path):
    log = succeed(project_ranks=4, metrics=tmp_path / "metrics", **TINY)
    assert "a projection" in summary_row(log, "ranks")
    assert "tokens/s (projected)" in log
    step = read_metrics(tmp_path / "metrics")[0]
    assert step["projected_ranks"] == 4
    assert step["tokens_per_s"] == pytest.approx(4 * 128 * 1000 / step["step_ms"])


def test_a_tight_budget_recomputes_some_blocks_and_changes_no_loss():
    flags = TINY | {"seq_len": 128, "optimizer_state": "fp32"}
    budget = (
        planned_bytes(recompute="none", **flags) + planned_bytes(recompute="mlp", **flags)
    ) // 2
    run = train(memory_budget=f"{budget}B", poison_memory=True, **flags)
    assert re.search(r"mlp: [123], none: [123]", summary_row(run.log, "recompute"))
    assert run.metrics[0]["peak_bytes"] <= budget
    assert run.losses == pytest.approx(train(**flags).losses, rel=1e-5)


@pytest.mark.parametrize(
    ("budget", "words", "expected"),
    [
        ("40MiB", "--optimizer-state fp32", "--recompute auto"),
        ("12MiB", "--optimizer-state fp32", "--lora-rank"),
        ("8MiB", "--optimizer-state fp32", "--lora-rank"),
        ("8MiB", "--fp8 --optimizer-state bf16", "--fp8=false"),
        ("8MiB", "--int8-backward --dtype bf16 --reduce-dtype bf16", "--int8-backward=false"),
        ("8MiB", "--dtype bf16 --grad-accum 2 --grad-accum-dtype bf16", "--lora-rank"),
        ("3MiB", "--lora-rank 4", "--seq-len"),
        ("24MiB", "--lora-rank 1024", "--lora-rank"),
    ],
)
def test_all_the_advice_of_a_run_that_does_not_fit_works(budget, words, expected):
    flags = TINY | {"seq_len": 256, "batch_size": 16, "steps": 1, "memory_budget": budget}
    command = [*command_line(recompute="none", **flags), *words.split()]
    advice = execute(command).stderr.partition("It would fit with")[2]
    assert expected in advice
    for way in advice.split(" or with "):
        result = execute(command + way.split())
        assert result.returncode == 0, f"{way}: {result.stderr}"


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 64}], ids=["full", "lora"])
def test_a_resume_is_advised_only_what_it_may_change(tmp_path, lora):
    flags = TINY | lora | {"output": tmp_path}
    succeed(stop_after=1, **flags)
    command = command_line(resume=True, dry_run=True, memory_budget="8MiB", **flags)
    advice = execute(command).stderr.partition("It would fit with")[2]
    assert "--ranks" in advice
    for way in advice.split(" or with "):
        result = execute(command + way.split())
        assert result.returncode == 0, f"{way}: {result.stderr}"


@pytest.mark.parametrize(
    "words",
    [
        "--int8=false --int8-backward",
        "--fp8 --int8-backward --fp8=false",
        "--int8-backward --int8=0",
    ],
)
def test_a_switch_that_is_turned_off_excludes_nothing(words):
    log = invoke(*words.split(), dry_run=True, **TINY).stdout
    assert summary_row(log, "precision").endswith("INT8 in the backward pass")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "--model is required"),
        ("--model tiny --frobnicate", "--frobnicate"),
        ("--model qwen3-9b", "neither a folder nor a preset (qwen3-0.6b"),
        ("--model tiny --seq-len 0", "--seq-len: 0 is not between 1 and"),
        ("--model tiny --steps 2.5", "--steps: 2.5 is not a whole number"),
        ("--model tiny --steps 1,000", "--steps: '1,000' is not a number"),
        ("--model tiny --lr nan", "--lr: nan is not between"),
        ("--model tiny --dtype fp8", "--dtype: fp8 not in"),
        ("--model tiny --memory-budget 80", "--memory-budget: '80' is not a size"),
        ("--model tiny --seq-len 100000 --batch-size 100000", "must be at most"),
        ("--model tiny --dtype fp32 --grad-accum-dtype bf16 --device cpu", "needs --dtype bf16"),
        ("--model tiny --memory-budget 1MiB --device cpu", "No flag helps"),
        ("--model tiny --dtype fp32 --reduce-dtype bf16 --device cpu", "needs --dtype bf16"),
        ("--model tiny --save-every 2", "--save-every requires --output"),
        ("--model tiny --no-save --output unused", "excludes"),
        ("--model tiny --resume", "--resume requires --output"),
        ("--model tiny --project-ranks 2 --output unused", "takes no --output"),
    ],
)
def test_bad_flags_are_named(words, message):
    assert message in refusal(*words.split())


@pytest.mark.parametrize("flag", ["--lr", "--steps"])
def test_an_empty_number_is_not_zero(flag):
    result = invoke(flag, "", model="tiny", dry_run=True)
    assert result.returncode == 2
    assert f"{flag}: '' is not a number" in result.stderr


@pytest.mark.parametrize(
    ("steps", "warmup_steps", "schedule"),
    [
        ("010", 2, "10 steps: 2 of warm-up to 0.001, then cosine to 0.0001"),
        ("1e3", 2, "1000 steps: 2 of warm-up to 0.001, then cosine to 0.0001"),
        ("3", 100, "3 steps, all of them warm-up, to 3e-05"),
    ],
)
def test_the_summary_gives_the_schedule_that_will_run(steps, warmup_steps, schedule):
    log = succeed(**TINY | {"steps": steps}, warmup_steps=warmup_steps, dry_run=True)
    assert summary_row(log, "schedule") == schedule


def test_bad_paths_are_named(tmp_path):
    short = tmp_path / "short.txt"
    short.write_text("too short")
    assert "absent: No such file" in refusal(data=tmp_path / "absent", **TINY)
    assert "not a regular file" in refusal(data=tmp_path, **TINY)
    assert "it has 9 tokens" in refusal(data=short, **TINY)
    assert "is not a metrics file" in refusal(data=short, metrics=short, **TINY)
    assert "cannot create the folder" in refusal(output=short, **TINY)
    assert "cannot write" in refusal(metrics=tmp_path, **TINY)


def test_the_cpu_never_stands_in_for_a_gpu_silently(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "no usable GPU" in refusal(**TINY | {"device": "cuda"})
    assert "no usable GPU" in summary_row(succeed(**TINY | {"device": "auto"}), "device")


def test_the_manual_has_every_flag():
    manual = (REPOSITORY / "docs/training.md").read_text()
    flags = set(re.findall(r"--[a-z][a-z0-9-]+", invoke("--help").stdout))
    assert "--model" in flags
    assert {flag for flag in flags if not re.search(f"`{flag}[` ]", manual)} == set()
