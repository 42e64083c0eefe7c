#!/usr/bin/env bash
# Runs a program under compute-sanitizer's racecheck, and fails on any report but a hazard within one
# of NVIDIA's kernels: cuDNN's attention, and cuBLASLt's `nvjet` ones, which crash if --kernel-name
# leaves them out.
#
#   scripts/racecheck.sh PROGRAM [ARGUMENT...]
set -euo pipefail

compute-sanitizer --tool racecheck --print-limit 0 "$@" | awk '
  { print; fflush() }
  !/^=========/ || /^========= *(COMPUTE-SANITIZER)?$/ || / access at (nvjet|cudnn_generated_)/ { next }
  /RACECHECK SUMMARY/ { finished = 1; next }
  { reports++ }
  END { exit reports > 0 || !finished }'
