"""Modules of unknown classes are replaced by what they compute, and lookalikes are left."""

import copy
import importlib
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import stepfuse.hf
from hf_models import assert_match, doubled, gradients_of, operators_in, patched_twin

WIDTH = 32


class Scaler(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.gain, self.tiny = nn.Parameter(torch.randn(WIDTH)), 1e-3
        self.formula = formula

    def forward(self, x):
        return self.formula(self, x).to(x.dtype)


def inverse_rms(x, eps):
    return torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)


class Mixer(nn.Module):
    def __init__(self, formula, packed=False):
        super().__init__()
        self.last, self.one = nn.Linear(48, WIDTH), nn.Linear(WIDTH, 96 if packed else 48)
        self.two = None if packed else nn.Linear(WIDTH, 48)
        self.formula = formula

    def forward(self, x):
        halves = (self.one(x), self.two(x)) if self.two else self.one(x).chunk(2, -1)
        return self.last(self.formula(self, *halves))


def outputs(module, *inputs):
    torch.manual_seed(1)
    y = module(*inputs)
    return {"y": y, **gradients_of((y * torch.randn_like(y)).sum(), module)}


def called_parts(module, *inputs, bound=2e-5):
    """Having checked the results, on values of very different sizes."""
    inputs = inputs or [torch.randn(2, 4, WIDTH) * torch.logspace(-3, 3, 4)[:, None]]
    twin = copy.deepcopy(module)
    calls = stepfuse.hf.patch(twin).calls
    assert_match(outputs(twin, *inputs), outputs(module, *inputs), bound)
    return dict(calls)


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x: m.gain * x * inverse_rms(x, m.tiny),
        lambda m, x: (x * inverse_rms(x, m.tiny)).to(x.dtype) * (1 + m.gain),
        lambda m, x: m.gain * x / (x.square().sum(-1, keepdim=True) / WIDTH + m.tiny).sqrt(),
    ],
)
def test_any_spelling_of_rms_norm_is_replaced(formula):
    assert called_parts(Scaler(formula)) == {"rms_norm": 1}


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x: m.gain * x / (x.square().mean(-1, keepdim=True).sqrt() + m.tiny),
        lambda m, x: m.gain * (x - x.mean(-1, keepdim=True)) * inverse_rms(x, m.tiny),
        lambda m, x: m.gain * x * inverse_rms(x.clamp(-1e9, 1e9), m.tiny),
        lambda m, x: m.gain * x * inverse_rms(x.detach(), m.tiny),
        lambda m, x: m.gain * x * inverse_rms(x, m.tiny) * (2 if m.training else 1),
        lambda m, x: m.gain * x * inverse_rms(x, m.tiny) if x.sum() < 1e9 else x,
        lambda m, x: m.gain * x * inverse_rms(x, m.tiny) * 1.001,
        lambda m, x: m.gain * x * torch.rsqrt(x.square().mean(2, keepdim=True) + m.tiny),
    ],
    ids=["eps outside", "centred", "clamp", "detach", "mode", "branch", "scaled", "axis"],
)
def test_what_only_resembles_rms_norm_is_left(formula):
    assert called_parts(Scaler(formula).eval(), bound=0) == {}


@pytest.mark.parametrize("rounds_early", [False, True])
def test_a_norm_rounds_where_its_own_code_does(rounds_early):
    def formula(m, x):
        normalized = x * inverse_rms(x, m.tiny)
        return m.gain * (normalized.to(x.dtype) if rounds_early else normalized)

    norm, x = Scaler(formula).bfloat16(), torch.randn(200, WIDTH).bfloat16()
    assert (patched_twin(norm)(x) != norm(x)).float().mean() < 0.01


def test_a_setting_that_changes_later_is_obeyed():
    norm, x = Scaler(lambda m, x: m.gain * x * inverse_rms(x, m.tiny)), torch.randn(3, WIDTH)
    twin = patched_twin(norm)
    norm.tiny = twin.tiny = 0.5
    assert_match(outputs(twin, x), outputs(norm, x))
    norm.tiny = twin.tiny = 1e-3
    norm.formula = twin.formula = lambda m, x: m.gain * x
    assert_match(outputs(twin, x), outputs(norm, x))


class Configured(nn.Module):
    def __init__(self):
        super().__init__()
        self.eps, self.factors, self._shift = 1e-3, [1], 0

    def forward(self, x):
        return (x * inverse_rms(x, self.eps) * self.factors[0] + self._shift).to(x.dtype)


@pytest.mark.parametrize(
    "change", [lambda m: m.factors.insert(0, 2), lambda m: setattr(m, "_shift", 1)]
)
def test_so_is_a_list_or_a_private_setting(change):
    norm, twin, x = Configured(), Configured(), torch.randn(3, WIDTH)
    assert stepfuse.hf.patch(twin).replaced == {"rms_norm": [""]}
    change(norm)
    change(twin)
    assert torch.equal(twin(x), norm(x))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "formula",
    [
        lambda m, one, two: functional.silu(one) * two,
        lambda m, one, two: one * two * two.sigmoid(),
        lambda m, one, two: functional.gelu(one) * two,
        lambda m, one, two: one * functional.gelu(two, approximate="tanh"),
    ],
)
def test_any_gated_mlp_is_replaced(formula, packed):
    assert called_parts(Mixer(formula, packed)) == {"swiglu": 1}


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, one, two: functional.silu(one.clamp(max=100)) * two,
        lambda m, one, two: functional.silu(one) * (two + 1),
        lambda m, one, two: one * (1.702 * one).sigmoid() * two,
        lambda m, one, two: functional.dropout(functional.silu(one) * two, 1e-6, m.training),
        lambda m, one, two: (
            functional.silu(one) * (two.clamp(-9, 9) if two.dtype == torch.half else two)
        ),
        lambda m, one, two: (functional.silu(one) * two).float(),
    ],
    ids=["clamp", "offset", "quick GELU", "dropout", "clamp in fp16", "fp32"],
)
def test_what_only_resembles_a_gated_mlp_is_left(formula):
    assert called_parts(Mixer(formula).eval(), bound=0) == {}


def turn_rope(q, k, cos, sin):
    def turned(x):
        rotated, passed = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        swapped = torch.stack([-rotated[..., 1::2], rotated[..., ::2]], -1).flatten(-2)
        return torch.cat([rotated * cos[:, None] + swapped * sin[:, None], passed], -1)

    return turned(q), turned(k)


class Attender(nn.Module):
    def __init__(self):
        super().__init__()
        self.to_q, self.to_k = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.for_q, self.for_k = (
            Scaler(lambda m, x: x * inverse_rms(x, m.tiny) * (1 + m.gain)) for _ in "qk"
        )

    def forward(self, x, cos, sin):
        q = self.for_q(self.to_q(x).unflatten(-1, (2, WIDTH))).transpose(1, 2)
        k = self.for_k(self.to_k(x)[:, None])
        q, k = turn_rope(q, k, cos, sin)
        return q @ k.mT


class ReadsItsNorm(Attender):
    def forward(self, x, cos, sin):
        q = self.for_q(self.to_q(x).unflatten(-1, (2, WIDTH))).transpose(1, 2)
        k = self.for_k(self.to_k(x)[:, None])
        before = q.sum() + k.sum()
        q, k = turn_rope(q, k, cos, sin)
        return q @ k.mT + before


class CallsItsBase(Attender):
    def forward(self, x, cos, sin):
        return super().forward(x, cos, sin) + turn_rope(x[:, None], x[:, None], cos, sin)[0].sum()


def attention_inputs(rotary_dim):
    return torch.randn(2, 5, WIDTH), *torch.randn(2, 2, 5, rotary_dim)


@pytest.mark.parametrize("rotary_dim", [WIDTH, 8])
@pytest.mark.parametrize("kind", [Attender, ReadsItsNorm])
def test_a_rotation_is_fused_within_the_modules_own_code(kind, rotary_dim):
    inputs = attention_inputs(rotary_dim)
    assert called_parts(kind(), *inputs) == {"rope": 1, "rms_norm": 2}
    graph = operators_in(patched_twin(kind())(*inputs))
    assert ("qknormrope" in graph) == (kind is Attender)


class Decorated(Attender):
    forward = doubled(Attender.forward)


def test_a_decorator_on_the_forward_method_still_runs():
    assert called_parts(Decorated(), *attention_inputs(8)) == {"rope": 1, "rms_norm": 2}


def test_a_forward_method_that_cannot_be_copied_is_left():
    assert called_parts(CallsItsBase(), *attention_inputs(8)) == {"rms_norm": 2}
    assert "super()" in stepfuse.hf.patch(CallsItsBase()).skipped[""]


def test_a_source_file_that_has_changed_is_not_run(tmp_path, monkeypatch):
    path = tmp_path / "remote_code.py"
    path.write_text(Path(__file__).read_text())
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("remote_code").Attender()
    path.write_text(path.read_text().replace("return q @ k.mT\n", "return q @ k.mT * 2\n"))
    assert "not what its source file now holds" in stepfuse.hf.patch(module).skipped[""]
