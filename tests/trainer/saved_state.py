"""Reads a checkpoint from its description in docs/checkpoints.md, with none of the trainer."""

import json
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from reference.models import Tensors


def checkpoint(output: Path, step: int) -> Path:
    return output / f"checkpoints/step-{step:08}"


def checkpoint_names(output: Path) -> list[str]:
    return sorted(path.name for path in (output / "checkpoints").iterdir())


def contents_of(folder: Path) -> dict[str, bytes]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def read_manifest(folder: Path) -> dict[str, Any]:
    text = (folder / "manifest.json").read_bytes()
    assert (folder / "manifest.crc32").read_text() == f"{zlib.crc32(text):08x}\n"
    manifest: dict[str, Any] = json.loads(text)
    return manifest


def rewrite_manifest(folder: Path, **changes: object) -> None:
    text = json.dumps(read_manifest(folder) | changes).encode()
    (folder / "manifest.json").write_bytes(text)
    (folder / "manifest.crc32").write_text(f"{zlib.crc32(text):08x}\n")


def read_state(folder: Path) -> Tensors:
    """Flat tensors, by "kind/parameter"."""
    pieces: dict[str, dict[int, torch.Tensor]] = defaultdict(dict)
    for shard in read_manifest(folder)["shards"]:
        stored = (folder / shard["file"]).read_bytes()
        assert (len(stored), f"{zlib.crc32(stored):08x}") == (shard["bytes"], shard["crc32"])
        for key, piece in load_file(folder / shard["file"]).items():
            name, _, first = key.rpartition("@")
            pieces[name][int(first)] = piece
    return {
        name: torch.cat([parts[first] for first in sorted(parts)]) for name, parts in pieces.items()
    }
