"""The cross-entropies, the log-probabilities and the divergences, forward and backward."""

from functools import partial

import numpy as np
import pytest

import stepfuse
from array_checks import (
    assert_both_passes,
    assert_close,
    assert_equal,
    assert_gradients,
    evaluate,
    exact,
    host,
    tensor,
    with_options,
)
from reference import attention
from reference.loss import (
    cross_entropy,
    jsd,
    kl_div,
    linear_cross_entropy,
    linear_jsd,
    token_log_probs,
    tvd,
)

TARGET = np.array([[0, 6, 3], [2, 3, 5]])
EVERY_OPTION = {
    "class_weight": np.linspace(0.5, 2, 7, dtype="float32"),
    "token_weight": np.array([[1, 2, 3], [0.5, 1, 0.25]], "float32"),
    "ignore_index": 3,
    "label_smoothing": 0.1,
    "z_loss_scale": 0.05,
    "softcap": 4.0,
}
CASES = {
    "plain": {},
    "mean": EVERY_OPTION,
    "denominator": EVERY_OPTION | {"denominator": 11},
    "sum": EVERY_OPTION | {"reduction": "sum"},
    "none": EVERY_OPTION | {"reduction": "none"},
}


def classes_last(logits, target=TARGET, class_weight=None, **options):
    return cross_entropy(logits.movedim(-1, 1), tensor(target), weight=class_weight, **options)


@pytest.fixture(params=CASES)
def case(request, xp, normal):
    """The options, their formula, and an upstream gradient as keywords and as values."""
    options = CASES[request.param]
    formula = with_options(classes_last, **options)
    options = {k: xp.asarray(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    dloss = normal()
    if request.param != "none":
        return options, formula, {"dloss": dloss}, exact(dloss)
    each = normal(2, 3)
    return options, formula, {"dloss": dloss, "dtoken_loss": each}, exact(dloss) * exact(each)


def test_cross_entropy(xp, normal, dtype, case):
    options, formula, upstream, upstream_values = case
    logits, target = normal(2, 3, 7, dtype=dtype), xp.asarray(TARGET)
    result = stepfuse.cross_entropy_forward(logits, target, dlogits=True, dloss=3, **options)
    assert_both_passes(formula, [logits], result.loss, 3, [result.dlogits])
    dlogits = stepfuse.cross_entropy_backward(logits, target, lse=result.lse, **upstream, **options)
    assert_gradients([dlogits], formula, [logits], upstream_values)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_soft_cross_entropy(xp, normal, dtype, reduction):
    options = {k: v for k, v in EVERY_OPTION.items() if k != "ignore_index"}
    options["reduction"] = reduction

    def soft(logits, target, class_weight, **options):
        return cross_entropy(logits.mT, target.mT, weight=class_weight, **options)

    formula = with_options(soft, **options)
    options = {k: xp.asarray(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    inputs = [normal(2, 3, 7, dtype=dtype), normal(2, 3, 7)]
    result = stepfuse.soft_cross_entropy_forward(*inputs, **options)
    saved = {"lse": result.lse, "target_sum": result.target_sum}
    gradients = stepfuse.soft_cross_entropy_backward(
        *inputs, **saved, dloss=3, dtarget=True, **options
    )
    assert_both_passes(formula, inputs, result.loss, 3, gradients)


def test_linear_cross_entropy(xp, normal, dtype, case):
    options, formula, upstream, upstream_values = case
    inputs = x, weight, bias = [normal(*shape, dtype=dtype) for shape in [(2, 3, 4), (7, 4), (7,)]]
    arguments, options = (x, weight, xp.asarray(TARGET)), options | {"bias": bias}

    def linear_formula(x, weight, bias):
        return formula(x @ weight.T + bias)

    result = stepfuse.linear_cross_entropy_forward(
        *arguments, dx=True, dweight=True, dbias=True, dloss=3, **options
    )
    gradients = result.dx, result.dweight, result.dbias
    assert_both_passes(linear_formula, inputs, result.loss, 3, gradients, precision=dtype)
    gradients = stepfuse.linear_cross_entropy_backward(*arguments, **upstream, **options)
    assert_gradients(gradients, linear_formula, inputs, upstream_values)


@pytest.fixture(params=["cross_entropy", "linear_cross_entropy"])
def forward(request, xp):
    """Either forward pass, as a function of 7 logits a token."""
    if request.param == "cross_entropy":
        return stepfuse.cross_entropy_forward
    identity = xp.asarray(np.eye(7, dtype="float32"))
    return lambda x, *rest, **options: stepfuse.linear_cross_entropy_forward(
        x, identity, *rest, **options
    )


def test_side_outputs(xp, normal, forward):
    logits, target = normal(2, 3, 7), xp.asarray(TARGET)
    options = {"ignore_index": 3, "z_loss_scale": 0.1}
    result = forward(logits, target, z_loss=True, token_loss=True, prediction=True, **options)
    kept = TARGET != 3
    lse = np.logaddexp.reduce(exact(logits), axis=-1) * kept
    assert_close(result.lse, lse)
    assert_close(result.z_loss, 0.1 * np.mean(lse[kept] ** 2))
    assert_close(result.token_loss, evaluate(classes_last, logits, reduction="none", **options))
    assert_equal(result.prediction, np.where(kept, host(logits).argmax(-1), -1))


def test_only_the_loss_and_lse_come_by_default(xp, normal, forward):
    result = forward(normal(2, 3, 7), xp.asarray(TARGET))
    given = {name for name in result.__slots__ if getattr(result, name) is not None}
    assert given == {"loss", "lse"}


def test_unreduced_loss_goes_to_the_given_token_loss(xp, normal, forward):
    logits, given = normal(2, 3, 7), normal(2, 3)
    assert forward(logits, xp.asarray(TARGET), reduction="none", token_loss=given).loss is given
    assert_close(given, evaluate(classes_last, logits, reduction="none"))


def test_invalid_targets_are_counted(xp, normal, forward):
    count, target = xp.asarray(np.array(0, "int32")), xp.asarray(np.array([7, -1, 2**32 + 1, 0]))
    assert np.isnan(float(forward(normal(4, 7), target, invalid_count=count).loss))
    assert int(count) == 3


def test_an_invalid_target_is_an_error_on_the_cpu():
    x, weight = np.ones((3, 4), "float32"), np.ones((7, 4), "float32")
    with pytest.raises(stepfuse.OutOfRangeError, match="target holds 4,"):
        stepfuse.cross_entropy_forward(x, np.array([3, -100, 4]))
    with pytest.raises(IndexError, match="target holds -100,"):
        stepfuse.linear_cross_entropy_forward(x, weight, np.array([6, 9, -100]), ignore_index=9)
    with pytest.raises(ValueError, match="max_kept_tokens is 1, but 2 are kept"):
        stepfuse.linear_cross_entropy_forward(x, weight, np.array([6, -100, 0]), max_kept_tokens=1)


def test_micro_batches_add_up_to_the_whole(xp, normal):
    x, weight, target = normal(2, 3, 4), normal(7, 4), xp.asarray(TARGET)
    kept, dweight = xp.asarray(np.array(4)), xp.asarray(np.zeros((7, 4), "float32"))
    options = {"ignore_index": 3, "denominator": kept, "max_kept_tokens": 2, "accumulate": True}
    losses = [
        stepfuse.linear_cross_entropy_forward(
            x[i], weight, target[i], dweight=dweight, **options
        ).loss
        for i in range(2)
    ]
    formula = partial(linear_cross_entropy, tensor(x), target=tensor(TARGET), ignore_index=3)
    assert sum(map(float, losses)) == pytest.approx(evaluate(formula, weight), rel=1e-5)
    assert_gradients([dweight], formula, [weight])


def test_workspace_bytes_bounds_the_scratch(xp, normal, launches):
    x, weight, target = normal(2048, 8), normal(1024, 8), np.arange(2048) % 1024
    run = partial(stepfuse.linear_cross_entropy_forward, x, weight, xp.asarray(target))
    run()
    bound = launches[-1].max_workspace_bytes - 2**22
    loss = run(max_workspace_bytes=bound).loss
    assert launches[-1].max_workspace_bytes == bound
    assert_close(loss, evaluate(linear_cross_entropy, x, weight, target))
    with pytest.raises(stepfuse.WorkspaceTooSmallError, match="workspace"):
        run(max_workspace_bytes=1)


KEPT = np.array([True, False, True])
DIVERGENCES = [
    (kl_div, {"log_target": log_target, "reduction": reduction})
    for log_target in (False, True)
    for reduction in ("mean", "batchmean", "sum", "none")
] + [
    (reference, options | {"reduction": reduction})
    for reference, options in [(jsd, {"beta": 0.3}), (tvd, {})]
    for reduction in ("batchmean", "none")
]


@pytest.mark.parametrize(("reference", "options"), DIVERGENCES)
def test_divergence(xp, normal, dtype, reference, options):
    x, target, upstream = (normal(3, 5, dtype=dtype) for _ in range(3))
    if reference is kl_div:
        logarithm = evaluate(attention.log_softmax, target)
        target = xp.asarray(
            (logarithm if options["log_target"] else np.exp(logarithm)).astype(dtype)
        )
    options = options | {"row_mask": xp.asarray(KEPT)}
    y = getattr(stepfuse, f"{reference.__name__}_forward")(x, target, **options)
    each = upstream if options["reduction"] == "none" else None
    backward = getattr(stepfuse, f"{reference.__name__}_backward")
    backward = partial(backward, dloss=3, delement_loss=each, **options)
    gradients, dy = backward(x, target, dtarget=True), 3 if each is None else 3 * exact(each)
    assert_both_passes(with_options(reference, **options), (x, target), y, dy, gradients)
    if reference is kl_div:  # whose dx does not depend on x
        dx_alone, nothing = backward(None, target)
        assert_close(dx_alone, exact(gradients[0]))
        assert nothing is None


@pytest.mark.parametrize("reduction", ["batchmean", "none"])
def test_linear_jsd(xp, normal, dtype, reduction):
    inputs = [normal(*shape, dtype=dtype) for shape in [(3, 4), (7, 4), (3, 5), (7, 5)]]
    options = {"row_mask": xp.asarray(KEPT), "beta": 0.3, "temperature": 2, "reduction": reduction}
    teacher = {"teacher_input": inputs[2], "teacher_weight": inputs[3]}
    formula = with_options(linear_jsd, **teacher, **options)

    y, *gradients = stepfuse.linear_jsd_forward(*inputs, dloss=3, dx=True, dweight=True, **options)
    assert_both_passes(formula, inputs[:2], y, 3, gradients, precision=dtype)
    each = normal(3) if reduction == "none" else None
    gradients = stepfuse.linear_jsd_backward(*inputs, dtoken_loss=each, **options)
    assert_gradients(gradients, formula, inputs[:2], 1 if each is None else each)


def test_token_log_probs(xp, normal, dtype):
    x, weight, bias = inputs = [normal(*shape, dtype=dtype) for shape in [(2, 3, 4), (7, 4), (7,)]]
    target, options = xp.asarray(TARGET), {"temperature": 2, "softcap": 4, "ignore_index": 3}
    forward = partial(stepfuse.token_log_probs_forward, x, weight, target, bias=bias, **options)
    backward = partial(stepfuse.token_log_probs_backward, x, weight, target, bias=bias, **options)
    assert forward()[1:] == (None, None)

    def formula(index, x, weight, bias):
        results = token_log_probs(x, weight, tensor(target), bias, return_entropy=True, **options)
        return results[index]

    results, dy = forward(entropy=True), normal(2, 3)
    for i, upstream in enumerate(["dlog_prob", "dentropy"]):
        gradients = backward(**{upstream: dy})
        assert_both_passes(partial(formula, i), inputs, results[i], dy, gradients, precision=dtype)
