#!/usr/bin/env bash
#SBATCH --job-name=kv-pipe
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# Train on a Slurm allocation, with one torchrun on each node. Pass the resources to sbatch.
#   sbatch --nodes 2 --gpus-per-node 8 scripts/jobs/slurm.sh cuda configs/llama2-7b.yaml --mock-data
# JOB=compare runs compare.sh in place of multi_node.sh.
set -euo pipefail
# sbatch runs a copy of this file from its spool directory.
jobs_directory=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
[ -f "$jobs_directory/common.sh" ] || jobs_directory="${KVPIPE_DIR:-$PWD}/scripts/jobs"
if [ ! -f "$jobs_directory/common.sh" ]; then
  echo "slurm.sh: '$jobs_directory' has no job scripts. Set KVPIPE_DIR to KV-Pipe's checkout." >&2
  exit 2
fi
# shellcheck source-path=SCRIPTDIR
source "$jobs_directory/common.sh"

parse_arguments "$@"
job=${JOB:-multi_node}
[[ $job =~ ^(multi_node|compare)$ ]] || exit_with_error "JOB is '$job'. Set it to compare, or unset it."
if [ -n "${SLURM_JOB_ID:-}" ]; then
  nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
elif $dry_run; then
  nodes=FIRST_NODE
else
  exit_with_error "this is not a Slurm job. Submit it with sbatch, or add --dry-run."
fi
job_id=${SLURM_JOB_ID:-0}
settings=(
  "NNODES=${SLURM_JOB_NUM_NODES:-1}"
  "MASTER_ADDR=${MASTER_ADDR:-${nodes%%$'\n'*}}"
  "MASTER_PORT=${MASTER_PORT:-$((20000 + job_id % 5000 * 2))}"  # jobs may share a node
  "LOG_DIR=${LOG_DIR:-logs/compare-$job_id}"
)
# Each node takes its rank from SLURM_NODEID, and not from the shell that submitted the job.
node_command=(env -u NODE_RANK "${settings[@]}" bash "$jobs_directory/$job.sh" "$@")
command=(srun --ntasks-per-node=1 --kill-on-bad-exit=1 "${node_command[@]}")
exec_command
# Only a dry run reaches this line. Print the command of node 0.
SLURM_NODEID=0 "${node_command[@]}"
