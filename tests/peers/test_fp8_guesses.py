"""The count of FP8 scales that change from one step to the next."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from fp8_guesses import GRADIENTS, Watcher, wrong_guesses  # noqa: E402


def test_only_the_factors_that_grew_count_as_wrong():
    torch.manual_seed(0)
    config = transformers.Qwen3Config(
        vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=2, head_dim=8
    )
    model = transformers.Qwen3ForCausalLM(config)
    watcher = Watcher(model.model.layers)
    ids = torch.randint(32, (1, 8))

    def step(loss_factor):
        (loss_factor * model(input_ids=ids, labels=ids).loss).backward()
        return watcher.take_scales()

    steps = [step(1), step(1), step(16)]
    assert torch.equal(steps[2][GRADIENTS], 16 * steps[1][GRADIENTS])
    assert sorted(wrong_guesses(steps)) == [
        ["Attention's results", "4", "0.0%"],
        ["Gradients", "16", "50.0%"],
        ["SwiGLU's results", "4", "0.0%"],
        ["Weights", "16", "0.0%"],
    ]
