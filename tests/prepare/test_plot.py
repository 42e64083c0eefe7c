import numpy as np
import pytest
from matplotlib.figure import Figure

from preparing import json_lines
from stepfuse.plot import draw, main, read_run

STEPS = json_lines(
    [
        {
            "step": 1,
            "initial_val_loss": 4,
            "loss": 3.0,
            "grad_norm": 1.0,
            "lr": 0.1,
            "tokens_per_s": 10,
        },
        {"step": 2, "loss": None, "grad_norm": None, "val_loss": 2.5},
        {"step": 3, "loss": 1.0, "skipped": False},
    ]
)


def test_draws_each_runs_losses_with_gaps_for_nulls(tmp_path):
    (tmp_path / "a").write_text(STEPS + '{"step": 4, "lo')
    (tmp_path / "b").write_text('\ufeff{"step": 7, "loss": 2}\r\n\r\n', encoding="utf-8")
    figure = draw({name: read_run(tmp_path / name) for name in "ab"})
    lines = {line.get_label(): line.get_xydata() for line in figure.axes[0].lines}
    expected = {"a: loss": [[1, 3], [2, np.nan], [3, 1]], "a: val_loss": [[0, 4], [2, 2.5]]}
    np.testing.assert_equal(lines, expected | {"b: loss": [[7, 2]]})


@pytest.mark.parametrize(
    ("name", "start"), [("a.png", b"\x89PNG"), ("new/a.svg", b"<?xml"), ("a.pdf", b"%PDF")]
)
def test_writes_the_format_of_the_name_and_replaces_only_its_own(tmp_path, name, start):
    log, output = tmp_path / "$_^$", tmp_path / name
    log.write_text(STEPS)
    for _ in range(2):
        main([str(log), f"--output={output}"])
        assert output.read_bytes().startswith(start)
    Figure().savefig(output)
    figure = output.read_bytes()
    with pytest.raises(SystemExit, match="not a plot of stepfuse-plot; choose another name"):
        main([str(log), f"--output={output}"])
    assert output.read_bytes() == figure


@pytest.mark.parametrize("loss", [None, 1e308, 10**400])
def test_draws_a_run_with_no_loss_that_can_be_shown(tmp_path, loss):
    (tmp_path / "log").write_text(json_lines([{"step": 1, "loss": loss, "val_loss": loss}]))
    main([str(tmp_path / "log"), f"--output={tmp_path / 'a.png'}"])
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_loss_between_two_nulls_is_marked(tmp_path):
    losses = [1.0] * 60 + [None, 2.0, None, 1.0, 1.0]
    steps = [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
    (tmp_path / "log").write_text(json_lines(steps))
    [line] = draw({"log": read_run(tmp_path / "log")}).axes[0].lines
    assert (line.get_marker(), line.get_markevery()) == (".", [61])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"step": 1, "lo\n' + STEPS, "log:1: invalid JSON"),
        (STEPS + '{"text": "a"}\n', 'log:4: expected an object with a "step"'),
        ('{"step": 1, "loss": "low"}\n', 'log:1: "loss" is "low", not a number'),
        ('{"step": NaN, "loss": 1}\n', 'log:1: expected an object with a "step"'),
        pytest.param("[" * 60_000, "log:1: the JSON is nested too deeply", id="deep"),
        pytest.param(STEPS + "1" * 70_000, "log:4: a line may have at most 65,536", id="long"),
        ("", "log: holds no step"),
    ],
)
def test_names_a_broken_line(tmp_path, text, cause):
    (tmp_path / "log").write_text(text)
    with pytest.raises(SystemExit, match=cause):
        main([str(tmp_path / "log"), f"--output={tmp_path / 'a.png'}"])
    assert [path.name for path in tmp_path.iterdir()] == ["log"]
