#!/usr/bin/env bash
# Runs every linter on the given paths, relative to the repository's root, or on the whole tree.
# clang-tidy reads its flags from a configured build folder.
#
#   scripts/lint.sh [--build FOLDER] [PATH...]
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/sources.sh

build=build
if [[ ${1:-} == --build ]]; then
  build=${2:?--build needs a folder}
  shift 2
fi
for path; do
  [[ -e $path ]] || { echo "lint: no such path: $path" >&2 && exit 2; }
done

check_clang_format() { c_sources "$@" | on_each_line .venv/bin/clang-format --dry-run --Werror; }
check_ruff() { python_sources "$@" | on_each_line .venv/bin/ruff check --quiet; }
check_ruff_format() { python_sources "$@" | on_each_line .venv/bin/ruff format --quiet --diff; }
check_mypy() { python_sources "$@" | sed -E '\,(^|/)tests/,d' | on_each_line .venv/bin/mypy; }
check_shellcheck() { shell_sources "$@" | on_each_line shellcheck --external-sources; }
check_clang_tidy() { .venv/bin/python scripts/clang_tidy.py --build "$build" "$@"; }

failed=()
for linter in clang-format ruff ruff-format mypy shellcheck clang-tidy; do
  echo "lint: $linter"
  "check_${linter//-/_}" "$@" || failed+=("$linter")
done
if ((${#failed[@]} > 0)); then
  echo "lint: failed: ${failed[*]}" >&2
  exit 1
fi
