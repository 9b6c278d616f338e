#!/usr/bin/env bash
# Installs selfsight into .venv and trains on the bundled images. It needs no GPU, and downloads no data.
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/install.sh
exec .venv/bin/python -m scripts.quickstart
