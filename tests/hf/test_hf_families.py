"""Every family that transformers has gives the unpatched results, and docs/models.md lists them."""

import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers

import stepfuse.hf
from hf_families import FAMILIES, IMAGE, tiny_model
from hf_models import results

PAGE = (Path(__file__).parents[2] / "docs/models.md").read_text()
IS_LISTED_RELEASE = f"transformers {transformers.__version__}," in PAGE
PARTS = {"rms_norm": "norms", "swiglu": "MLP", "rope": "RoPE", "loss": "loss"}
VISION_FAMILIES = ["llava", "qwen2_5_vl", "qwen3_vl"]

pytestmark = pytest.mark.filterwarnings("ignore")


def batch_for(family):
    ids = torch.randint(3, 100, (2, 12), generator=torch.Generator().manual_seed(1))
    batch = {"input_ids": ids, "use_cache": False}
    if family in VISION_FAMILIES:
        ids[:, 1], ids[:, 2:6] = IMAGE - 1, IMAGE
    if family == "llava":
        batch["pixel_values"] = torch.randn(2, 3, 28, 28)
    elif family in VISION_FAMILIES:
        side = 14 if family == "qwen2_5_vl" else 16
        batch["pixel_values"] = torch.randn(2 * 16, 3 * 2 * side * side)
        batch["image_grid_thw"] = torch.tensor([[1, 4, 4]] * 2)
        batch["mm_token_type_ids"] = (ids == IMAGE).int()
    return batch | {"labels": ids.masked_fill(torch.arange(12) < torch.tensor([[6], [7]]), -100)}


def seeded_results(model, batch):
    torch.manual_seed(1)  # for dropout
    return results(model, batch)


@cache
def outcome(family):
    """The largest error of the loss or any gradient, and the parts that ran fused."""
    vision = [transformers.AutoModelForImageTextToText] if family in VISION_FAMILIES else []
    try:
        model, batch = tiny_model(family, *vision), batch_for(family)
        wanted = seeded_results(model, batch)
    except Exception as error:
        if IS_LISTED_RELEASE:
            raise
        pytest.skip(f"this release cannot make it tiny: {error}")
    calls = stepfuse.hf.patch(model).calls
    got = seeded_results(model, batch)
    assert got.keys() == wanted.keys()
    # Some gradients, as of a key's bias, are zero but for rounding.
    least = 1e-3 * max(value.norm() for name, value in wanted.items() if name != "loss")
    errors = [
        (got[n] - value).norm() / value.norm().clamp(min=least) for n, value in wanted.items()
    ]
    return torch.stack(errors).max(), tuple(name for part, name in PARTS.items() if calls[part])


@pytest.mark.parametrize("family", FAMILIES + VISION_FAMILIES)
def test_the_loss_and_every_gradient_match(family):
    # fp32's rounding alone reaches 1e-4 in the families whose activations are largest.
    assert outcome(family)[0] < 1e-3


@pytest.mark.parametrize(
    "family",
    [
        *("mistral", "mixtral", "gemma2", "gemma3", "gemma3_text", "phi3", "qwen3_moe", "qwen3_5"),
        *("gpt_oss", "olmo2", "olmo3", "granite", "smollm3", "glm4", *VISION_FAMILIES),
    ],
)
def test_a_popular_family_gets_its_norms_rotation_and_loss(family):
    assert {"norms", "RoPE", "loss"} <= set(outcome(family)[1])


@pytest.mark.skipif(not IS_LISTED_RELEASE, reason="the page is for another release")
def test_the_docs_list_what_each_family_gets():
    groups = defaultdict(list)
    for family in sorted(FAMILIES + VISION_FAMILIES):
        groups[outcome(family)[1]].append(family)
    rows = [
        f"| {', '.join(parts) or 'nothing'} | {len(families)} | {', '.join(families)} |"
        for parts, families in sorted(groups.items(), key=lambda g: (-len(g[0]), -len(g[1]), g[0]))
    ]
    assert re.findall(r"^\|.*\| \d+ \|.*", PAGE, re.MULTILINE) == rows, "\n".join(rows)
