#!/usr/bin/env bash
# Builds a manylinux wheel for every supported GPU into dist. CMAKE_ARGS passes further options.
#
#   scripts/build_wheel.sh [ARGUMENTS OF pip wheel...]
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/.venv/bin:$PATH

scratch=$(mktemp --directory)
trap 'rm -rf "$scratch"' EXIT

# This is for distribution, so a missing part of CUDA is an error rather than a lesser wheel.
options=(-DSTEPFUSE_CUDA=ON -DSTEPFUSE_ALL_GPUS=ON
  -DCMAKE_REQUIRE_FIND_PACKAGE_CudnnFrontend=ON -DCMAKE_REQUIRE_FIND_PACKAGE_NCCL=ON)
[[ ! -e .deps/manylinux/complete ]] || options+=(-DCMAKE_TOOLCHAIN_FILE=cmake/manylinux.cmake)

CMAKE_ARGS="${options[*]} ${CMAKE_ARGS:-}" \
  python -m pip wheel --verbose --no-deps --wheel-dir "$scratch/built" "$@" .
# The wheel already holds its libraries, so this only finds the oldest tag that is true.
auditwheel repair --wheel-dir "$scratch/tagged" "$scratch"/built/*.whl
twine check --strict "$scratch"/tagged/*.whl
mkdir -p dist
mv --verbose "$scratch"/tagged/*.whl dist
