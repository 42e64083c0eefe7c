"""What the command prints of a finished run."""

import json
import math
import shlex
from collections.abc import Iterator
from pathlib import Path

from stepfuse._command_line import row
from stepfuse._metrics import read_steps
from stepfuse.finetune._run_folder import RunFolder
from stepfuse.plot import write_plot

# Less than this is within the noise between neighbouring steps.
_NOTABLE_RISE = 1.05


def print_ending(run: RunFolder, result: Path) -> None:
    print()
    if run.metrics.exists() and run.metrics.stat().st_size > 0:
        for line in _held_out_rows(run):
            print(line)
        write_plot([run.metrics], run.plot)
        logdir = shlex.quote(str(run.tensorboard))
        print(row("plot", f"{run.plot}; for TensorBoard, --logdir {logdir}"))
    _print_result(result)


def print_export(run: RunFolder, result: Path) -> None:
    print()
    if (last := run.path / result.name).exists():
        print(row("unchanged", f"{last}, which holds the run's last step"))
    _print_result(result)


def _print_result(result: Path) -> None:
    print(row("result", f"{result}, which this loads:\n"))
    print(*_loading_lines(result), sep="\n")


def _held_out_rows(run: RunFolder) -> Iterator[str]:
    losses: dict[int, float] = {}
    for step in read_steps(run.metrics):
        for key, at in (("initial_val_loss", 0), ("val_loss", step["step"])):
            if key in step:
                losses[at] = math.nan if step[key] is None else step[key]
    if not losses:
        yield row("held out", "nothing; --validation-fraction sets a share of the data aside")
        return
    last = losses[max(losses)]
    first = losses.pop(0, None)
    before = "" if first is None else f"{first:.4f} before, "
    yield row("held out", f"loss {before}{last:.4f} after")
    if first is not None and last > first:
        yield row("warning", "the model is worse on held-out data than before; try a lower --lr")
    best = min(losses, key=lambda step: losses[step], default=0)
    if best and last > _NOTABLE_RISE * losses[best]:
        remedy = "try fewer --epochs, or --keep-best --overwrite and then --export best"
        if run.best_step == best:
            remedy = "add --export best for that step"
        yield row("warning", f"the loss was lowest at step {best}, {losses[best]:.4f}; {remedy}")


def _loading_lines(result: Path) -> list[str]:
    path = json.dumps(str(result), ensure_ascii=False)
    if result.name == "model":
        imports = ["from transformers import AutoModelForCausalLM, AutoTokenizer"]
        loader = "AutoModelForCausalLM"
    else:
        imports = [
            "from peft import AutoPeftModelForCausalLM",
            "from transformers import AutoTokenizer",
        ]
        loader = "AutoPeftModelForCausalLM"
    return [
        *imports,
        f"tokenizer = AutoTokenizer.from_pretrained({path})",
        f"model = {loader}.from_pretrained({path})",
    ]
