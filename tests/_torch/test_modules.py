import collections
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from gazeadapt import SourceFreeAdapter
from gazeadapt._torch.modules import clone_module
from gazeadapt.errors import ModelError
from tests.helpers.models import build_cnn, build_mlp, make_rows

CONTAINERS = {
    "nested": (lambda x: {"a": [(x,)]}, lambda cache: cache["a"][0][0]),
    "object": (lambda x: SimpleNamespace(value=x), lambda cache: cache.value),
    "deque": (lambda x: collections.deque([x]), lambda cache: cache[0]),
}


@pytest.mark.parametrize(("wrap", "unwrap"), CONTAINERS.values(), ids=CONTAINERS)
def test_cached_activation_is_detached_in_clone(wrap, unwrap):
    model = build_mlp()
    model.cache = wrap(activation := model(make_rows()))
    cloned = unwrap(clone_module(model).cache)
    assert torch.equal(cloned, activation) and cloned.grad_fn is None and activation.grad_fn is not None


def test_batch_norm_without_running_statistics_raises():
    model = build_cnn()
    model[4] = nn.BatchNorm2d(4, track_running_stats=False)
    with pytest.raises(ModelError, match="'4' has no running statistics"):
        SourceFreeAdapter(model)


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(4), nn.InstanceNorm1d(4, track_running_stats=True)])
def test_layer_left_in_train_mode_raises(layer):
    class IgnoresMode(nn.Sequential):
        def train(self, mode=True):
            return self

    with pytest.raises(ModelError, match="'0' stays in train mode"):
        SourceFreeAdapter(IgnoresMode(layer.train()))
    assert not SourceFreeAdapter(IgnoresMode(layer.eval())).model[0].training


def test_lightning_module_cloned_during_training_can_log_metrics():
    import lightning
    import torchmetrics

    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.error = torchmetrics.MeanAbsoluteError()

        def validation_step(self, batch):
            self.error(batch, batch + 2)
            self.log("error", self.error)
            clones.append(clone_module(self))

    clones, loader = [], torch.utils.data.DataLoader(make_rows(), 30)
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, enable_checkpointing=False)
    trainer.validate(Regressor(), loader, verbose=False)
    assert trainer.validate(clones[0], loader, verbose=False)[0]["error"] == pytest.approx(2)
