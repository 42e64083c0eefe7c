#!/usr/bin/env bash
# Trains one model, sharded over several ranks: stops half-way, then resumes from the checkpoint.
#
#   examples/multi_gpu/train.sh TEXT_FILE OUTPUT_FOLDER [flags for stepfuse-train...]
#
# It starts a rank for each GPU, or two CPU ranks where there are fewer than two GPUs. RANKS, DEVICE,
# MODEL and STEPS change that, as in: MODEL=qwen3-0.6b STEPS=1000 train.sh ...
set -euo pipefail

if (($# < 2)); then
  echo "usage: $0 TEXT_FILE OUTPUT_FOLDER [flags for stepfuse-train...]" >&2
  exit 2
fi
data=$1 output=$2
shift 2

gpus=$(nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU' || true)
if ((gpus >= 2)); then
  : "${RANKS:=$gpus}" "${DEVICE:=cuda}"
fi
: "${RANKS:=2}" "${DEVICE:=cpu}" "${MODEL:=tiny}" "${STEPS:=40}"

train=("${STEPFUSE_TRAIN:-stepfuse-train}" --ranks "$RANKS" --device "$DEVICE" --model "$MODEL"
  --data "$data" --steps "$STEPS" --output "$output" --metrics "$output/metrics.jsonl" "$@")

"${train[@]}" --stop-after $((STEPS / 2))
"${train[@]}" --resume
echo "$output/model is a Hugging Face folder, and $output/metrics.jsonl has every step."
