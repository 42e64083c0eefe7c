"""stepfuse-plot --tensorboard."""

import json
import math
import subprocess
import sys
from contextlib import suppress

import pytest

from finetuning import read_scalars, wait_until
from stepfuse.plot import main


def lines(*losses):
    steps = [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
    steps[0] |= {"initial_val_loss": 9, "epoch": None}
    return "".join(json.dumps(step) + "\n" for step in steps)


def test_every_metric_is_written_and_only_our_own_file_replaced(tmp_path):
    (metrics := tmp_path / "metrics").write_text(lines(3, None) + '{"step": 3, "lo')
    (other := tmp_path / "events.out.tfevents.1.other").write_text("")
    for _ in range(2):
        main([str(metrics), f"--tensorboard={tmp_path}"])
    other.unlink()
    assert read_scalars(tmp_path, "loss") == [(1, 3), (2, pytest.approx(math.nan, nan_ok=True))]
    assert read_scalars(tmp_path, "val_loss") == [(0, 9)]
    assert read_scalars(tmp_path, "epoch") == []
    with pytest.raises(SystemExit, match="No such file"):
        main([str(tmp_path / "absent"), f"--tensorboard={tmp_path}"])


def test_it_follows_a_run_through_a_resume_that_repeats_steps(tmp_path):
    def shows(*losses):
        with suppress(FileNotFoundError, ValueError):  # The file is being made.
            return read_scalars(tmp_path, "loss") == list(enumerate(losses, 1))

    metrics = tmp_path / "metrics"
    code = f"import sys; sys.path[:] = {sys.path}; from stepfuse.plot import main; main()"
    command = [sys.executable, "-c", code, metrics, f"--tensorboard={tmp_path}", "--follow"]
    with subprocess.Popen(command) as process:
        try:
            for losses in [(5,), (5, 4, 3), (5, 2, 1, 7), (5, 6)]:
                (tmp_path / "next").write_text(lines(*losses))
                (tmp_path / "next").replace(metrics)
                wait_until(lambda losses=losses: shows(*losses))
        finally:
            process.terminate()
