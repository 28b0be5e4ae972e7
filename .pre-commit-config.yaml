# The checks of .ci/run, with the pinned tools in .venv. Enable them: .venv/bin/pre-commit install
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: unsupported
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: unsupported
        types: [python]
      - id: lint-imports
        name: import layers and cycles
        entry: .venv/bin/lint-imports
        language: unsupported
        files: ^kvpipe_megatron/
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: unsupported
        files: ^kvpipe_megatron/
        pass_filenames: false
      - id: shellcheck
        name: shellcheck
        entry: .venv/bin/shellcheck --external-sources
        language: unsupported
        types: [shell]
