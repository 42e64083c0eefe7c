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
check_shellcheck() { shell_sources "$@" | on_each_line shellcheck --external-sources; }
check_bindings() { .venv/bin/python scripts/generate_bindings.py --check; }
check_layers() { .venv/bin/python scripts/check_layers.py; }
check_rustfmt() { ! has_rust_sources "$@" || cargo_each fmt --check; }
check_clippy() { ! has_rust_sources "$@" || cargo_check clippy --all-targets -- -D warnings; }
check_rustdoc() { ! has_rust_sources "$@" || RUSTDOCFLAGS='-D warnings' cargo_check doc --no-deps; }

# DOCS_RS tells the crates that nothing will be linked, so the library need not be built.
cargo_check() {
  DOCS_RS=1 CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-$build/cargo}") \
    cargo_each "$1" --quiet --offline --locked "${@:2}"
}

# The host files that the build compiles, alone or in a unit for their folder, and the no_* stand-ins
# that another build would. GCC has judged the warnings, and lends its omp.h less one attribute.
check_clang_tidy() {
  local compiled wanted
  compiled=$(grep -oP '"file": "\K[^"]*' "$build/compile_commands.json") || return
  wanted=$(sources '*.c *.cpp' "$@" | on_each_line realpath)
  [[ -n $wanted ]] || return 0
  {
    grep /Unity/ <<<"$compiled" | on_each_line grep --files-with-matches -Fe "$wanted" || true
    on_each_line realpath --canonicalize-missing <<<"$compiled" | sort -u | grep -Fxe "$wanted" || true
    grep /no_ <<<"$wanted" || true
  } |
    on_each_line --max-procs "$(nproc)" --max-args 1 .venv/bin/clang-tidy -p "$build" --quiet \
      --config-file .clang-tidy \
      --extra-arg={-w,-idirafter"$(gcc -print-file-name=include)",'-D__malloc__(x)='}
}

# One run refuses two modules of one name, so each folder of examples has its own.
check_mypy() {
  local typed folder status=0
  typed=$(python_sources "$@" | sed -E 's,^\./,,; \,(^|/)tests/,d')
  sed '\,^examples/.*/,d; /^$/d' <<<"$typed" | on_each_line .venv/bin/mypy || status=1
  for folder in examples/*/; do
    sed -n "\,^$folder,p" <<<"$typed" | on_each_line .venv/bin/mypy || status=1
  done
  return $status
}

failed=()
for linter in bindings layers clang-format ruff ruff-format mypy rustfmt clippy rustdoc \
  shellcheck clang-tidy; do
  echo "lint: $linter"
  "check_${linter//-/_}" "$@" || failed+=("$linter")
done
if ((${#failed[@]} > 0)); then
  echo "lint: failed: ${failed[*]}" >&2
  exit 1
fi
