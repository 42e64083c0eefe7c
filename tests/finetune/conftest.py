import os

import pytest
import torch

from chat_models import build_tokenizer
from finetuning import TRAINER, write_chats
from reference.models import seeded_model
from stepfuse.finetune import main


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A random chat model in bf16. LoRA leaves its head alone, so that must be able to decide."""
    folder = tmp_path_factory.mktemp("models") / "base"
    tokenizer = build_tokenizer()
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 64, "intermediate_size": 128}
    model = seeded_model("llama", **sizes, head_dim=64, max_position_embeddings=8192)
    torch.nn.init.normal_(model.lm_head.weight, std=0.25)
    model.bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """The working folder, with chats.jsonl."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{TRAINER.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    write_chats("chats.jsonl", 40)
    return tmp_path


@pytest.fixture
def finetune(workplace, base, capsys):
    """Runs the command in this process, and returns what it prints."""

    def run(flags=""):
        capsys.readouterr()
        main(["chats.jsonl", f"--model={base}", "--jobs=1", "--device=cpu", *flags.split()])
        return capsys.readouterr().out

    return run
