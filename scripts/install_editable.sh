#!/usr/bin/env bash
# Installs the Python package into .venv, using this tree's sources and a build folder's library and
# trainer. It compiles nothing and needs no network.
#
#   scripts/install_editable.sh BUILD_FOLDER
set -euo pipefail
build=$(realpath --canonicalize-existing "${1:?usage: $0 BUILD_FOLDER}")
cd "$(dirname "$0")/.."

# Where a wheel has these folders.
ln --symbolic --relative --force --target-directory bindings/python/stepfuse "$build"/{bin,lib}
.venv/bin/python -m pip install --disable-pip-version-check --quiet \
  --no-index --no-deps --no-build-isolation \
  --config-settings wheel.cmake=false --config-settings editable.mode=inplace --editable .
