"""A patched model under the Trainer and FSDP2."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from accelerate.state import AcceleratorState

from hf_models import VOCAB, assert_match, calls_of, make_model, patched_twin


def train(model, folder, device, batch_size, accumulation, metrics=True):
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
        compute_metrics=(lambda seen: {"spread": seen.predictions.std()}) if metrics else None,
    )
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    scores = trainer.evaluate()
    return {
        "losses": torch.tensor([*losses, scores["eval_loss"]]),
        "spread of the logits": torch.tensor(scores.get("eval_spread", 1.0)),
        **{name: value.cpu() - start[name] for name, value in model.state_dict().items()},
    }


def test_the_trainer_accumulates_to_the_mean_over_a_step(device, tmp_path):
    wanted = train(make_model(), tmp_path, device, batch_size=4, accumulation=1)
    got = train(patched_twin(make_model()), tmp_path, device, batch_size=1, accumulation=4)
    assert_match(got, wanted, 1e-4)


def test_the_trainer_evaluates_the_loss_without_making_logits(tmp_path):
    twin, settings = (
        patched_twin(make_model()),
        {"batch_size": 4, "accumulation": 1, "metrics": False},
    )
    got, wanted = (train(model, tmp_path, "cpu", **settings) for model in (twin, make_model()))
    assert_match(got, wanted, 1e-4)
    assert (calls_of(twin)["loss"], calls_of(twin)["logits"]) == (3, 0)


def test_the_loss_stays_fused_under_fsdp2(tmp_path):
    script = Path(__file__).with_name("hf_rank.py")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    ranks = [
        subprocess.Popen([sys.executable, script, rank, "2", tmp_path / "store"], env=environment)
        for rank in "01"
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]
