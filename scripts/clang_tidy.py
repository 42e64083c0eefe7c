"""Runs clang-tidy in parallel on the host code of a GCC build, and remembers what was clean."""

import argparse
import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CLANG_TIDY = "clang-tidy-14"


@dataclass(frozen=True)
class Unit:
    """A source file and how it is compiled."""

    source: Path
    directory: Path
    compiler: str
    flags: tuple[str, ...]


def parsing_flags(arguments: list[str]) -> tuple[str, ...]:
    """The flags that affect parsing. Clang may not know the rest, nor read GCC's precompiled
    headers."""
    flags = []
    remaining = iter(arguments)
    for flag in remaining:
        if flag in ("-isystem", "-include"):
            path = next(remaining)
            if "cmake_pch" not in path:
                flags += [flag, path]
        elif flag.startswith(("-D", "-U", "-I", "-m", "-std=", "-fopenmp", "-pthread")):
            flags.append(flag)
    return tuple(flags)


def host_units(builds: list[Path], paths: list[Path]) -> list[Unit]:
    """Each host source under `paths`, as the first build that has it compiles it."""
    units: dict[Path, Unit] = {}
    for build in builds:
        database = build / "compile_commands.json"
        if not database.exists():
            sys.exit(f"{database} is missing: configure that folder first, as `make lint` does")
        for entry in json.loads(database.read_text()):
            source = Path(entry["file"]).resolve()
            wanted = any(source.is_relative_to(path.resolve()) for path in paths)
            generated = source.is_relative_to(build.resolve())
            if wanted and not generated and source.suffix != ".cu":
                compiler, *arguments = shlex.split(entry["command"])
                unit = Unit(source, Path(entry["directory"]), compiler, parsing_flags(arguments))
                units.setdefault(source, unit)
    return list(units.values())


@functools.cache
def output_of(*command: str) -> str:
    return subprocess.check_output(command, text=True).strip()


@functools.cache
def file_digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def fingerprint(unit: Unit) -> str | None:
    """A hash of all that the result depends on, or None if the unit does not preprocess."""
    scan = subprocess.run(
        [unit.compiler, *unit.flags, "-M", "-MT", "target", unit.source],
        cwd=unit.directory,
        capture_output=True,
        text=True,
    )
    if scan.returncode != 0:
        return None
    _, *included = shlex.split(scan.stdout.replace("\\\n", " "))
    settings = output_of(CLANG_TIDY, "--dump-config", str(unit.source), "--")
    digest = hashlib.sha256(repr((unit, settings, output_of(CLANG_TIDY, "--version"))).encode())
    for path in (__file__, *included):
        digest.update(file_digest(unit.directory / path))
    return digest.hexdigest()


def openmp_flags(compiler: str) -> list[str]:
    """Falls back on GCC's omp.h, less the one attribute in it that Clang rejects."""
    return ["-idirafter", output_of(compiler, "-print-file-name=include"), "-D__malloc__(x)="]


def findings(unit: Unit, cache: Path) -> str:
    """What clang-tidy reports, which is nothing for a clean unit."""
    key = fingerprint(unit)
    if key and (cache / key).exists():
        return ""
    result = subprocess.run(
        [CLANG_TIDY, "--quiet", unit.source, "--", *unit.flags, *openmp_flags(unit.compiler)],
        cwd=unit.directory,
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        return result.stdout or f"{unit.source}: exit status {result.returncode}\n{result.stderr}"
    if key:
        (cache / key).touch()
    return ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--build", action="append", required=True, type=Path, help="a CMake folder; may be repeated"
    )
    parser.add_argument("paths", nargs="*", type=Path, default=[ROOT])
    args = parser.parse_args()

    units = host_units(args.build, args.paths)
    cache = args.build[0] / "clang-tidy-cache"
    cache.mkdir(exist_ok=True)
    failures = 0
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for report in filter(None, pool.map(lambda unit: findings(unit, cache), units)):
            print(report, flush=True)
            failures += 1
    print(f"clang-tidy: {len(units) - failures} of {len(units)} files are clean")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
