#!/usr/bin/env bash
# Set up if need be, then train the demo model. Arguments go to `kvpipe train`.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

bash "$root/scripts/setup.sh"
# Megatron's thousand-line list of arguments and its INFO lines would scroll the plan away.
"$root/.venv/bin/kvpipe" train "$root/configs/demo.yaml" "$@" | {
  listing=false
  while IFS= read -r line; do
    case "$line" in
      *"--- arguments ---"*) listing=true ;;
      *"--- end of arguments ---"*) listing=false ;;
      INFO:*) ;;
      *) "$listing" || printf '%s\n' "$line" ;;
    esac
  done
}
