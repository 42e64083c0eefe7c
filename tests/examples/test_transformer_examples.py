"""The C and Rust examples, which train the same model, against transformers' Qwen3.

STEPFUSE_C_EXAMPLE and STEPFUSE_RUST_EXAMPLE name prebuilt programs, for machines with no compiler.
"""

import itertools
import math
import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

import stepfuse
from cargo_runner import ROOT, example_program, library, run_program
from installation import STRICT

BATCH, SEQ, STEPS = 8, 64, 20
CONFIG = Qwen3Config(
    vocab_size=256,
    num_hidden_layers=2,
    hidden_size=64,
    intermediate_size=192,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    tie_word_embeddings=True,
)
# Bytes above 127 show whether a program takes them as negative.
TEXT = "".join(f"{n} × {n % 7} is {n * (n % 7)}.\n" for n in range(400)).encode()  # noqa: RUF001
OWN_SOURCES = {"c": ROOT / "examples/c/train.c", "rust": ROOT / "examples/rust/src/layers.rs"}


@pytest.fixture(scope="module", params=OWN_SOURCES)
def language(request):
    return request.param


@pytest.fixture(scope="module")
def example(language, tmp_path_factory):
    folder = tmp_path_factory.mktemp(language)
    if language == "rust":
        program = example_program()
    elif prebuilt := os.environ.get("STEPFUSE_C_EXAMPLE"):
        program = Path(prebuilt).resolve()
    else:
        program, headers = folder / "train", f"-I{ROOT / 'include/c_api'}"
        compiler = [os.environ.get("CC", "cc"), "-std=c99", *STRICT, headers]
        subprocess.run([*compiler, OWN_SOURCES["c"], library(), "-o", program], check=True)
    return lambda *arguments, **settings: run_program([program, *arguments], folder, **settings)


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "text").write_bytes(TEXT)
    return tmp_path / "text"


def reports(result):
    """The loss and gradient norm of each step that was printed."""
    assert result.returncode == 0, result.stderr
    found = re.findall(r"step +(\d+)  loss (\S+)  gradient norm (\S+)", result.stdout)
    return {int(step): (float(loss), float(norm)) for step, loss, norm in found}


def stacked_parameters(model):
    """The examples' parameters in the order of their seeds, each as the weights that it stacks."""
    yield [model.embed_tokens]
    for layer in model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        yield [layer.input_layernorm]
        yield [attention.q_proj, attention.k_proj, attention.v_proj]
        yield from ([attention.q_norm], [attention.k_norm], [attention.o_proj])
        yield from ([layer.post_attention_layernorm], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj])


def initial_model():
    model = Qwen3ForCausalLM(CONFIG)
    for seed, modules in enumerate(stacked_parameters(model.model), 1):
        weights = [module.weight.data for module in modules]
        if weights[0].ndim == 2:
            values = np.empty(torch.cat(weights).shape, "float32")
            stepfuse.fill(values, "normal", scale=0.02, seed=seed)
            parts = torch.from_numpy(values).split([len(weight) for weight in weights])
            for weight, part in zip(weights, parts, strict=True):
                weight.copy_(part)
    return model


def windows():
    random = 0
    while True:
        random = (random * 6364136223846793005 + 1442695040888963407) % 2**64
        start = (random >> 24) % (len(TEXT) - SEQ)
        yield list(TEXT[start : start + SEQ + 1])


@pytest.fixture(scope="module")
def expected():
    """What `reports` would give for PyTorch's training run, at every step."""
    model, data, results = initial_model(), windows(), {}
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == rank], "weight_decay": decay}
        for rank, decay in [(1, 0.0), (2, 0.1)]
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3)
    for step in range(1, STEPS + 1):
        tokens = torch.tensor(list(itertools.islice(data, BATCH)))
        logits = model(tokens[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        results[step] = (loss.item(), norm.item())
    return results


def test_follows_transformers_on_the_cpu(example, text_file, expected):
    actual = reports(example(text_file, str(STEPS)))
    assert list(actual) == [1, STEPS]
    for step, figures in actual.items():
        assert figures == pytest.approx(expected[step], abs=2e-4)  # four decimals are printed


def on_gpu(example, no_gpu, *arguments):
    result = example("--gpu", *arguments)
    if "stepfuse_context_create" in result.stderr:
        no_gpu(result.stderr.strip())
    return result


def test_follows_transformers_on_a_gpu(example, text_file, expected, no_gpu):
    actual = reports(on_gpu(example, no_gpu, text_file, str(STEPS)))
    # The GPU computes in bf16, and the reference in fp32.
    assert actual[1] == pytest.approx(expected[1], rel=1e-2)
    assert actual[STEPS][0] == pytest.approx(expected[STEPS][0], rel=2e-2)


def bigram_entropy(text):
    """The least loss of a model that sees only the last byte, as one without attention does."""
    pairs, firsts = Counter(itertools.pairwise(text)), Counter(text[:-1])
    return -sum(n * math.log(n / firsts[first]) for (first, _), n in pairs.items()) / len(text[1:])


@pytest.mark.parametrize("back_end", ["cpu", "cuda"])
def test_with_no_arguments_learns_its_own_source(example, language, back_end, no_gpu):
    results = reports(example() if back_end == "cpu" else on_gpu(example, no_gpu))
    last_losses = [results[step][0] for step in (260, 280, 300)]
    assert np.mean(last_losses) < 0.8 * bigram_entropy(OWN_SOURCES[language].read_bytes())


def refusal(result):
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr


def test_needs_one_sequence_and_its_next_byte(example, text_file):
    for size in 0, SEQ:
        text_file.write_bytes(TEXT[:size])
        message = f"error: {text_file} has {size} bytes, expected at least {SEQ + 1}\n"
        assert refusal(example(text_file)) == message
    text_file.write_bytes(TEXT[: SEQ + 1])
    assert list(reports(example(text_file, "2"))) == [1, 2]


def test_says_why_it_cannot_read_a_file(example, tmp_path):
    for path, reason in (tmp_path / "missing", "No such file"), (tmp_path, "Is a directory"):
        assert refusal(example(path)).startswith(f"error: cannot read {path}: {reason}")


@pytest.mark.parametrize("arguments", ["--help", "x 0", "x -1", "x 2e3", "x --gpu", "x 1 2"])
def test_says_what_its_arguments_are(example, arguments):
    assert "[--gpu] [FILE [STEPS]]" in refusal(example(*arguments.split()))


def test_a_hidden_gpu_is_an_error_and_the_cpu_does_not_stand_in(example, text_file):
    result = example("--gpu", text_file, CUDA_VISIBLE_DEVICES="")
    assert refusal(result).startswith("error: stepfuse_context_create: ")
