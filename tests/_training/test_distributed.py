"""training_script.py, killed and resumed, and under torchrun."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.helpers.models import has_same_weights

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]


def run_script(directory, launcher=(), **environment):
    command = [sys.executable, *launcher, Path(__file__).with_name("training_script.py"), directory]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""} | environment
    return subprocess.run(command, env=environment, timeout=200).returncode


def test_two_processes_equal_one_that_was_killed_while_saving(tmp_path):
    with ThreadPoolExecutor() as pool:
        distributed = pool.submit(run_script, tmp_path / "distributed", TORCHRUN)
        assert run_script(tmp_path / "single", KILL_AT_SAVE="6") == -9
        assert run_script(tmp_path / "single") == 0
    assert distributed.result() == 0
    single = load_file(tmp_path / "single/result-0")
    first, second = (load_file(tmp_path / f"distributed/result-{rank}") for rank in (0, 1))
    assert has_same_weights(first, second)
    assert (first.pop("sharded rows"), single.pop("sharded rows")) == (32, 32)
    assert (first.pop("split rejected"), single.pop("split rejected")) == (True, False)
    assert (first.pop("rows"), single.pop("rows")) == (16, 32)
    torch.testing.assert_close(first, single, atol=1e-7, rtol=1e-6)
