"""Small models of each family, and comparisons between a patched one and its twin."""

import copy
import functools
import io

import peft
import torch

import stepfuse.hf
from reference.models import relative_error, seeded_model

VOCAB = 203
FAMILIES = ["qwen3", "qwen2", "llama"]


def make_model(family="qwen3", device="cpu", dtype=torch.float32, **changes):
    """Its head size is not hidden / heads, and its norm weights and biases are not trivial."""
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 48,
        "intermediate_size": 104,
        "head_dim": 32,
        "initializer_range": 0.1,
        "eos_token_id": None,
    }
    model = seeded_model(family, **settings | changes)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.to(device, dtype)


def with_lora(model, **options):
    """B does not start at 0, so that every gradient counts."""
    torch.manual_seed(2)
    defaults = {"r": 4, "init_lora_weights": False, "target_modules": "all-linear"}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **defaults | options))


def calls_of(model):
    """What it has called since it was patched."""
    return next(
        module._stepfuse.calls for module in model.modules() if hasattr(module, "_stepfuse")
    )


def patched_twin(model, **options):
    twin = copy.deepcopy(model)
    stepfuse.hf.patch(twin, **options)
    return twin


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    return wrapper


def through_pickle(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def make_batch(device="cpu", length=19):
    """The second sequence is padded, and the first has a prompt that is not trained on."""
    ids = torch.randint(VOCAB, (2, length), generator=torch.Generator().manual_seed(1))
    mask, labels = torch.ones_like(ids), ids.clone()
    mask[1, -5:] = 0
    labels[1, -5:] = labels[0, :4] = -100
    batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    return {name: tensor.to(device) for name, tensor in batch.items()}


def results(model, batch):
    """The loss and every gradient."""
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    trained = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": loss.detach(), **trained}


def assert_match(got, wanted, bound=2e-5):
    assert got.keys() == wanted.keys()
    for name in wanted:
        assert got[name].dtype == wanted[name].dtype, name
        assert got[name].shape == wanted[name].shape, name
        assert relative_error(got[name], wanted[name]) <= bound, name


def assert_trains_alike(ours, theirs, batch=None, bound=2e-5):
    batch = batch or make_batch()
    assert_match(results(ours, batch), results(theirs, batch), bound)


def gradients_of(total, model, **options):
    return dict(enumerate(torch.autograd.grad(total, list(model.parameters()), **options)))


def operators_in(tensor):
    """The names of the autograd nodes behind a tensor, in lower case and without underscores."""
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return " ".join(node.name() for node in seen).lower().replace("_", "")


def graph_of(model):
    return sorted(operators_in(model(**make_batch()).loss).split())


def recorder(graphs):
    """A back end for torch.compile, which starts afresh and adds each graph to the list."""
    torch.compiler.reset()
    return lambda graph, _: graphs.append(graph) or graph
