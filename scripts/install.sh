#!/usr/bin/env bash
# Makes .venv and installs selfsight in it, with the extras named in $1. Does nothing if that is done already.
set -euo pipefail
cd "$(dirname "$0")/.."

stamp=.venv/installed-${1:-plain}
wanted=$(cat requirements.txt pyproject.toml | cksum)
if [[ ! -e $stamp || $(<"$stamp") != "$wanted" ]]; then
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "selfsight needs Python 3.11 or newer. Name one: PYTHON=python3.12 bash scripts/quickstart.sh" >&2
        exit 1
    fi
    echo "Installing into .venv; PyTorch makes this take a few minutes."
    [[ -x .venv/bin/pip ]] || "$python" -m venv .venv
    # Most of the libraries' modules are never imported, so compiling them all would waste a minute.
    .venv/bin/python -m pip install --quiet --no-compile --editable ".${1:+[$1]}"
    echo "$wanted" >"$stamp"
fi
