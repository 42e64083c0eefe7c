"""docs/fine-tuning.md as it is written, on a real checkpoint, against transformers on the CPU."""

import json
import re

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from preparing import REPOSITORY, read_token_file
from real_model import SMALL_MODEL, available_model, run_blocks
from stepfuse.prepare import main

PAGE = (REPOSITORY / "docs/fine-tuning.md").read_text(encoding="utf-8")
(_, SHELL), GENERATE = re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.S | re.M)
INSTALL, COMMAND = SHELL.splitlines()


@torch.no_grad()
def reference_loss(folder, chats, model=None):
    """The mean over reply tokens, with each reply run alone and nothing of ours involved."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = model or AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    losses = []
    for messages in chats:
        for index in (i for i, message in enumerate(messages) if message["role"] == "assistant"):
            prompt = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True)
            start = len(prompt["input_ids"])
            ids = tokenizer.apply_chat_template(messages[: index + 1])["input_ids"]
            ids = torch.tensor(ids[: ids.index(tokenizer.eos_token_id, start) + 1])
            logits = model(ids[None]).logits[0, start - 1 : -1]
            losses.append(torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none"))
    return torch.cat(losses).mean().item()


def test_the_page_leads_to_a_trained_answer(tmp_path):
    available_model([SMALL_MODEL])
    (tmp_path / "examples").symlink_to(REPOSITORY / "examples")
    log, answer = run_blocks([("sh", COMMAND), GENERATE], tmp_path)
    assert GENERATE[1].endswith(f"  # {answer}")

    def lines(path):
        return [json.loads(line) for line in path.read_text().splitlines()]

    [run] = (tmp_path / "runs").iterdir()
    _, [held_out] = read_token_file(run / "data.tokens")
    text = AutoTokenizer.from_pretrained(run / "model").decode(held_out.ids)
    chats = [record["messages"] for record in lines(REPOSITORY / "examples/chats.jsonl")]
    chats = [chat for chat in chats if chat[0]["content"] in text]
    first, *_, last = lines(run / "metrics.jsonl")
    before, after = first["initial_val_loss"], last["val_loss"]
    assert f"loss {before:.4f} before, {after:.4f} after" in log
    assert before == pytest.approx(reference_loss(SMALL_MODEL, chats), abs=1e-3)
    tuned = AutoPeftModelForCausalLM.from_pretrained(run / "adapter", dtype=torch.float32)
    assert tuned.peft_config["default"].base_model_name_or_path == SMALL_MODEL
    assert after == pytest.approx(reference_loss(SMALL_MODEL, chats, tuned), abs=1e-3)


def test_the_readme_has_the_same_command():
    assert f"```sh\n{COMMAND}\n```" in (REPOSITORY / "README.md").read_text(encoding="utf-8")


def test_the_page_installs_extras_that_exist():
    """The installation itself is tested in tests/packaging."""
    [extras] = re.findall(r'^pip install "\.\[(.*)\]"$', INSTALL, re.M)
    declared = re.findall(r"^(\w+) = \[", (REPOSITORY / "pyproject.toml").read_text(), re.M)
    assert set(extras.split(",")) <= set(declared)


def test_the_reference_lists_every_flag(capsys):
    page = (REPOSITORY / "docs/data.md").read_text(encoding="utf-8")
    with pytest.raises(SystemExit):
        main(["--help"])
    usage = capsys.readouterr().out.split("\noptions:")[1]
    flags = set(re.findall(r"^  (?:-o.*?, )?(--[\w-]+)", usage, re.M))
    assert flags == set(re.findall(r"^\| (?:`-o`, )?`(--[\w-]+)", page, re.M))
