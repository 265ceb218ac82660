# The tools are those in .venv, so they are the versions that `.ci/run` uses.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff-check
        entry: .venv/bin/ruff check --fix
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff-format
        entry: .venv/bin/ruff format
        language: system
        types_or: [python, jupyter]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        types_or: [python, jupyter]
        pass_filenames: false
      - id: import-linter
        name: import-linter
        entry: .venv/bin/lint-imports
        language: system
        types_or: [python, jupyter]
        pass_filenames: false
