"""JSD, TVD and the fused linear JSD loss."""

import numpy as np
import pytest

import stepfuse
from array_checks import (
    assert_both_passes,
    assert_gradients,
    exact,
    with_options,
)
from reference import loss

KEPT = np.array([True, False, True])


@pytest.mark.parametrize("reduction", ["batchmean", "none"])
@pytest.mark.parametrize("name", ["jsd", "tvd"])
def test_divergence(xp, normal, dtype, name, reduction):
    x, target, upstream = (normal(3, 5, dtype=dtype) for _ in range(3))
    options = {"row_mask": xp.asarray(KEPT), "reduction": reduction}
    options |= {"beta": 0.3} if name == "jsd" else {}
    forward, backward = (getattr(stepfuse, f"{name}_{part}") for part in ("forward", "backward"))
    each = upstream if reduction == "none" else None
    gradients = backward(x, target, dloss=3, delement_loss=each, dtarget=True, **options)
    formula, dy = (
        with_options(getattr(loss, name), **options),
        3 if each is None else 3 * exact(each),
    )
    assert_both_passes(formula, (x, target), forward(x, target, **options), dy, gradients)


@pytest.mark.parametrize("reduction", ["batchmean", "none"])
def test_linear_jsd(xp, normal, dtype, reduction):
    inputs = [normal(*shape, dtype=dtype) for shape in [(3, 4), (7, 4), (3, 5), (7, 5)]]
    options = {"row_mask": xp.asarray(KEPT), "beta": 0.3, "temperature": 2, "reduction": reduction}
    teacher = {"teacher_input": inputs[2], "teacher_weight": inputs[3]}
    formula = with_options(loss.linear_jsd, **teacher, **options)

    y, *gradients = stepfuse.linear_jsd_forward(*inputs, dloss=3, dx=True, dweight=True, **options)
    assert_both_passes(formula, inputs[:2], y, 3, gradients, precision=dtype)
    each = normal(3) if reduction == "none" else None
    gradients = stepfuse.linear_jsd_backward(*inputs, dtoken_loss=each, **options)
    assert_gradients(gradients, formula, inputs[:2], 1 if each is None else each)
