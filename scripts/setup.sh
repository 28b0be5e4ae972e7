#!/usr/bin/env bash
# Install KV-Pipe, Megatron-Core, torch and the test tools into .venv. Does nothing the second time.
# Set PYTHON to choose the interpreter.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# The megatron-core releases that hold the training loop need Python 3.12 or later.
is_suitable() {
  "$1" -c 'import ensurepip, sys, venv; sys.exit(sys.version_info < (3, 12))' >/dev/null 2>&1
}

find_python() {
  local version candidate candidates=(python3 python)
  for version in 3.15 3.14 3.13 3.12; do
    candidates+=("python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version"*/bin/python)
    candidates+=("$(uv python find --system "$version" 2>/dev/null || true)")
  done
  if [ -n "${PYTHON:-}" ]; then candidates=("$PYTHON"); fi
  for candidate in "${candidates[@]}"; do
    if is_suitable "$candidate"; then
      printf '%s\n' "$candidate"
      return
    fi
  done
  cat >&2 <<MESSAGE
Training from the megatron-core wheel needs Python 3.12 or later with its venv module, and
${PYTHON:+PYTHON=}${PYTHON:-this machine} does not offer that. Get one with either of
    uv python install 3.15
    pyenv install 3.15
and run this again, with PYTHON=/path/to/python if it is not on the PATH.
MESSAGE
  return 2
}

# An editable install holds the checkout's path, so a moved checkout has to be installed again.
expected_stamp="$PWD $(cat pyproject.toml constraints.txt | cksum)"
if [ "$(cat .venv/installed 2>/dev/null)" = "$expected_stamp" ] && is_suitable .venv/bin/python; then
  exit 0
fi

if ! is_suitable .venv/bin/python; then
  python=$(find_python)
  if [ -e .venv ]; then
    echo "$PWD/.venv has no working Python 3.12 or later. Remove it and run this again." >&2
    exit 2
  fi
  "$python" -m venv .venv
fi
echo "Installing into $PWD/.venv. torch is several GB, so this takes a few minutes." >&2
# The pins were resolved for the Python in .python-version. Another Python resolves its own.
constraints=/dev/null
if [[ "$(.venv/bin/python --version)" == "Python $(cat .python-version)."* ]]; then
  constraints=constraints.txt
fi
.venv/bin/python -m pip install --quiet --no-compile --constraint "$constraints" \
  --editable '.[train,hf,dev]'
# Compiling all of torch would double the wait. This compiles the part that training loads.
PYTHONDONTWRITEBYTECODE='' .venv/bin/python -W ignore -c 'import megatron.training' >/dev/null
printf '%s\n' "$expected_stamp" >.venv/installed
