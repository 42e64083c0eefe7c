"""The losses, with each of their options."""

import torch
import torch.nn.functional as F

import stepfuse.torch as sf
from torch_accuracy import Case, magnitude, valued

VOCAB, HIDDEN = 37, 16
_EXTRAS = {"z_loss_scale", "softcap", "token_weight", "denominator"}


def _reduce(nll, squares, target, options):
    """The header's totals, from each token's two terms."""
    kept = target != options.get("ignore_index", -100)
    scale = kept * options.get("token_weight", 1)
    nll, z_loss = scale * nll, scale * options.get("z_loss_scale", 0) * squares
    if options.get("reduction", "mean") != "mean":
        return (nll + z_loss).sum() if options["reduction"] == "sum" else nll + z_loss
    weights = options["weight"][target[kept]].sum() if "weight" in options else kept.sum()
    count = options.get("denominator", kept.sum())
    return nll.sum() / options.get("denominator", weights) + z_loss.sum() / count


def _capped(logits, options):
    cap = options.get("softcap")
    return logits if cap is None else cap * (logits / cap).tanh()


def _loss(logits, target, options):
    z = _capped(logits, options)
    own = {name: value for name, value in options.items() if name not in _EXTRAS}
    if own == options:
        return F.cross_entropy(z.movedim(-1, min(1, z.dim() - 1)), target, **own)
    nll = F.cross_entropy(z.movedim(-1, 1), target, **own | {"reduction": "none"})
    return _reduce(nll, z.logsumexp(-1) ** 2, target, options)


def _loss_size(logits, target, options):
    z = valued(_capped(logits, options), logits)
    lse = z.logsumexp(-1, keepdim=True)
    lse = valued(lse.abs().clamp(min=1), lse)
    smoothing = options.get("label_smoothing", 0)
    share = (1 - smoothing) * F.one_hot(target.clamp(min=0), VOCAB) + smoothing / VOCAB
    nll = (share * options.get("weight", 1) * (lse + magnitude(z))).sum(-1)
    return _reduce(nll, lse.squeeze(-1) ** 2, target, options)


def _tensor_options(m, names, tokens):
    makers = {
        "weight": lambda: m.positive(VOCAB),
        "token_weight": lambda: m.positive(*tokens),
        "denominator": lambda: torch.tensor(11, device=m.device),
    }
    return [makers[name]() for name in names]


def cross_entropy(name, tokens=lambda n: (n,), tensors=(), **constants):
    def inputs(m):
        shape = tokens(m.rows)
        target = m.indices(VOCAB, *shape, ignored=constants.get("ignore_index", -100))
        logits = m.normal(*shape[:1], VOCAB, *shape[1:], scale=3)
        return [logits, target, *_tensor_options(m, tensors, shape)]

    def options(values):
        return constants | dict(zip(tensors, values, strict=True))

    def classes_last(x):
        return x.movedim(min(1, x.dim() - 1), -1)

    return Case(
        f"cross_entropy{name}",
        inputs,
        lambda x, target, *values: sf.cross_entropy(x, target, **options(values)),
        lambda round, x, target, *values: _loss(classes_last(x), target, options(values)),
        lambda x, target, *values: _loss_size(classes_last(x), target, options(values)),
    )


def linear_cross_entropy(
    name, tensors=(), bias=False, dtype=None, scale=0.5, plan=None, **constants
):
    def inputs(m):
        tokens = (3, m.rows)
        return [
            m.normal(*tokens, HIDDEN),
            m.normal(VOCAB, HIDDEN, scale=scale, dtype=dtype),
            m.indices(VOCAB, *tokens, ignored=constants.get("ignore_index", -100)),
            *_tensor_options(m, tensors, tokens),
            *([m.normal(VOCAB, dtype=dtype)] if bias else []),
        ]

    def split(values):
        return constants | dict(zip(tensors, values, strict=False)), values[-1] if bias else None

    def ours(x, weight, target, *values):
        options, b = split(values)
        return sf.linear_cross_entropy(x, weight, target, linear_bias=b, **options, **plan or {})

    def reference(round, x, weight, target, *values):
        options, b = split(values)
        logits = round.value(F.linear(x, round.value(weight)))
        return _loss(round.gradient(logits + b if bias else logits), target, options)

    def size(x, weight, target, *values):
        options, b = split(values)
        logits = valued(F.linear(x, weight, b), F.linear(magnitude(x), magnitude(weight), b))
        return _loss_size(logits, target, options)

    return Case(f"linear_cross_entropy{name}", inputs, ours, reference, size, rounds_midway=True)


def kl_div(name, reduction="batchmean", log_target=False, masked=False):
    def inputs(m):
        x, target = (m.draw(m.rows, VOCAB).log_softmax(-1) for _ in range(2))
        mask = [m.indices(1, m.rows, ignored=1) == 0] if masked else []
        return [m.put(x), m.put(target if log_target else target.exp()), *mask]

    def ours(x, target, mask=None):
        return sf.kl_div(x, target, reduction=reduction, log_target=log_target, row_mask=mask)

    def reference(round, x, target, mask=slice(None)):
        if reduction == "mean":  # PyTorch warns about its own default
            return F.kl_div(x[mask], target[mask], reduction="none", log_target=log_target).mean()
        return F.kl_div(x[mask], target[mask], reduction=reduction, log_target=log_target)

    def size(x, target, mask=slice(None)):
        log = (target if log_target else target.log())[mask]
        terms = log.exp() * (valued(log.abs().clamp(min=1), log) + magnitude(x[mask]))
        divisors = {"sum": 1, "batchmean": len(terms), "mean": terms.numel()}
        return terms if reduction == "none" else terms.sum() / divisors[reduction]

    return Case(f"kl_div{name}", inputs, ours, reference, size)


_SHARED_OPTIONS = {
    "-sum": {"reduction": "sum"},
    "-none": {"reduction": "none"},
    "-ignore-index": {"ignore_index": 3},
    "-class-weight": {"tensors": ["weight"]},
    "-smoothing": {"tensors": ["weight"], "label_smoothing": 0.2},
    "-z-loss": {"z_loss_scale": 0.01},
    "-softcap": {"softcap": 4.0},
    "-token-weight": {"tensors": ["token_weight"]},
    "-denominator": {"denominator": 11},
    "-device-denominator": {"tensors": ["denominator"]},
    "-all-per-token": {
        "tensors": ["weight", "token_weight"],
        "reduction": "none",
        "label_smoothing": 0.1,
        "z_loss_scale": 0.01,
        "softcap": 4.0,
    },
}

PLAIN = [cross_entropy(""), linear_cross_entropy("", bias=True), kl_div("")]

OPTIONS = [
    *(cross_entropy(name, **options) for name, options in _SHARED_OPTIONS.items()),
    cross_entropy("-one-token", tokens=lambda n: ()),
    cross_entropy("-rank-4", tokens=lambda n: (2, n, 3), reduction="none"),
    *(linear_cross_entropy(name, **options) for name, options in _SHARED_OPTIONS.items()),
    linear_cross_entropy("-flat-logits", scale=0.01),
    linear_cross_entropy("-fp32-parameters", bias=True, dtype=torch.float32),
    linear_cross_entropy("-kept-bound", plan={"max_kept_tokens": 12}),
    *(kl_div(f"-{reduction}", reduction) for reduction in ("mean", "sum", "none")),
    kl_div("-log-target", log_target=True),
    kl_div("-row-mask", masked=True),
]
