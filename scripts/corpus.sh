#!/usr/bin/env bash
# Prints the repository's own text, for `make train` to learn.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/sources.sh

{
  sources '*.md'
  c_sources .
  python_sources .
  shell_sources .
} | on_each_line cat
