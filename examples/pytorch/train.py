"""Trains a one-block language model to continue sequences that count up by a random step."""

import sys

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

import stepfuse.torch as sf

VOCAB, WIDTH, HEADS, LENGTH, BATCH, STEPS = 32, 64, 4, 16, 16, 150


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = sf.Embedding(VOCAB, WIDTH)
        self.attention_norm = sf.RMSNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mlp_norm = sf.AddRMSNorm(WIDTH)
        self.gate_up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.final_norm = sf.AddRMSNorm(WIDTH)
        self.head = sf.LinearCrossEntropyLoss(WIDTH, VOCAB)

    def forward(self, tokens: Tensor, target: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = self.embedding(tokens)
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3 * HEADS, -1)).transpose(1, 2)
        q, k, v = heads.chunk(3, dim=1)
        q, k = sf.qk_norm_rope(q, k, cos, sin)
        attended = scaled_dot_product_attention(q, k, v, is_causal=True)
        normed, x = self.mlp_norm(attended.transpose(1, 2).flatten(2), x)
        normed, _ = self.final_norm(self.down(sf.packed_swiglu(self.gate_up(normed))), x)
        loss: Tensor = self.head(normed, target)
        return loss


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = Model().to(device, torch.bfloat16 if device == "cuda" else torch.float32)
    optimizer = sf.AdamW(model.parameters(), lr=1e-2, max_grad_norm=1.0)
    positions = torch.arange(LENGTH + 1, device=device)
    cos, sin = sf.rope_table(positions[:-1], WIDTH // HEADS)

    losses = []
    for step in range(STEPS + 1):
        start = torch.randint(VOCAB, (BATCH, 1), device=device)
        stride = torch.randint(1, 4, (BATCH, 1), device=device)
        tokens = (start + stride * positions) % VOCAB
        loss = model(tokens[:, :-1], tokens[:, 1:], cos, sin)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 25 == 0:
            losses.append(loss.item())
            print(f"step {step:3} on {device}: loss {losses[-1]:.3f}")
    if not losses[-1] < losses[0] / 4:
        sys.exit("the loss did not fall")


if __name__ == "__main__":
    main()
