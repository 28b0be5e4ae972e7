#!/usr/bin/env bash
# Run the GPU tests, time real pipeline stages, and compare attention kernels, on one 80 GB GPU.
#
#   scripts/benchmark_gpu.sh
#   MODELS=configs/demo.yaml PP=2 SEQ_LENGTH=64 scripts/benchmark_gpu.sh    # any CPU
#
# The timeouts of the parts add up to under ten minutes. A part that fails or times out keeps its
# output, and the others still run. PYTHON selects the interpreter. The exit status is the number
# of failed parts.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
seq_length=${SEQ_LENGTH:-8192}
read -ra models <<<"${MODELS:-llama2-7b llama3-8b}"
failed_parts=()

run_part() {
  local name=$1 timeout_seconds=$2 start=$SECONDS status=0
  shift 2
  printf '## %s\n\n' "$name"
  timeout --kill-after=3 "$timeout_seconds" "${PYTHON:-python}" "$@" </dev/null || status=$?
  printf '%s: exit status %d after %d s of at most %d s.\n\n' \
    "$name" "$status" $((SECONDS - start)) "$timeout_seconds"
  ((status == 0)) || failed_parts+=("$name")
}

run_part "GPU tests" 220 -m pytest -q -rfEs --tb=short -m gpu -n 8 tests/e2e/gpu
for model in "${models[@]}"; do
  run_part "Stages of $model" $((300 / ${#models[@]})) \
    scripts/benchmark_stages.py "$model" --pp "${PP:-8}" --seq-length "$seq_length"
done
run_part "Attention kernels" 50 scripts/benchmark_attention.py --seq-length "$seq_length"

for name in "${failed_parts[@]}"; do
  echo "Failed: $name" >&2
done
exit ${#failed_parts[@]}
