"""Brings tests/abi/record.txt up to date with the headers and a library built from them."""

import argparse
import sys
from pathlib import Path

from abi import HEADER, RECORD, record
from abi.parser import parse


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", required=True, type=Path)
    parser.add_argument(
        "--allow-breaks",
        action="store_true",
        help="also record changes and removals: for unreleased work, or a new STEPFUSE_ABI_MAJOR",
    )
    args = parser.parse_args()

    recorded = record.read(RECORD) if RECORD.exists() else {}
    current = record.describe(parse(HEADER), args.library)
    breaks = record.breaks(recorded, current)
    for line in breaks:
        print(line, file=sys.stderr)
    if breaks and not args.allow_breaks:
        sys.exit("Not recorded: these changes break compiled callers. See --allow-breaks.")
    record.write(RECORD, current)
    print(f"Recorded {len(record.additions(recorded, current))} additions, {len(breaks)} breaks.")


if __name__ == "__main__":
    main()
