# shellcheck shell=bash
# Lists the project's own files, with or without git. Sourced from the repository's root.

# sources 'PATTERN...' [PATH...]: the files under the paths whose names match, in a fixed order.
sources() {
  local patterns pattern names=()
  read -ra patterns <<<"$1"
  shift
  for pattern in "${patterns[@]}"; do names+=(-o -name "$pattern"); done
  find "${@:-.}" \
    -type d \( -name '.?*' ! -name .ci -o -name build -o -name 'build-*' -o -name runs \) -prune \
    -o -type f \( -false "${names[@]}" \) -print | LC_ALL=C sort
}

c_sources() { sources '*.h *.c *.hpp *.cc *.cpp *.cuh *.cu' "$@"; }
python_sources() { sources '*.py' "$@"; }
shell_sources() { sources '*.sh run' "$@"; }

# on_each_line COMMAND...: runs it with the lines of standard input as arguments, if there are any.
on_each_line() { xargs --no-run-if-empty --delimiter '\n' "$@"; }
