"""docs/fine-tuning.md as it is written, on a real checkpoint, against transformers on the CPU."""

import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from preparing import REPOSITORY, read_token_file
from real_model import SMALL_MODEL, available_model, run_blocks
from stepfuse.prepare import main

PAGE = (REPOSITORY / "docs/fine-tuning.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.S | re.M)
INSTALL, *STEPS = [(language, code) for language, code in BLOCKS if language != "text"]
REPORT, ANSWER = [code for language, code in BLOCKS if language == "text"]


@torch.no_grad()
def reference_loss(folder, chats):
    """The mean over reply tokens, with each reply run alone and nothing of ours involved."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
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
    model = available_model(["Qwen/Qwen3-0.6B", SMALL_MODEL])
    printed = run_blocks(
        [(kind, code.replace(SMALL_MODEL, model)) for kind, code in STEPS], tmp_path
    )
    assert printed[-1].endswith(ANSWER)
    if model == SMALL_MODEL:
        assert REPORT in printed
    assert (tmp_path / "run/loss.png").read_bytes().startswith(b"\x89PNG")

    def lines(name):
        return [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]

    _, [held_out, *_] = read_token_file(tmp_path / "chats.tokens")
    held_out_text = AutoTokenizer.from_pretrained(tmp_path / "base").decode(held_out.ids)
    chats = [record["messages"] for record in lines("chats.jsonl")]
    [validation] = [chat for chat in chats if chat[1]["content"] in held_out_text]
    chats.remove(validation)

    first, *_, last = metrics = lines("run/metrics.jsonl")
    assert len(metrics) == 10, "a step must be a whole epoch, for its loss to be that of all chats"
    expected_first = reference_loss(tmp_path / "base", chats)
    expected_validation = reference_loss(tmp_path / "run/model", [validation])
    print(f"{model}: {first=} {expected_first=} {last=} {expected_validation=}")
    assert first["loss"] == pytest.approx(expected_first, abs=1e-3)
    assert last["val_loss"] == pytest.approx(expected_validation, abs=1e-3)
    assert last["loss"] < first["loss"] / 10


def test_the_page_installs_extras_that_exist():
    """The installation itself is tested in tests/packaging."""
    [extras] = re.findall(r'^pip install "\.\[(.*)\]"$', INSTALL[1], re.M)
    declared = re.findall(r"^(\w+) = \[", (REPOSITORY / "pyproject.toml").read_text(), re.M)
    assert set(extras.split(",")) <= set(declared)


def test_the_reference_lists_every_flag(capsys):
    page = (REPOSITORY / "docs/data.md").read_text(encoding="utf-8")
    with pytest.raises(SystemExit):
        main(["--help"])
    usage = capsys.readouterr().out.split("\noptions:")[1]
    flags = set(re.findall(r"^  (?:-o.*?, )?(--[\w-]+)", usage, re.M))
    assert flags == set(re.findall(r"^\| (?:`-o`, )?`(--[\w-]+)", page, re.M))
