#!/usr/bin/env bash
# ruff on all code, and mypy on the source.
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/install.sh dev
.venv/bin/ruff check .
.venv/bin/ruff format --check .
# mypy finds a package only in a folder of its name.
mkdir -p .mypy_cache/path
ln -sfn ../.. .mypy_cache/path/selfsight
.venv/bin/mypy
