#!/usr/bin/env bash
# Set up if need be. Run every test on the newest megatron-core, a selection on the oldest and on one
# between, and then the base install on Python 3.10. Arguments go to pytest, and skip that last step.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

pytest_arguments=("$@")
no_tests_selected=5

# The tests start many processes, and each would compile its imports anew.
unset PYTHONDONTWRITEBYTECODE
# The workers already fill the cores, and torch's idle threads spin.
export OMP_NUM_THREADS=1

# install_to_directory DIRECTORY PIP_ARGUMENT...: another version of a package, for PYTHONPATH.
install_to_directory() {
  local directory=$1
  shift
  if [ ! -d "$directory" ]; then
    .venv/bin/python -m pip install --quiet --no-compile --no-warn-conflicts --upgrade \
      --target "$directory.partial" "$@"
    mv "$directory.partial" "$directory"
  fi
}

run_pytest() {
  .venv/bin/python -m pytest --numprocesses 2 --dist loadfile \
    ${pytest_arguments[@]+"${pytest_arguments[@]}"} "$@"
}

# test_megatron_core VERSION WHEEL_PYTHON_VERSION MARKERS
test_megatron_core() {
  local directory="$PWD/.venv/megatron-core-$1" status=0
  # The dev extra holds what it imports; its other dependencies serve features that no test loads.
  # It has no wheel for the newest Python. Its one compiled file is taken from the newest version.
  install_to_directory "$directory" --no-deps --python-version "$2" --only-binary :all: \
    "megatron-core==$1"
  echo "The tests marked '$3' on megatron-core $1:"
  PYTHONPATH="$directory${PYTHONPATH:+:$PYTHONPATH}" run_pytest -m "$3" || status=$?
  # Arguments may select no marked test; a full run must find some.
  if [ "$status" -eq "$no_tests_selected" ] && [ ${#pytest_arguments[@]} -gt 0 ]; then status=0; fi
  return "$status"
}

bash scripts/setup.sh
export TRANSFORMERS_4_DIR="$PWD/.venv/transformers-4.57"
install_to_directory "$TRANSFORMERS_4_DIR" 'transformers==4.57.*'

run_pytest
test_megatron_core 0.12.1 3.11 "core or each_series"
test_megatron_core 0.19.2 3.12 each_series
if [ $# -eq 0 ]; then bash scripts/test_base_install.sh; fi
