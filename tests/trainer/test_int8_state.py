"""--optimizer-state int8, on a model whose sizes are no multiple of a block of moments."""

import json
import shutil

import pytest
import torch

from reference.models import relative_error
from saved_state import checkpoint, read_manifest, read_state
from trainer_cli import VERSION_2, placed, refusal, succeed, summary_row, train

# Its layer has 2,160 weights that decay, which end inside a block, and then 36 that do not.
ODD = {"model": VERSION_2 / "initial", "data": VERSION_2 / "text", "seq_len": 8, "dtype": "fp32"}
STEADY = {"lr": 0.01, "warmup_steps": 0, "min_lr_ratio": 1}


def test_only_the_matrices_decay_and_each_once(device):
    """The first step's update does not depend on how its moments are then stored."""
    flags = ODD | STEADY | {"device": device, "steps": 1, "weight_decay": 10}
    exact, run = (train(optimizer_state=state, **flags) for state in ("fp32", "int8"))
    torch.testing.assert_close(run.weights, exact.weights, rtol=1e-6, atol=1e-8)


def test_the_checkpoint_holds_the_moments_as_documented(tmp_path, device):
    flags = ODD | STEADY | placed(device, 2) | {"steps": 1}
    for state in ("fp32", "int8"):
        succeed(output=tmp_path / state, optimizer_state=state, **flags)
    exact, stored = (read_state(checkpoint(tmp_path / state, 1)) for state in ("fp32", "int8"))

    layer = [f"self_attn.{name}_proj" for name in "qkvo"]
    layer += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    layer += ["input_layernorm", "self_attn.q_norm", "self_attn.k_norm", "post_attention_layernorm"]
    for unit in (["embed_tokens"], [f"layers.0.{name}" for name in layer], ["norm"]):
        names = [f"model.{name}.weight" for name in unit]
        a, b, m, v = (
            torch.cat([state[f"{kind}/{name}"] for name in names]).double()
            for state in (stored, exact)
            for kind in ("exp_avg", "exp_avg_sq")
        )
        m_scale, v_scale = (
            stored[f"{kind}_scale/{names[0]}"].repeat_interleave(128)[: len(a)]
            for kind in ("exp_avg", "exp_avg_sq")
        )
        decoded_v = v_scale * (b / 8).floor().exp2() * (1 + b % 8 / 8)
        assert relative_error(decoded_v, v) < 1 / 8
        assert relative_error(m_scale * a * decoded_v.sqrt(), m) < 1 / 64


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_resume_on_other_ranks_gives_the_same_state(tmp_path, device, ranks):

    flags = ODD | STEADY | {"optimizer_state": "int8", "steps": 4}
    first = flags | placed(device, 2) | {"batch_size": 3}
    straight = train(tmp_path / "straight", **first)
    succeed(output=tmp_path / "parts", stop_after=2, **first)
    resumed = train(
        tmp_path / "parts", resume=True, batch_size=6 // ranks, **flags, **placed(device, ranks)
    )
    assert resumed.losses == pytest.approx(straight.losses[2:], rel=1e-5)

    # Gradients are summed in another order, which can tip a rare rounding the other way.
    expected, actual = (read_state(checkpoint(tmp_path / run, 4)) for run in ("straight", "parts"))
    codes = [name for name, tensor in expected.items() if tensor.dtype == torch.int8]
    differing = torch.cat([actual[name] != expected[name] for name in codes])
    assert differing.float().mean() < 0.01
    for name, weight in straight.weights.items():
        assert relative_error(resumed.weights[name], weight) < 1e-3, name


def test_format_version_2_is_still_read(tmp_path):
    shutil.copytree(VERSION_2, tmp_path, dirs_exist_ok=True)
    assert read_manifest(checkpoint(tmp_path, 2))["version"] == 2
    flags = {"model": tmp_path / "initial", "data": tmp_path / "text", "device": "cpu"}
    run = train(tmp_path, resume=True, batch_size=2, **flags)
    expected = json.loads((VERSION_2 / "losses.json").read_text())
    assert run.losses == pytest.approx(expected[2:], rel=1e-5)


def test_qwen3_8b_fits_in_49_gib_with_no_recompute():
    flags = {"model": "qwen3-8b", "device": "cuda", "seq_len": 4096, "memory_budget": "49GiB"}
    log = succeed(dry_run=True, optimizer_state="int8", **flags)
    assert summary_row(log, "recompute").startswith("none")
    assert "does not fit" in refusal(dry_run=True, **flags), "auto must not choose int8"
