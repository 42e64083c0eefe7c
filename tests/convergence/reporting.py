"""What the reports on convergence records share: their table, chart and command line."""

import argparse
from collections.abc import Callable
from pathlib import Path

from tabulate import tabulate


def markdown_table(header: list[str], rows: list[list]) -> str:
    return tabulate(rows, header, "github", stralign=None, disable_numparse=True)


def save_chart(figure, title: str, path: Path) -> None:
    figure.suptitle(title, fontsize="medium")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def report(usage: str, kind: str, load: Callable, title: Callable, table: Callable, draw: Callable):
    """Prints the record that the command line names, draws it if asked to, and returns it."""
    parser = argparse.ArgumentParser(description=usage)
    parser.add_argument("record", type=Path, help=f"{kind}: a JSON file that the tests wrote")
    parser.add_argument("--chart", type=Path, help="a .png or .svg file to draw the curves to")
    arguments = parser.parse_args()
    try:
        record = load(arguments.record)
        print(f"{title(record)}.\n\n{table(record)}")
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read {arguments.record} as {kind}: {error!r}")
    if arguments.chart:
        draw(record, arguments.chart)
    return record
