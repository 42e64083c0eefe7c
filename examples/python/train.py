"""Trains a small network to add two digits, with every pass written out. --gpu uses CuPy."""

import argparse
import importlib
import sys

import stepfuse

DIGITS, HIDDEN, INNER, STEPS = 10, 32, 64, 100


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="use CuPy instead of NumPy")
    xp = importlib.import_module("cupy" if parser.parse_args().gpu else "numpy")

    pairs = [(a, b) for a in range(DIGITS) for b in range(DIGITS)]
    ids, target = xp.asarray(pairs), xp.asarray([a + b for a, b in pairs])

    shapes = [(DIGITS, HIDDEN // 2), (HIDDEN, 2 * INNER), (2 * DIGITS - 1, INNER)]
    table, mlp, head = (
        stepfuse.fill(xp.empty(shape, "float32"), "normal", scale=0.1, seed=seed)
        for seed, shape in enumerate(shapes)
    )
    gain = xp.ones(HIDDEN, "float32")
    params = table, gain, mlp, head
    moments = [(xp.zeros_like(param), xp.zeros_like(param)) for param in params]

    losses = []
    for step in range(1, STEPS + 1):
        x = stepfuse.embedding_forward(ids, table).reshape(-1, HIDDEN)
        normed, rstd = stepfuse.rms_norm_forward(x, gain)
        gate_up = stepfuse.matmul(normed, mlp)
        hidden = stepfuse.packed_swiglu_forward(gate_up)
        # The loss and its gradients come from one call, which never holds all the logits.
        result = stepfuse.linear_cross_entropy_forward(hidden, head, target, dx=True, dweight=True)

        dgate_up = stepfuse.packed_swiglu_backward(result.dx, gate_up)
        dmlp = stepfuse.matmul(normed.T, dgate_up)
        dx, dgain = stepfuse.rms_norm_backward(stepfuse.matmul(dgate_up, mlp.T), x, gain, rstd=rstd)
        dtable = stepfuse.embedding_backward(dx.reshape(*ids.shape, -1), ids, table)

        grads = dtable, dgain, dmlp, result.dweight
        for param, grad, state in zip(params, grads, moments, strict=True):
            stepfuse.adamw(param, grad, *state, step=step, lr=0.01)

        if step == 1 or step % 20 == 0:
            losses.append(float(result.loss))  # on a GPU, only this waits
            print(f"step {step:3}  loss {losses[-1]:.4f}")

    return 0 if losses[-1] < losses[0] / 10 else 1


if __name__ == "__main__":
    sys.exit(main())
