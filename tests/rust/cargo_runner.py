"""Running cargo on the crates, or on a program that uses them."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from stepfuse import abi

SONAME = f"libstepfuse.so.{abi.STEPFUSE_ABI_MAJOR}"
ROOT = Path(__file__).resolve().parents[2]
CRATES = ROOT / "bindings/rust"
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "build/cargo")).resolve()


def library():
    return Path(os.environ["STEPFUSE_LIBRARY"]).resolve()


def require_cargo():
    if not shutil.which("cargo"):
        pytest.skip("needs cargo")


def cargo(command, folder, *arguments, check=True, **settings):
    """`settings` are environment variables; None removes one."""
    require_cargo()
    defaults = {"CARGO_TARGET_DIR": TARGET, "STEPFUSE_LIBRARY": library(), "DOCS_RS": None}
    environment = os.environ | defaults | settings
    result = subprocess.run(
        ["cargo", command, "--offline", *arguments],
        cwd=folder,
        env={name: str(value) for name, value in environment.items() if value is not None},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result


def example_program():
    """STEPFUSE_RUST_EXAMPLE names a prebuilt one, for machines with no cargo."""
    if prebuilt := os.environ.get("STEPFUSE_RUST_EXAMPLE"):
        return Path(prebuilt).resolve()
    cargo("build", ROOT / "examples/rust", "--locked", "--release")
    return TARGET / "release/stepfuse-example"


def run_program(command, folder, **settings):
    """Runs it with `folder` as the first place to look for the library."""
    if not (folder / SONAME).exists():
        (folder / SONAME).symlink_to(library())
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    environment = os.environ | {"LD_LIBRARY_PATH": search_path} | settings
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def write_program(folder, name, source, crate=CRATES / "stepfuse"):
    (folder / "src").mkdir(parents=True)
    (folder / "src/main.rs").write_text(source)
    (folder / "Cargo.toml").write_text(
        f'[package]\nname = "{name}"\nversion = "0.0.0"\nedition = "2021"\n[workspace]\n'
        f"[dependencies]\n{crate.name} = {{ path = '{crate}' }}\n"
    )
    return folder
