#!/usr/bin/env bash
# Train for a few steps without KV-Pipe and then with it, and print step time and MFU.
#   HARDWARE=h100 bash scripts/jobs/compare.sh cuda configs/llama2-7b.yaml --mock-data
# With NNODES, NODE_RANK and MASTER_ADDR it runs on several machines, and the last prints the table.
set -euo pipefail
jobs_directory=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source-path=SCRIPTDIR
source "$jobs_directory/common.sh"

parse_arguments "$@"
if [ "${NNODES:-1}" = 1 ]; then configure_single_node; else configure_multi_node; fi
steps=${STEPS:-20}
validate_integer STEPS "$steps" 2 1000000
log_directory=${LOG_DIR:-logs/compare-$(date +%Y%m%d-%H%M%S)}
baseline_log="$log_directory/stock.node$node_rank.log"
shared_log="$log_directory/kv-pipe.node$node_rank.log"
step_times=("$python" "$jobs_directory/step_times.py" ${HARDWARE:+"--hardware=$HARDWARE"})

# No causal kernel needs the data loader's mask, and building a long one would slow the step.
common_flags=(--train-iters "$steps" --eval-iters 0 --no-create-attention-mask-in-dataloader)
# Without Transformer Engine, only the KV-Pipe run would otherwise get PyTorch's fused attention.
[ "$platform" = ascend ] || common_flags+=(--kv-pipe-attention fused)

run_benchmark() {
  build_command "${common_flags[@]}" ${flags[@]+"${flags[@]}"} \
    --log-interval 1 --log-throughput "$1"
  if $dry_run; then
    print_command
  else
    { print_command && "${command[@]}"; } 2>&1 | tee "$2"
  fi
}

if ! $dry_run; then
  "${step_times[@]}" check "$config" ${flags[@]+"${flags[@]}"}
  for log in "$baseline_log" "$shared_log"; do
    [ ! -e "$log" ] || exit_with_error "'$log' exists already. Set LOG_DIR to a new directory."
  done
  mkdir -p -- "$log_directory"
fi

run_benchmark --no-kv-pipe "$baseline_log"
master_port=$((master_port + 1))  # a fast node could otherwise join the first rendezvous
run_benchmark --kv-pipe "$shared_log"

# Megatron logs each step on its last rank.
if ! $dry_run && ((node_rank == node_count - 1)); then
  "${step_times[@]}" report "$baseline_log" "$shared_log"
fi
