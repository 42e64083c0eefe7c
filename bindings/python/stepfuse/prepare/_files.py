"""Finds the input files, and tells their formats by their names."""

import re
from collections.abc import Iterable
from pathlib import Path
from stat import S_ISFIFO

from stepfuse._command_line import InputError, require_packages

_FORMATS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
}
_UNREAD_SUFFIXES = (".arrow", ".feather", ".ods", ".xls", ".xlsx")
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)


def input_files(inputs: Iterable[Path], file_format: str) -> list[Path]:
    """Each folder stands for its shards. Raises for a file that cannot be read."""
    paths = [path for each in inputs for path in (_shards(each) if each.is_dir() else [each])]
    for path in paths:
        if not S_ISFIFO(path.stat().st_mode):  # Closing a pipe would end its writer.
            path.open("rb").close()
        if file_format == "auto" and _suffix(path) in _UNREAD_SUFFIXES:
            raise InputError(f"{path}: {_suffix(path)} is not read; save it as CSV or Parquet")
        if format_of(path, file_format) == "parquet":
            require_packages("pyarrow", extra="prepare")
    return paths


def format_of(path: Path, given: str) -> str:
    """All that the name adds to how the file is read. With "auto", its start decides."""
    found = _FORMATS.get(_suffix(path), given) if given == "auto" else given
    return "tsv" if found == "csv" and ".tsv" in path.name.lower() else found


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _shards(folder: Path) -> list[Path]:
    found = (p for p in folder.rglob("*") if format_of(p, "auto") == "parquet" and not p.is_dir())
    # Spark and the hub's client keep their own files under such names.
    names = sorted(
        name
        for name in (path.relative_to(folder) for path in found)
        if not any(part.startswith((".", "_")) for part in name.parts)
    )
    if not names:
        raise InputError(f"{folder}: the folder has no Parquet file; name the files to read")
    held_out = [name for name in names if _HELD_OUT.search(str(name))]
    if 0 < len(held_out) < len(names):
        raise InputError(
            f"{folder}: {held_out[0]} seems to be of a held-out split; name the files to train on"
        )
    return [folder / name for name in names]
