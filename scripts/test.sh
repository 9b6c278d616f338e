#!/usr/bin/env bash
# Installs what the tests need and runs them. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/install.sh dev
# glibc would hand each large tensor back to the kernel and take it again in small pages, a tenth of the time.
export MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=268435456 GLIBC_TUNABLES=glibc.malloc.hugetlb=1
unset PYTHONDONTWRITEBYTECODE  # or each process that a test starts would compile the source again
# One more worker than two cores, for the tests of stalls and of SLURM, which wait much.
exec .venv/bin/python -m pytest -q -n 3 --dist loadgroup "$@"
