"""Generates what the Python and Rust bindings take from the headers, or checks it."""

import argparse
import sys
from pathlib import Path

from abi import FAMILY_HEADERS, HEADER, python, rust_ops, rust_sys
from abi.operators import read_families
from abi.parser import parse

ROOT = Path(__file__).resolve().parents[1]


def generated_files() -> dict[Path, str]:
    api = parse(HEADER)
    ops = rust_ops.render(read_families(api, FAMILY_HEADERS))
    return {
        ROOT / "bindings/python/stepfuse/abi.py": python.render(api),
        ROOT / "bindings/rust/stepfuse-sys/src/generated.rs": rust_sys.render(api),
        **{ROOT / "bindings/rust/stepfuse/src/ops" / name: text for name, text in ops.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail if out of date")
    check = parser.parse_args().check
    for path, text in generated_files().items():
        if path.exists() and path.read_text() == text:
            continue
        if check:
            sys.exit(f"{path.relative_to(ROOT)} is out of date; run `make bindings`")
        path.write_text(text)


if __name__ == "__main__":
    main()
