"""A patched model under LoRA and under the Trainer."""

import copy

import peft
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

import stepfuse.hf
from hf_models import VOCAB, assert_match, assert_trains_alike, make_batch, make_model, patched_twin


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["up_proj"], "modules_to_save": ["lm_head", "q_norm"]},
    ],
)
def test_lora_trains_the_same(device, patch_first, targets):
    def with_lora(model):
        torch.manual_seed(2)
        config = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", **targets)
        return peft.get_peft_model(model, config).to(device)

    ours = with_lora(patched_twin(make_model()) if patch_first else make_model())
    stepfuse.hf.patch(ours)
    batch = make_batch(device)
    assert (ours(**batch).logits is None) == (targets["target_modules"] == "all-linear")
    assert_trains_alike(ours, with_lora(make_model()), batch)


def train(model, folder, device, batch_size, accumulation):
    """Sequences have very unequal numbers of kept tokens, so a mean of means would show."""
    ids = torch.randint(VOCAB, (8, 16), generator=torch.Generator().manual_seed(3))
    rows = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(16) < 2 * i, -100)}
        for i, row in enumerate(ids)
    ]
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=device == "cpu",
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=accumulation,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.5,
        logging_steps=1,
        save_strategy="no",
        dataloader_pin_memory=False,
        disable_tqdm=True,
    )
    AcceleratorState._reset_state(reset_partial_state=True)  # it remembers the first device
    start = copy.deepcopy(model.state_dict())
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=lambda seen: {"spread": seen.predictions.std()},
    )
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    metrics = trainer.evaluate()
    return {
        "losses": torch.tensor([*losses, metrics["eval_loss"]]),
        "spread of the logits": torch.tensor(metrics["eval_spread"]),
        **{name: value.cpu() - start[name] for name, value in model.state_dict().items()},
    }


def test_the_trainer_accumulates_to_the_mean_over_a_step(device, tmp_path):
    wanted = train(make_model(), tmp_path, device, batch_size=4, accumulation=1)
    got = train(patched_twin(make_model()), tmp_path, device, batch_size=1, accumulation=4)
    assert_match(got, wanted, 1e-4)
