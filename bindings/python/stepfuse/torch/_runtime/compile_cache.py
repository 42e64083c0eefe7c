"""Keeps torch.compile from reusing graphs that it traced through other versions of our operators.

Its disk cache is keyed by the forward graph, but also holds the backward graph and the shapes of
outputs, which come from this package's code. The key therefore gets a checksum of that code.
"""

import zlib
from pathlib import Path

import torch.compiler.config


def tag_compile_cache(package: Path = Path(__file__).parents[1]) -> None:
    checksum = zlib.crc32(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py"))))
    torch.compiler.config.cache_key_tag += f"stepfuse-{checksum:08x}"
