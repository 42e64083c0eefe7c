"""TRL's trainers take a patched model to the unpatched losses."""

import pytest
import tokenizers
import torch
import transformers
import trl
from accelerate.state import AcceleratorState
from datasets import Dataset
from peft import LoraConfig

import stepfuse.hf
from hf_models import VOCAB, assert_match, make_model

pytestmark = pytest.mark.filterwarnings("ignore")


def word_tokenizer():
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCAB)}, "w2")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="w0", eos_token="w1"
    )


def texts(*columns):
    numbers = torch.Generator().manual_seed(3)

    def text(length):
        return "".join(
            f" w{i}" for i in torch.randint(3, VOCAB, (length,), generator=numbers).tolist()
        )

    return Dataset.from_dict({name: [text(3 + row) for row in range(8)] for name in columns})


def count_of_even_words(completion_ids, **_):
    return [float(sum(i % 2 == 0 for i in ids)) for ids in completion_ids]


METHODS = {
    "SFT": (("prompt", "completion"), {}, {}),
    "SFT, reading logits": (("prompt", "completion"), {"label_smoothing_factor": 0.1}, {}),
    "DPO": (("prompt", "chosen", "rejected"), {}, {}),
    "GRPO": (
        ("prompt",),
        {"num_generations": 2, "max_completion_length": 6, "beta": 0.1, "num_iterations": 2},
        {"reward_funcs": count_of_even_words},
    ),
}


def train(method, model, folder, lora):
    columns, settings, arguments = METHODS[method]
    name = method.partition(",")[0]
    config = getattr(trl, f"{name}Config")(
        folder,
        use_cpu=True,
        bf16=False,
        max_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    AcceleratorState._reset_state(reset_partial_state=True)  # it remembers the first device
    torch.manual_seed(4)
    trainer = getattr(trl, f"{name}Trainer")(
        model,
        args=config,
        train_dataset=texts(*columns),
        processing_class=word_tokenizer(),
        peft_config=LoraConfig(target_modules="all-linear", lora_dropout=0.1) if lora else None,
        **arguments,
    )
    start = {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}
    trainer.train()
    steps = [line for line in trainer.state.log_history if "loss" in line]
    updates = [(model.get_parameter(name).detach() - p).flatten() for name, p in start.items()]
    figures = {key: torch.tensor([line[key] for line in steps]) for key in ("loss", "grad_norm")}
    return figures | {"update": torch.cat(updates)}


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_trains_to_the_unpatched_losses(method, lora, tmp_path):
    make_model().save_pretrained(tmp_path / "base")  # TRL loads its reference model from here
    ours, theirs = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base") for _ in "ab"
    )
    report = stepfuse.hf.patch(ours)
    assert_match(*(train(method, model, tmp_path, lora) for model in (ours, theirs)), 1e-3)
    called = {option for option, times in report.calls.items() if times}
    assert called == {"rms_norm", "rope", "swiglu", *(["lora"] if lora else [])}
    assert "0 loss" in str(report)
