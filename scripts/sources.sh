# shellcheck shell=bash
# Lists the project's own files, with or without git. Sourced from the repository's root.

# sources 'PATTERN...' [PATH...]: the files under the paths whose names match, in a fixed order.
sources() {
  local patterns pattern names=()
  read -ra patterns <<<"$1"
  shift
  for pattern in "${patterns[@]}"; do names+=(-o -name "$pattern"); done
  find "${@:-.}" \
    -type d \( -name '.?*' ! -name .ci -o -name build -o -name 'build-*' -o -name runs \
    -o -name target \) -prune \
    -o -type f \( -false "${names[@]}" \) -print | LC_ALL=C sort
}

c_sources() { sources '*.h *.c *.hpp *.cc *.cpp *.cuh *.cu' "$@"; }
python_sources() { sources '*.py' "$@"; }
shell_sources() { sources '*.sh run' "$@"; }

# cargo_each COMMAND [ARGUMENT...]: runs cargo in each Rust workspace, stopping at a failure.
cargo_each() {
  local workspace
  for workspace in bindings/rust examples/rust; do (cd "$workspace" && cargo "$@") || return; done
}

# Cargo takes whole workspaces, so paths only say whether it runs.
has_rust_sources() { [[ -n $(sources '*.rs Cargo.toml' "$@") ]]; }

# on_each_line COMMAND...: runs it with the lines of standard input as arguments, if there are any.
on_each_line() { xargs --no-run-if-empty --delimiter '\n' "$@"; }
