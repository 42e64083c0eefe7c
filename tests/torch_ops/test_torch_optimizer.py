"""AdamW, its pieces, and the operators that draw random bits."""

import copy
import inspect
import io
from types import SimpleNamespace

import pytest
import torch

import stepfuse
import stepfuse.torch as sf
from reference.inputs import Maker
from stepfuse.torch._adamw_state import complete_state
from torch_accuracy import assert_same

OPTIONS = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}


def _parameters(device, dtype=torch.float32):
    make = Maker(device, dtype)
    channels_last = make.draw(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    return [make.normal(7, 9), make.normal(33), make.put(channels_last), make.normal()]


def _in_float64(parameters):
    return [p.detach().cpu().double().requires_grad_() for p in parameters]


def _train(optimizer, steps, max_norm=None):
    """The gradients are exact in every dtype. The second parameter has none at step 1."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for step in steps:
        make = Maker("cpu", seed=step)
        for p in parameters:
            p.grad = ((make.draw(*p.shape) * 16).round() / 16).to(p)
        if step == 1:
            parameters[1].grad = None
        norm = max_norm and torch.nn.utils.clip_grad_norm_(parameters, max_norm)
        optimizer.step()
    return norm


def _assert_close(ours, exact):
    torch.testing.assert_close(_in_float64(ours), exact, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("max_norm", [None, 0.5])
def test_matches_pytorch_in_float64(max_norm, device):
    def groups(parameters):
        return [
            {"params": parameters[:2]},
            {"params": parameters[2:], "lr": 0.02, "maximize": True},
        ]

    ours = _parameters(device)
    exact = _in_float64(ours)
    optimizer = sf.AdamW(groups(ours), max_grad_norm=max_norm, **OPTIONS)
    _train(optimizer, range(5))
    norm = _train(torch.optim.AdamW(groups(exact), **OPTIONS), range(5), max_norm)
    _assert_close(ours, exact)
    if max_norm:
        assert optimizer.grad_norm.item() == pytest.approx(norm.item(), rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_master_weights(dtype, device):
    ours = _parameters(device, dtype)
    exact = _in_float64(ours)
    optimizer = sf.AdamW(ours, master_weights=dtype == torch.bfloat16, **OPTIONS)
    _train(optimizer, range(5))
    _train(torch.optim.AdamW(exact, **OPTIONS), range(5))
    masters = [optimizer.state[p]["master"] for p in ours]
    _assert_close(masters, exact)
    assert_same(ours, [master.to(dtype) for master in masters])


def _partly(w):
    w.data[1] = 5


def _by_loading(w):
    module = torch.nn.Module()
    module.w = w
    module.load_state_dict({"w": torch.full_like(w, 5)})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.detach().fill_(5),
        lambda w: w.data.mul_(0).add_(5),
        lambda w: setattr(w, "data", torch.full_like(w, 5).T),
        _partly,
        _by_loading,
    ],
)
def test_a_write_to_a_parameter_reaches_its_master(write, dtype, device):
    w = torch.nn.Parameter(torch.ones(3, 3, dtype=dtype, device=device))
    w.grad = torch.ones_like(w)
    optimizer = sf.AdamW([w], lr=1e-4, weight_decay=0, master_weights=True)
    optimizer.step()
    write(w)
    written = w == 5
    optimizer.step()
    assert written.any()
    assert torch.equal(w == 5, written)
    # The others keep the first step, which is too small for 16 bits.
    expected = torch.where(written, 5 - 1e-4, 1 - 2e-4)
    torch.testing.assert_close(optimizer.state[w]["master"], expected, rtol=0, atol=1e-6)


def test_swapping_weights_out_and_back_changes_nothing(device):
    runs = [sf.AdamW(_parameters(device, torch.float16), **OPTIONS) for _ in range(2)]
    for step in range(3):
        for optimizer in runs:
            _train(optimizer, [step])
        for p in runs[0].param_groups[0]["params"]:
            trained = p.detach().clone()
            p.detach().zero_().copy_(trained)
    assert_same(*([state["master"] for state in run.state.values()] for run in runs))


def test_weights_may_be_loaded_after_the_optimizers_state(device):
    w = torch.ones(3, dtype=torch.float16, device=device, requires_grad=True)
    w.grad = torch.ones_like(w)
    optimizer = sf.AdamW([w], weight_decay=0)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    w.data.fill_(5)
    optimizer.step()
    assert w.tolist() == [5] * 3


def test_a_parameter_may_be_cast_between_steps(device):
    ours = _parameters(device)
    optimizer = sf.AdamW(ours, **OPTIONS)
    _train(optimizer, [0])
    for p in ours:
        p.data = p.data.half()
    exact = _in_float64(ours)
    reference = torch.optim.AdamW(exact)
    reference.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for each in (optimizer, reference):
        _train(each, [2])
    _assert_close([optimizer.state[p]["master"] for p in ours], exact)


def test_a_parameter_with_gaps(device):
    whole = Maker(device).normal(4, 6).detach()
    ours, gaps = [whole[:, ::2].requires_grad_()], whole[:, 1::2].clone()
    exact = _in_float64(ours)
    for optimizer in (sf.AdamW(ours, **OPTIONS), torch.optim.AdamW(exact, **OPTIONS)):
        _train(optimizer, [2, 3])
    _assert_close(ours, exact)
    assert torch.equal(whole[:, 1::2], gaps)


@pytest.mark.parametrize(
    "options",
    [
        {"fused": True},
        {"foreach": True},
        {"capturable": True},
        {"fused": False, "foreach": False, "differentiable": False},
        {"lr": torch.tensor([0.1], dtype=torch.float64)},
        {"betas": (torch.tensor(0.9), torch.tensor(0.999))},
    ],
    ids=str,
)
def test_takes_pytorchs_arguments(options, device):
    w = torch.ones(1, device=device, requires_grad=True)
    w.grad = torch.ones_like(w)
    options = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
    optimizer = sf.AdamW([w], **{"lr": 0.1} | options)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    assert (w.item(), w.grad.item()) == (pytest.approx(0.899), 0)


def test_has_pytorchs_signature():
    ours, theirs = (inspect.signature(c).parameters for c in (sf.AdamW, torch.optim.AdamW))
    assert [(p.name, p.kind, p.default) for p in ours.values()][: len(theirs)] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]


def test_a_scheduler_drives_a_device_learning_rate(device):
    ours = _parameters(device)
    exact = _in_float64(ours)
    for optimizer in (
        sf.AdamW(ours, lr=torch.tensor(0.01, device=device)),
        torch.optim.AdamW(exact, lr=0.01),
    ):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            _train(optimizer, [step])
            scheduler.step()
    _assert_close(ours, exact)


def test_small_bf16_updates_are_not_lost(device):
    weights = torch.ones(4096, dtype=torch.bfloat16, device=device, requires_grad=True)
    weights.grad = torch.ones_like(weights)
    optimizer = sf.AdamW([weights], lr=1e-5, weight_decay=0)
    for _ in range(1000):
        optimizer.step()
    assert optimizer.state[weights]["exp_avg"].dtype == torch.bfloat16
    assert weights.double().mean().item() == pytest.approx(0.99, abs=0.0005)


@pytest.mark.parametrize(
    "options",
    [{}, {"state_dtype": torch.float32}, {"state_dtype": torch.int8}, {"master_weights": True}],
)
def test_a_resumed_run_is_bit_identical(options, device):
    straight = _parameters(device, torch.bfloat16)
    optimizer = sf.AdamW(straight, seed=7, **OPTIONS, **options)
    _train(optimizer, range(3))
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    resumed = [p.detach().clone().requires_grad_() for p in straight]
    other = sf.AdamW(resumed)
    other.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
    _train(optimizer, range(3, 6))
    _train(other, range(3, 6))
    assert_same(resumed, straight)


@pytest.mark.parametrize("order", [1, -1], ids=["from PyTorch", "to PyTorch"])
@pytest.mark.parametrize("options", [{}, {"foreach": True}], ids=str)
def test_goes_on_from_the_others_state(order, options, device):
    ours = _parameters(device)
    exact = _in_float64(ours)
    saver, loader = (torch.optim.AdamW, sf.AdamW)[::order]
    first, second = saver(ours, **OPTIONS, **options), loader(ours)
    _train(first, range(3))
    second.load_state_dict(first.state_dict())
    _train(second, range(3, 5))
    _train(torch.optim.AdamW(exact, **OPTIONS), range(5))
    _assert_close(ours, exact)


def _parameters_of_several_blocks(device, dtype=torch.float32):
    make = Maker(device, dtype)
    channels_last = make.draw(8, 6, 3, 3).contiguous(memory_format=torch.channels_last)
    return [make.normal(7, 99), make.normal(300), make.put(channels_last), make.normal(3, 256)]


def _assert_changed_alike(ours, exact, start):
    """8-bit moments put a few percent of noise into each update."""
    for p, expected, first in zip(_in_float64(ours), exact, start, strict=True):
        assert (p - expected).norm() <= 0.04 * (expected - first).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_int8_moments_follow_pytorch(dtype, device):
    ours = _parameters_of_several_blocks(device, dtype)
    exact, start = _in_float64(ours), _in_float64(ours)
    groups = [{"params": ours[:1]}, {"params": ours[1:], "state_dtype": torch.int8}]
    optimizer = sf.AdamW(groups, master_weights=True, max_grad_norm=0.5, **OPTIONS)
    _train(optimizer, range(10))
    _train(torch.optim.AdamW(exact, **OPTIONS), range(10), 0.5)
    _assert_changed_alike([optimizer.state[p].get("master", p) for p in ours], exact, start)
    moments = [t for name, t in optimizer.state[ours[-1]].items() if name.startswith("exp_avg")]
    assert sum(t.nbytes for t in moments) == ours[-1].numel() * (2 + 8 / 128)


def test_int8_moments_go_on_from_pytorchs_state_and_back_to_fp32(device):
    ours = _parameters_of_several_blocks(device)
    exact, start = _in_float64(ours), _in_float64(ours)
    first = torch.optim.AdamW(ours, **OPTIONS)
    _train(first, range(3))
    second = sf.AdamW(ours, state_dtype=torch.int8)
    second.load_state_dict(first.state_dict())
    assert second.state[ours[0]]["exp_avg_code"].dtype == torch.int8
    _train(second, range(3, 6))

    saved, third = second.state_dict(), sf.AdamW(ours)
    saved["param_groups"][0]["state_dtype"] = torch.float32
    third.load_state_dict(saved)
    assert third.state[ours[0]]["exp_avg"].dtype == torch.float32
    _train(third, range(6, 9))
    _train(torch.optim.AdamW(exact, **OPTIONS), range(9))
    _assert_changed_alike(ours, exact, start)


@pytest.mark.parametrize("name", ["exp_avg", "exp_avg_sq"])
@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_loading_as_int8_hides_nothing_that_is_not_finite(name, special):
    ours = _parameters_of_several_blocks("cpu")
    saved = _pytorchs_state(ours)
    saved["state"][1][name][5] = special
    optimizer = sf.AdamW(ours, state_dtype=torch.int8)
    optimizer.load_state_dict(saved)
    _train(optimizer, [2])
    assert ours[1][5].isnan()
    assert ours[1][128:].isfinite().all()


def test_pytorch_does_not_take_int8_codes_for_moments():
    ours = _parameters("cpu")
    theirs = torch.optim.AdamW(ours)
    theirs.load_state_dict(_pytorchs_state(ours, sf.AdamW, state_dtype=torch.int8))
    with pytest.raises(KeyError, match="exp_avg"):
        theirs.step()


def _pytorchs_state(parameters, kind=torch.optim.AdamW, **options):
    optimizer = kind(parameters, **options)
    _train(optimizer, [0])
    return optimizer.state_dict()


def test_pytorchs_state_leaves_a_groups_own_options():
    ours = _parameters("cpu", torch.bfloat16)
    optimizer = sf.AdamW([{"params": ours, "master_weights": True}])
    optimizer.load_state_dict(_pytorchs_state(ours))
    assert_same([optimizer.state[p]["master"] for p in ours], [p.float() for p in ours])


def test_loading_runs_inside_the_callers_hooks():
    ours = _parameters("cpu")
    saved, optimizer = _pytorchs_state(ours), sf.AdamW(ours)
    optimizer.register_load_state_dict_pre_hook(lambda _, wrapped: wrapped["inner"])
    optimizer.register_load_state_dict_post_hook(lambda o: o.state[ours[0]]["step"].add_(6))
    optimizer.load_state_dict({"inner": saved})
    assert optimizer.state[ours[0]]["step"] == 7
    assert torch.equal(optimizer.state[ours[0]]["exp_avg"], saved["state"][0]["exp_avg"])


@pytest.mark.parametrize(
    ("message", "size", "options"),
    [
        (r"exp_avg has shape \[1\]", 1, {}),
        ("not AdamW's", 3, {"kind": torch.optim.SGD, "momentum": 0.9}),
        ("amsgrad", 3, {"amsgrad": True}),
    ],
)
def test_a_state_that_does_not_fit_is_refused(message, size, options):
    optimizer = sf.AdamW([Maker("cpu").normal(3)], lr=0.5)
    with pytest.raises(stepfuse.Error, match=message):
        optimizer.load_state_dict(_pytorchs_state([Maker("cpu").normal(size)], **options))
    assert (optimizer.state, optimizer.param_groups[0]["lr"]) == ({}, 0.5)


def test_the_first_step_cannot_be_captured(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    on_gpu = SimpleNamespace(is_cuda=True, dtype=torch.float32)
    with pytest.raises(stepfuse.UnsupportedError, match="one step before the capture"):
        complete_state({}, {"master_weights": False}, on_gpu)


def test_a_step_inside_compiled_code():
    eager, compiled = _parameters("cpu"), _parameters("cpu")
    optimizer = sf.AdamW(compiled, max_grad_norm=0.5)
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    _train(optimizer, range(3))
    _train(sf.AdamW(eager, max_grad_norm=0.5), range(3))
    assert_same(compiled, eager)


def test_a_copy_keeps_its_clipping():
    assert copy.deepcopy(sf.AdamW(_parameters("cpu"), max_grad_norm=2.0)).max_grad_norm == 2


@pytest.mark.parametrize("max_norm", [None, 0.5])
def test_grad_scaler_unscales_and_skips(max_norm, device):
    ours = Maker(device).normal(9)
    (exact,) = _in_float64([ours])
    optimizer = sf.AdamW([ours], max_grad_norm=max_norm, **OPTIONS)
    reference = torch.optim.AdamW([exact], **OPTIONS)
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    for factor in (1.0, torch.inf, 2.0):
        optimizer.zero_grad()
        scaler.scale(ours.square().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        if factor != torch.inf:
            exact.grad = 2 * factor * exact.detach()
            torch.nn.utils.clip_grad_norm_(exact, max_norm or torch.inf)
            reference.step()
    assert optimizer.state[ours]["step"] == 2
    _assert_close([ours], [exact])


@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_an_overflow_that_was_clipped_away_still_skips(max_norm, device):
    w = torch.ones(3, device=device, requires_grad=True)
    optimizer, scaler = sf.AdamW([w], max_grad_norm=max_norm), torch.amp.GradScaler(device)
    scaler.scale(w.sum() * torch.inf).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_value_([w], 1.0)
    scaler.step(optimizer)
    assert (w.tolist(), optimizer.state[w]["step"].item()) == ([1] * 3, 0)


@pytest.mark.parametrize(
    ("dtype", "scale", "unscales"),
    [(torch.float32, 2.0**80, False), (torch.float32, 8.0, True), (torch.float16, 8.0, False)],
)
def test_the_norm_is_of_the_unscaled_gradients(dtype, scale, unscales, device):
    w = torch.ones(4, dtype=dtype, device=device, requires_grad=True)
    optimizer = sf.AdamW([w], lr=0.125, weight_decay=0, max_grad_norm=1.0)
    scaler = torch.amp.GradScaler(device, init_scale=scale)
    scaler.scale(w.sum()).backward()
    if unscales:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert optimizer.grad_norm.item() == 2
    assert w.tolist() == pytest.approx([0.875] * 4)
    assert w.grad.tolist() == [scale if dtype == torch.float16 else 1] * 4


def test_a_bad_parameter_stops_the_step_before_any_update():
    good, bad = Maker("cpu").normal(3), Maker("cpu", torch.float64).normal(3)
    before = good.detach().clone()
    with pytest.raises(NotImplementedError, match="float64"):
        _train(sf.AdamW([good, bad]), [0])
    assert torch.equal(good, before)


def test_clip_factor(device):
    sums = torch.tensor([9.0, 16], device=device)
    results = [t.item() for t in sf.clip_factor(sums, 1.0, grad_scale=0.5)]
    assert results == pytest.approx([2.5, 0.2, 0], rel=1e-5)
    assert [t.item() for t in sf.clip_factor(sums * torch.inf)] == [torch.inf, 0, 1]


@pytest.mark.parametrize(
    ("distribution", "mean", "std"),
    [("constant", 1, 0), ("uniform", 2, 2 / 12**0.5), ("normal", 1, 2)],
)
def test_fill_is_the_same_whole_or_in_shards(distribution, mean, std, device):
    options = {"shift": 1.0, "scale": 2.0, "seed": 5}
    whole = sf.fill_(torch.empty(2, 20000, device=device), distribution, **options)
    shard = sf.fill_(torch.empty(20000, device=device), distribution, first_index=20000, **options)
    assert torch.equal(whole[1], shard)
    standard_error = std / 200
    assert [whole.mean().item(), whole.std().item()] == pytest.approx(
        [mean, std], abs=4 * standard_error
    )


def test_stochastic_rounding_has_no_bias(device):
    ones = torch.ones(40000, dtype=torch.bfloat16, device=device)

    def add(seed):
        return sf.scale_add(ones, ones[0], beta=2**-10, stochastic_rounding=True, seed=seed)

    assert add(1).double().mean().item() == pytest.approx(1 + 2**-10, abs=5e-5)  # 4 standard errors
    assert torch.equal(add(1), add(1))
    assert not torch.equal(add(1), add(2))
