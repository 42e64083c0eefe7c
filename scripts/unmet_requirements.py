"""Prints the lines of requirement files that this interpreter does not meet.

Unlike pip, it needs no network and starts at once. A range is met by any installed version.
"""

import argparse
import re
import sys
import sysconfig
from importlib import metadata
from pathlib import Path


def is_met(requirement: str, exact: bool) -> bool:
    name = re.split(r"[<=>]", requirement)[0]
    # A borrowed package does not count as exact: its programs are not in our bin folder.
    folders = [sysconfig.get_path("purelib")] if exact else sys.path
    versions = [found.version for found in metadata.distributions(name=name, path=folders)]
    _, pinned, version = requirement.partition("==")
    return version in versions if exact and pinned else bool(versions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exact", action="store_true", help="insist on the pinned versions")
    parser.add_argument("files", nargs="+", type=Path)
    args = parser.parse_args()
    for file in args.files:
        for line in file.read_text().splitlines():
            requirement = line.partition("#")[0].strip()
            if requirement and not is_met(requirement, args.exact):
                print(requirement)


if __name__ == "__main__":
    main()
