"""Finds a model's folder, or fetches it from the Hugging Face hub."""

from collections.abc import Iterable
from pathlib import Path

from stepfuse._command_line import InputError


def model_folder(name: str, wanted: Iterable[str], unwanted: Iterable[str] = ()) -> Path:
    """Only the files that the patterns pick are fetched."""
    if Path(name).is_dir():
        return Path(name)
    if name.startswith((".", "/", "~")) or name.count("/") > 1:  # No hub name is like that.
        raise InputError(f"--model {name}: is not a folder")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=[*wanted], ignore_patterns=[*unwanted]))
    except Exception as error:  # Any of the HTTP client's own errors.
        raise InputError(
            f"--model {name}: is not a folder, and cannot be had from the Hugging Face hub: {error}"
        ) from error
