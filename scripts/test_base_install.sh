#!/usr/bin/env bash
# Install KV-Pipe without extras on the oldest supported Python, and test planning there.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
version=3.10

temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT
cd "$temp_directory"
unset PYTHONPATH

find_python() {
  local candidate
  for candidate in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version"*/bin/python \
    "$(uv python find --system "$version" 2>/dev/null || true)"; do
    if "$candidate" -c 'import ensurepip, venv' >/dev/null 2>&1; then
      printf '%s\n' "$candidate"
      return
    fi
  done
  if ! command -v micromamba >/dev/null; then
    echo "Python $version was not found. Install it: uv python install $version" >&2
    return 2
  fi
  micromamba create --quiet --yes --prefix "$PWD/python" --channel conda-forge "python=$version" >&2
  printf '%s\n' "$PWD/python/bin/python"
}

python=$(find_python)
"$python" -m venv venv
echo "The base install on $(venv/bin/python --version):"
# Built from a copy and not editable, so a data file that the wheel lacks fails here.
mkdir source
cp -R "$root"/{pyproject.toml,setup.py,README.md,kvpipe_megatron} source
venv/bin/pip install --quiet --disable-pip-version-check ./source
venv/bin/python -m compileall -q -f source/kvpipe_megatron

venv/bin/kvpipe plan "$root/configs/llama3-8b.yaml" --out plan.json
venv/bin/python -c '
import importlib.util, kvpipe_megatron
assert importlib.util.find_spec("torch") is None, "the base install must not bring torch"'

venv/bin/pip install --quiet --disable-pip-version-check pytest
venv/bin/pytest --quiet -p no:cacheprovider \
  "$root"/tests/planning/test_{published_figures,simulator,sharing_rules}.py \
  "$root"/tests/inputs/test_{yaml_config,launch_line,job_loader}.py \
  "$root"/tests/formats/test_{plan_file,stored_formats}.py
