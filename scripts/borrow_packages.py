"""Lets a virtual environment import this interpreter's packages, after its own."""

import argparse
import site
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv", type=Path)
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    borrower = parser.parse_args().venv / "lib" / version / "site-packages"
    if not borrower.is_dir():
        return  # Another Python made it, and could not load our extension modules.
    known = {*site.getsitepackages(), site.getusersitepackages()}
    # addsitedir, unlike a bare path, also follows the .pth files in each folder.
    lines = [
        f"import site; site.addsitedir({folder!r})\n" for folder in sys.path if folder in known
    ]
    (borrower / "borrowed-packages.pth").write_text("".join(lines))


if __name__ == "__main__":
    main()
