"""The commands that the package installs."""

import os
import sys
from pathlib import Path
from typing import NoReturn


def _nvidia_folders() -> list[str]:
    """Where NVIDIA's PyPI packages, PyTorch's among them, keep their libraries."""
    # An empty entry is the current folder, which is no place to load libraries from.
    roots = (Path(entry).absolute() for entry in sys.path if entry)
    return [str(folder) for root in roots for folder in sorted(root.glob("nvidia/*/lib"))]


def train() -> NoReturn:
    """Replaces this process with the trainer, so that signals and the exit status are its own."""
    trainer = Path(__file__).parent / "bin" / "stepfuse-train"
    # Through the environment, since cuDNN and NVRTC open further libraries by name.
    folders = [os.environ.get("LD_LIBRARY_PATH", ""), *_nvidia_folders()]
    if search_path := os.pathsep.join(filter(None, folders)):
        os.environ["LD_LIBRARY_PATH"] = search_path
    try:
        os.execv(trainer, [str(trainer), *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"stepfuse-train: cannot start {trainer}: {error.strerror}")


def prepare() -> None:
    # transformers imports PyTorch wherever it is installed, at a cost of seconds and of more memory
    # than all the rest. A tokenizer needs none of it, and this is Python's way to hide a module.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from stepfuse.prepare import main

    main()
