#!/usr/bin/env bash
# Installs what the tests need and runs them. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/install.sh dev
# One more worker than two cores, since the tests of stalls and of SLURM mostly wait.
exec .venv/bin/python -m pytest -q -n 3 --dist loadgroup "$@"
