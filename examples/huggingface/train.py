"""Patches a small Qwen3, teaches it a sentence, and has it say the sentence back."""

import sys

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

import stepfuse.hf

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
# AutoModelForCausalLM.from_pretrained("Qwen/Qwen3-0.6B") is patched in the same way.
config = Qwen3Config(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=192,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
)
model = AutoModelForCausalLM.from_config(config).to(device)  # type: ignore[no-untyped-call]
print(stepfuse.hf.patch(model))

sentence = b"Fused kernels read each byte once."
tokens = torch.tensor([list(sentence)], device=device)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
for step in range(1, 61):
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 20 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

model.eval()
said = bytes(model.generate(tokens[:, :1], max_length=len(sentence))[0].tolist())
print(said.decode(errors="replace"))
sys.exit(said != sentence)
