"""The README's fine-tuning commands as they are written, on a real checkpoint."""

import re

from transformers import AutoModelForCausalLM, AutoTokenizer

from preparing import REPOSITORY
from real_model import SMALL_MODEL, available_model, run_blocks

README = (REPOSITORY / "README.md").read_text(encoding="utf-8")


def test_the_export_answers_and_stops(tmp_path):
    [commands] = re.findall(r"^```sh\n(hf download .*?)^```", README, re.S | re.M)
    assert available_model([SMALL_MODEL]) in commands
    (tmp_path / "examples").symlink_to(REPOSITORY / "examples")
    run_blocks([("sh", commands)], tmp_path)

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/model")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    # A question that the data does not have.
    chat = [{"role": "user", "content": "What is the capital of Italy?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=40, do_sample=False)
    assert tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :]) == "Rome, captain.<|im_end|>"
