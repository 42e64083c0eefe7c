#!/usr/bin/env bash
# Formats the given paths, relative to the repository's root, or the whole tree.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/sources.sh

c_sources "$@" | on_each_line .venv/bin/clang-format -i
python_sources "$@" | on_each_line .venv/bin/ruff check --quiet --select I --fix
python_sources "$@" | on_each_line .venv/bin/ruff format --quiet
if has_rust_sources "$@"; then cargo_each fmt; fi
