"""docs/lora.md as it is written, on a real checkpoint."""

import re

from preparing import REPOSITORY
from real_model import SMALL_MODEL, available_model, run_blocks

PAGE = (REPOSITORY / "docs/lora.md").read_text(encoding="utf-8")
EXAMPLE = PAGE.partition("## From a model to an adapter")[2].partition("\n## ")[0]


def test_the_adapter_and_the_merged_model_give_the_trained_answer(tmp_path):
    available_model([SMALL_MODEL])
    train, generate, (_, answer), merge = re.findall(r"^```(\w+)\n(.*?)^```", EXAMPLE, re.S | re.M)
    without_peft = (
        generate[1]
        .replace("from peft", "from transformers")
        .replace("AutoPeft", "Auto")
        .replace("run/adapter", "run/model")
    )
    printed = run_blocks([train, generate, merge, ("python", without_peft)], tmp_path)
    assert printed[1] == printed[3] == answer
