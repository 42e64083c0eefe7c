"""Generates what the bindings and the API reference take from the headers, or checks it."""

import argparse
import subprocess
import sys
from pathlib import Path

from abi import (
    FAMILY_HEADERS,
    HEADER,
    NOTICE,
    ROOT,
    array_functions,
    python,
    reference,
    rust_ops,
    rust_sys,
    torch_ops,
)
from abi.fields import MarkingError
from abi.operators import read_families
from abi.parser import parse

PACKAGE = ROOT / "bindings/python/stepfuse"


def tidied(path: Path, source: str) -> str:
    """Python source with its imports sorted and pruned, and formatted as the linter wants it."""
    source = f"# {NOTICE}\n{source}"
    for step in ["check", "--fix-only", "--select", "I,F401"], ["format"]:
        command = [sys.executable, "-m", "ruff", *step, "--quiet", f"--stdin-filename={path}"]
        source = subprocess.check_output(command, input=source, text=True)
    return source


def generated_files() -> dict[Path, str]:
    api = parse(HEADER)
    families = read_families(api, FAMILY_HEADERS)
    functions = array_functions.read_functions(api, families)
    modules = {
        PACKAGE / "__init__.py": array_functions.render_package(api, functions),
        PACKAGE / "_functions.py": array_functions.render(functions),
        PACKAGE / "torch/_operators/raw.py": torch_ops.render(families),
    }
    manual, rust = ROOT / "docs/python.md", ROOT / "bindings/rust"
    return {
        PACKAGE / "abi.py": python.render(api),
        **{path: tidied(path, source) for path, source in modules.items()},
        rust / "stepfuse-sys/src/generated.rs": rust_sys.render(api),
        **{rust / "stepfuse/src/ops" / n: text for n, text in rust_ops.render(families).items()},
        ROOT / "docs/api.md": reference.render(api, families),
        manual: reference.with_function_table(manual.read_text(), functions),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail if out of date")
    check = parser.parse_args().check
    try:
        files = generated_files()
    except MarkingError as error:
        sys.exit(f"{error}. docs/extending.md has the grammar of the headers' comments")
    for path, text in files.items():
        if path.exists() and path.read_text() == text:
            continue
        if check:
            sys.exit(f"{path.relative_to(ROOT)} is out of date; run `make bindings`")
        path.write_text(text)


if __name__ == "__main__":
    main()
