"""Checks that each C, C++ and CUDA file includes only what its folder may."""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_ENGINES = ["lib/core", "lib/cpu", "lib/cuda"]
_BELOW_OPS = [*_ENGINES, "lib/gemm", "lib/api"]
# Each of the trainer's folders may include those before it.
_TRAINING_ORDER = (
    "common device data formats distributed planner parameters optimizer model checkpoint step"
    " run cli"
)
_TRAINING = [f"training/{name}" for name in _TRAINING_ORDER.split()]

# Besides these, a folder may include itself, the public headers and other projects' headers.
MAY_INCLUDE: dict[str, list[str]] = {
    "lib/core": [],
    "lib/cpu": ["lib/core"],
    "lib/cuda": ["lib/core"],
    "lib/gemm": _ENGINES,
    "lib/api": [*_ENGINES, "lib/gemm"],
    "lib/ops/attention": _BELOW_OPS,
    "lib/ops/lora": [*_BELOW_OPS, "lib/ops/quantize"],  # whose operands it reads
    "lib/ops/loss": [*_BELOW_OPS, "lib/ops/quantize"],  # for the head's weight gradient
    "lib/ops/mlp": _BELOW_OPS,
    "lib/ops/norm": _BELOW_OPS,
    "lib/ops/optimizer": _BELOW_OPS,
    "lib/ops/quantize": [*_BELOW_OPS, "lib/ops/mlp", "lib/ops/norm"],  # which it is fused with
    "lib/ops/rope": [*_BELOW_OPS, "lib/ops/norm"],  # RoPE is fused with the per-head norm
    "lib/ops/tensor": _BELOW_OPS,
    **{folder: _TRAINING[:index] for index, folder in enumerate(_TRAINING)},
    "bench": [],
    "bindings": [],
    "examples": [],
}

_TOPS = sorted({folder.partition("/")[0] for folder in MAY_INCLUDE})
_SUFFIXES = {".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
_INCLUDE = re.compile(r'\s*#\s*include\s*["<](.+?)[">]')


def layer_of(path: Path) -> str | None:
    return next((folder for folder in MAY_INCLUDE if path.is_relative_to(folder)), None)


def resolve(root: Path, source: Path, name: str) -> Path | None:
    """The file of this tree that `source` means by `name`, as a path from the root."""
    for folder in (str(source.parent), source.parts[0], ".", *_TOPS):
        path = (root / folder / name).resolve()
        if path.is_file() and path.is_relative_to(root):
            return path.relative_to(root)
    return None


def faults_in(root: Path, source: Path) -> Iterator[str]:
    layer = layer_of(source)
    if layer is None:
        yield f"{source}: its folder is not in the table in scripts/check_layers.py"
        return
    allowed = [layer, *MAY_INCLUDE[layer], "include/c_api"]
    for number, line in enumerate((root / source).read_text(errors="replace").splitlines(), 1):
        match = _INCLUDE.match(line)
        target = resolve(root, source, match[1]) if match else None
        if target and not any(map(target.is_relative_to, allowed)):
            rule = f"{layer} may include only {', '.join(allowed)}"
            yield f"{source}:{number}: includes {target}, but {rule}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", type=Path, default=Path(__file__).parents[1])
    root = parser.parse_args().root.resolve()
    paths = sorted(path for top in _TOPS for path in (root / top).rglob("*"))
    sources = [path.relative_to(root) for path in paths if path.suffix in _SUFFIXES]
    if not sources:
        parser.error(f"{root} has no sources under {', '.join(_TOPS)}")
    if faults := [fault for source in sources for fault in faults_in(root, source)]:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
