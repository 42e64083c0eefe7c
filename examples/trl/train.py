"""Fine-tunes a patched model with TRL's SFTTrainer and LoRA, on chats that end in "captain"."""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

import stepfuse.hf

on_gpu = torch.cuda.is_available()
model = AutoModelForCausalLM.from_pretrained(
    "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="bfloat16" if on_gpu else "float32"
)
report = stepfuse.hf.patch(model)  # linear="int8" is faster still, on a GPU

lines = (Path(__file__).parents[1] / "chats.jsonl").read_text().splitlines()
trainer = SFTTrainer(
    model,
    args=SFTConfig(
        "runs/trl",
        use_cpu=not on_gpu,
        bf16=on_gpu,
        max_steps=6,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        logging_steps=2,
    ),
    train_dataset=Dataset.from_list([json.loads(line) for line in lines]),
    peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
print(report)

losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
sys.exit(losses[-1] >= losses[0])
