#!/usr/bin/env bash
# Train on this machine's devices.
#   bash scripts/jobs/single_node.sh cuda configs/llama2-7b.yaml --mock-data
set -euo pipefail
jobs_directory=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source-path=SCRIPTDIR
source "$jobs_directory/common.sh"

parse_arguments "$@"
configure_single_node
run_training
