"""Trains the benchmark's source models from a seed, and keeps their checkpoints between runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from benchmarks import data, networks

CACHE = Path(".cache/sources")
BATCH_SIZE = 64
CHECKPOINT_COUNT = 10


@dataclass(frozen=True)
class Source:
    """A network, the data that it learns from, and which people or regions of that data it may see."""

    build: Callable[[], nn.Module]
    read: Callable[[Path], data.Labelled]
    last_group: int
    epochs: int
    lr: float = 1e-3
    angles: bool = True

    def read_source(self, directory: Path) -> data.Labelled:
        samples = self.read(directory)
        return samples[samples.group <= self.last_group]

    def read_target(self, directory: Path) -> data.Labelled:
        samples = self.read(directory)
        return samples[samples.group > self.last_group]


def _create_imagenet_factory(name: str) -> Callable[[], nn.Module]:
    return partial(networks.ImageNetRegressor, name, pretrained=True)


SOURCES = {
    "cnn": Source(networks.cnn, data.read_columbia, 28, epochs=16),
    "groupnorm": Source(networks.group_norm_cnn, data.read_columbia, 28, epochs=20),
    "grey": Source(partial(networks.cnn, 1), data.read_columbia_grey, 28, epochs=16),
    "pose": Source(networks.cnn, data.read_pointing04, 9, epochs=30),
    "signal": Source(networks.signal_cnn, lambda _: data.simulate_ringing(), 2, epochs=12, angles=False),
    "discs": Source(partial(networks.cnn, outputs=1), lambda _: data.simulate_discs(), 2, epochs=10, angles=False),
    "housing": Source(networks.mlp, data.read_housing, 0, epochs=20, angles=False),
    "vit": Source(networks.vit, data.read_columbia, 28, epochs=30, lr=5e-4),
    "resnet18": Source(_create_imagenet_factory("resnet18.a1_in1k"), data.read_columbia, 28, epochs=5, lr=5e-4),
    "efficientnet": Source(
        _create_imagenet_factory("tf_efficientnetv2_b0.in1k"), data.read_columbia, 28, epochs=5, lr=5e-4
    ),
    "mobilenet": Source(
        _create_imagenet_factory("mobilenetv3_small_100.lamb_in1k"), data.read_columbia, 28, epochs=5, lr=5e-4
    ),
    "convnext": Source(_create_imagenet_factory("convnext_atto.d2_in1k"), data.read_columbia, 28, epochs=4, lr=2e-4),
    "resnet50": Source(_create_imagenet_factory("resnet50.a1_in1k"), data.read_columbia, 28, epochs=3, lr=5e-4),
}
SOURCES |= {
    f"{name}-grey": replace(SOURCES[name], read=data.read_columbia_grey, epochs=3)
    for name in ("resnet18", "efficientnet")
}


def _train_source(source: Source, labelled: data.Labelled, output_directory: Path) -> None:
    """L1 loss and Adam, with ten checkpoints spread over the second half of the run."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = source.build().to(device).train()
    optimizer = torch.optim.Adam(model.parameters(), source.lr, fused=True)
    batches = [rows for _ in range(source.epochs) for rows in torch.randperm(len(labelled)).split(BATCH_SIZE)]
    batches = [rows for rows in batches if len(rows) == BATCH_SIZE]
    stops = torch.linspace(len(batches) // 2, len(batches) - 1, CHECKPOINT_COUNT).long().tolist()
    output_directory.mkdir(parents=True, exist_ok=True)
    for step, rows in enumerate(batches):
        optimizer.zero_grad()
        nn.functional.l1_loss(model(labelled.inputs[rows].to(device)), labelled.labels[rows].to(device)).backward()
        optimizer.step()
        if step in stops:
            save_file(
                {k: v.contiguous() for k, v in model.state_dict().items()},
                output_directory / f"{stops.index(step)}.safetensors",
            )


def load_checkpoints(name: str, directory: Path, seed: int = 0) -> list[nn.Module]:
    """The source's ten checkpoints, oldest first; they are trained on first use."""
    source, cache_directory = SOURCES[name], CACHE / f"{name}-{seed}"
    paths = [cache_directory / f"{index}.safetensors" for index in range(CHECKPOINT_COUNT)]
    if not paths[-1].exists():
        torch.manual_seed(seed)
        _train_source(source, source.read_source(directory), cache_directory)
    models = [source.build().eval() for _ in paths]
    for model, path in zip(models, paths, strict=True):
        model.load_state_dict(load_file(path))
    return models
