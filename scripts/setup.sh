#!/usr/bin/env bash
# Installs whatever the named groups lack. With nothing missing, it never touches the network.
#
#   scripts/setup.sh build|gtest|bench|peers|precision|pytest|latest|packaging|pip|lint|format|
#                    abi|tables|wheel ...
#
# shellcheck disable=SC2086 # Lists of packages are split into words on purpose.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly python=.venv/bin/python
readonly cudnn_frontend_folder=.deps/cudnn-frontend
readonly manylinux_folder=.deps/manylinux
readonly wheels_folder=.deps/wheels

say() { echo "setup: $*" >&2; }

# Probes ask what the machine can do, so that tools from pip, conda or source count too.

has_program() { command -v "$1" >/dev/null; }

has_header() {
  [[ -e /usr/include/$1 ]] || "${CXX:-c++}" -E -x c++ - <<<"#include <$1>" &>/dev/null
}

has_module() {
  "$1" -c "import importlib.util as u, sys; sys.exit(not u.find_spec('$2'))" 2>/dev/null
}

has_openblas() {
  compgen -G '/usr/lib/*/libopenblas.so' >/dev/null || pkg-config --exists openblas 2>/dev/null
}

has_nvcc() { has_program "${CUDACXX:-nvcc}" || [[ -x /usr/local/cuda/bin/nvcc ]]; }

has_rust() { cargo clippy --version &>/dev/null && cargo fmt --version &>/dev/null; }

# What pip installs in order to build the wheel, one a line.
build_requirements() { sed -n '/^requires = \[/,/^]/s/^ *"\(.*\)",$/\1/p' pyproject.toml; }

# Prints the Debian packages that a group lacks.
missing_packages() {
  case $1 in
    build)
      has_program "${CXX:-c++}" || echo g++
      has_program cmake || echo cmake
      has_program ninja || echo ninja-build
      # The OpenMP variant shares our thread pool; the pthread one competes with it.
      has_openblas || echo libopenblas-openmp-dev
      has_header asio.hpp || echo libasio-dev
      has_header CLI/CLI.hpp || echo libcli11-dev
      has_header nlohmann/json.hpp || echo nlohmann-json3-dev
      has_header fmt/format.h || echo libfmt-dev
      has_header toml.hpp || echo libtoml11-dev
      has_header zlib.h || echo zlib1g-dev
      ;;
    gtest)
      has_header gtest/gtest.h || echo libgtest-dev
      has_header gmock/gmock.h || echo libgmock-dev
      ;;
    bench) has_header benchmark/benchmark.h || echo libbenchmark-dev ;;
    lint) has_program shellcheck || echo shellcheck ;;
  esac
}

apt_install() {
  local as_root=(env DEBIAN_FRONTEND=noninteractive)
  ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
  if has_program apt-get && has_program "${as_root[0]}"; then
    say "installing $*"
    # One dead repository fails the update, but need not fail the installation.
    "${as_root[@]}" apt-get update -qq || true
    "${as_root[@]}" apt-get install -qq -y --no-install-recommends "$@" && return
  fi
  say "cannot install what is missing. As root, run this or your system's equivalent:"
  echo "  apt-get install $*" >&2
  return 1
}

# Where python3 already has PyTorch, .venv borrows its packages instead of fetching gigabytes.
# --system-site-packages would not do: python3 may itself be a virtual environment.
create_venv() {
  local folder
  has_program python3 || apt_install python3-venv || return
  [[ -x $python ]] || python3 -m venv --clear --without-pip .venv || return
  folder=.venv/lib/python$(python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')
  if [[ -d $folder ]] && ! has_module $python torch && has_module python3 torch; then
    # addsitedir, unlike a bare path, also follows the .pth files in each folder.
    python3 -c 'import sys; print(*sys.path, sep="\n")' |
      sed -n "s/.*-packages$/import site; site.addsitedir('&')/p" >$folder/site-packages/borrowed.pth
  fi
}

ensure_pip() {
  create_venv || return
  has_module $python pip && return
  has_module python3 ensurepip || apt_install python3-venv || return
  $python -m ensurepip >/dev/null
}

uv_install() {
  if [[ ! -x .venv/bin/uv ]]; then
    ensure_pip && $python -m pip install --disable-pip-version-check --quiet --retries 1 \
      --ignore-installed 'uv>=0.13,<1' || return
  fi
  # Where Python may not write bytecode, every process would otherwise compile what it imports.
  UV_HTTP_TIMEOUT=${UV_HTTP_TIMEOUT:-180} .venv/bin/uv pip install --quiet --python $python \
    ${PYTHONDONTWRITEBYTECODE:+--compile-bytecode} "$@"
}

# uv does not see borrowed packages. A machine that lends them is often offline, and may have enough.
install_or_borrow() {
  create_venv
  if compgen -G '.venv/lib/*/site-packages/borrowed.pth' >/dev/null; then
    uv_install --group $1 --excludes <(printf '%s\n' torch triton) ||
      say "warning: could not install the group '$1', so python3's own packages must do"
  else
    uv_install --group $1
  fi
}

# Without cargo the Rust tests are skipped.
prepare_rust() {
  has_rust && return
  if has_program rustup; then
    rustup component add clippy rustfmt
  elif grep -qsx VERSION_CODENAME=bookworm /etc/os-release; then
    # Debian 12 keeps a current toolchain under these names.
    apt_install cargo-web rust-web-clippy rustfmt-web
  else
    apt_install cargo rust-clippy rustfmt
  fi || say "warning: no cargo with clippy and rustfmt, so the Rust crates cannot be checked"
}

# The packaging tests' own index, so that they install into clean environments with no network.
fetch_wheels() {
  local wanted
  ensure_pip || return
  wanted=$(echo "# $($python --version)" && build_requirements && echo numpy)
  [[ -e $wheels_folder/requirements.txt && $(<$wheels_folder/requirements.txt) == "$wanted" ]] &&
    return
  say "fetching the wheel's requirements"
  rm -rf $wheels_folder &&
    $python -m pip download --disable-pip-version-check --quiet --retries 1 \
      --dest $wheels_folder --requirement <(echo "$wanted") &&
    echo "$wanted" >$wheels_folder/requirements.txt
}

prepare_packaging() {
  has_program pkg-config || apt_install pkgconf || say "warning: stepfuse.pc will not be tested"
  has_program ccache || apt_install ccache ||
    say "warning: no ccache, so the packaging tests will compile everything again"
  fetch_wheels || say "warning: the tests that build a wheel will be skipped"
}

# The compiler that cmake/manylinux.cmake names.
fetch_manylinux_compiler() {
  local conda
  [[ -e $manylinux_folder/complete ]] && return
  [[ $(uname -m) == x86_64 ]] || return
  conda=$(type -P micromamba mamba conda | sed -n 1p)
  [[ -n $conda ]] || return
  say "fetching a compiler for glibc 2.28"
  rm -rf $manylinux_folder
  "$conda" create --quiet --yes --prefix "$PWD/$manylinux_folder" --override-channels \
    --channel conda-forge gxx_impl_linux-64=12.4 libgomp=12.4 sysroot_linux-64=2.28 || return
  # All that this file adds to GCC's defaults is to put its own folder in every binary's run path.
  rm $manylinux_folder/lib/gcc/*/*/specs && touch $manylinux_folder/complete
}

prepare_wheel() {
  ensure_pip
  uv_install --group wheel
  fetch_manylinux_compiler ||
    say "warning: no compiler for glibc 2.28, which micromamba, mamba or conda fetches on x86-64," \
      "so the wheel may need a system as recent as this one"
}

# The headers are the same in every wheel, so any Python version will do.
fetch_cudnn_frontend() {
  say "fetching the cuDNN frontend headers"
  uv_install --no-deps --only-binary :all: --python-version 3.12 --target $cudnn_frontend_folder \
    "$(build_requirements | grep -o '^nvidia-cudnn-frontend[^;]*')"
}

prepare_cuda() {
  if has_nvcc; then
    [[ -e $cudnn_frontend_folder/include/cudnn_frontend.h ]] || fetch_cudnn_frontend ||
      say "warning: no cuDNN frontend headers, so attention will have only its tiled kernels"
  fi
}

packages=$(for group; do missing_packages "$group"; done | sort -u)
[[ -z $packages ]] || apt_install $packages

for group; do
  case $group in
    build) prepare_cuda ;;
    gtest | bench) ;;
    pytest)
      install_or_borrow test
      prepare_rust
      has_program mpirun || apt_install openmpi-bin || say "warning: mpirun will not be tested"
      ;;
    latest) uv_install --group latest --target .deps/latest ;;
    peers) install_or_borrow peers || say "warning: missing peers will be left out" ;;
    precision) install_or_borrow test ;;
    packaging) prepare_packaging ;;
    pip) ensure_pip ;;
    lint)
      uv_install --group lint
      # mypy reads the types of what the package imports.
      install_or_borrow test
      prepare_rust
      ;;
    format) uv_install --group lint ;;
    wheel) prepare_wheel ;;
    abi) uv_install --group abi ;;
    tables) install_or_borrow tables || say "warning: without tabulate, no table can be printed" ;;
    *) say "unknown group '$group'; the top of $0 lists them" && exit 2 ;;
  esac
done
