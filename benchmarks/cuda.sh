#!/usr/bin/env bash
# The CUDA tests, then one table of timings, in at most eight minutes. Run it from the repository root.
# It downloads and installs nothing.
set -euo pipefail
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
python -c "import torch; assert torch.cuda.is_available(), 'torch sees no CUDA device'"
status=0
timeout 200 python -m pytest -q -m cuda --tb=short || status=$?
timeout 260 python -m benchmarks.speed fit unrega predict stream train
exit "$status"
