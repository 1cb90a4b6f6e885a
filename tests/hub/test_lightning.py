"""Lightning's checkpoints, and the callback that the docs give."""

import re
from pathlib import Path

import pytest
from torch.utils.data import DataLoader, TensorDataset

from gazeadapt import CheckpointEnsemble
from tests.helpers.models import build_lightning_module, build_mlp, has_same_weights, make_rows

pytestmark = pytest.mark.filterwarnings("ignore")


def build_documented_callback():
    page = (Path(__file__).parents[2] / "docs/lightning.md").read_text(encoding="utf-8")
    namespace = {}
    exec(re.search(r"```python\n(import lightning.*?)```", page, re.DOTALL)[1], namespace)
    return namespace["KeepCheckpoints"]()


def train_module(callbacks, epoch_count, **options):
    from lightning import Trainer

    module, quiet = build_lightning_module(), {"logger": False, "enable_progress_bar": False}
    trainer = Trainer(max_epochs=epoch_count, callbacks=callbacks, accelerator="cpu", **quiet)
    trainer.fit(module, DataLoader(TensorDataset(make_rows(), make_rows()[:, :2]), 8), **options)
    return module


@pytest.mark.parametrize("resumed_name", ["last.ckpt", "epoch=1.ckpt"])
def test_documented_callback_keeps_members_across_resume(resumed_name, tmp_path, monkeypatch):
    from lightning.pytorch.callbacks import ModelCheckpoint

    def build_callbacks():
        saver = ModelCheckpoint("run", "{epoch}", save_top_k=-1, save_last=True, enable_version_counter=False)
        return [saver, build_documented_callback()]

    monkeypatch.chdir(tmp_path)
    train_module(build_callbacks(), 3)
    module = train_module(build_callbacks(), 4, ckpt_path=f"run/{resumed_name}")
    saved = CheckpointEnsemble.from_pretrained("ensemble", build_lightning_module)
    networks = CheckpointEnsemble.from_checkpoints(build_mlp, "run")
    assert len(saved) == 4
    assert has_same_weights(saved[-1], module)
    assert all(has_same_weights(member.net, network) for member, network in zip(saved, networks, strict=True))


def test_weight_averaging_checkpoint_loads_the_average(tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging

    module = train_module([ModelCheckpoint(tmp_path), WeightAveraging()], 1)  # the module ends with the average
    assert has_same_weights(CheckpointEnsemble.from_checkpoints(build_lightning_module, tmp_path)[0], module)
