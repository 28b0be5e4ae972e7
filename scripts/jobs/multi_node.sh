#!/usr/bin/env bash
# Train on several machines. Run it on each, with that machine's NODE_RANK.
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 \
#     bash scripts/jobs/multi_node.sh cuda configs/llama2-7b.yaml --mock-data
set -euo pipefail
jobs_directory=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source-path=SCRIPTDIR
source "$jobs_directory/common.sh"

parse_arguments "$@"
configure_multi_node
run_training
