"""Every training call beside a bare float32 loop on the same losses."""

import copy
from collections.abc import Callable
from functools import partial

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import networks
from benchmarks.speed.timing import DEVICE, IS_CUDA, compare_times
from gazeadapt import DomainAdversarialAE, GazeKeepingEnhancer, train_source
from gazeadapt.adversarial.networks import Heads
from gazeadapt.enhancer import degrade
from gazeadapt.enhancer.filters import sharpen

CUDA_EPOCH_FACTOR = 4
Loss = Callable[[nn.Module, Tensor, Tensor], Tensor]


def run_bare_loop(model: nn.Module, loss: Loss, loader: DataLoader, epochs: int) -> None:
    model = copy.deepcopy(model).to(DEVICE).train()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    for _ in range(epochs):
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss(model, inputs.to(DEVICE), labels.to(DEVICE)).backward()
            optimizer.step()


def compute_supervised_loss(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return F.l1_loss(model(inputs), labels)


def compute_pixel_loss(network: nn.Module, images: Tensor, _: Tensor) -> Tensor:
    return F.l1_loss(network(degrade(target := sharpen(images))), target)


def compute_adversarial_loss(parts: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    (model, heads), count = parts, len(images)
    latents = model[:-1](both := torch.cat([images, images / 2]))
    is_target = torch.arange(2 * count, device=DEVICE) >= count
    logits = heads.classifier(1.1 * latents.detach() - 0.1 * latents)
    return (
        F.l1_loss(model[-1](latents)[:count], labels)
        + 0.1 * F.l1_loss(heads.decoder(latents), both)
        + F.binary_cross_entropy_with_logits(logits, is_target.float())
    )


def make_loader(count: int, batch: int, *shape: int) -> DataLoader:
    return DataLoader(TensorDataset(torch.rand(count, *shape), torch.rand(count, 2 if shape[1:] else 1)), batch, True)


def time_training() -> None:
    side = 224 if IS_CUDA else 64
    for name, model, loader, epochs, repeats in [
        ("MLP", networks.mlp(), make_loader(4096, 64, 6), 10, 3),
        ("small CNN", networks.light_cnn(3), make_loader(1024, 64, 3, 64, 64), 5, 2),
        ("ResNet-18", timm.create_model("resnet18", num_classes=2), make_loader(1024, 64, 3, side, side), 2, 2),
    ]:
        epochs *= CUDA_EPOCH_FACTOR if IS_CUDA else 1
        train = partial(train_source, model, loader, epochs, keep=1, progress=False, mixed_precision=True)
        bare = partial(run_bare_loop, model, compute_supervised_loss, loader, epochs)
        compare_times(bare, {f"`train_source`, {name}": train}, repeats)

    loader, epochs = make_loader(768, 16, 3, 64, 64), 2 * CUDA_EPOCH_FACTOR if IS_CUDA else 2
    enhancer = GazeKeepingEnhancer(perceptual=None, discriminator=None, progress=False)
    bare = partial(run_bare_loop, enhancer.network, compute_pixel_loss, loader, epochs)
    compare_times(bare, {"Enhancer, pixel loss": partial(enhancer.pretrain, loader, epochs)}, 2)

    model, loader = networks.light_cnn(3), make_loader(1024, 32, 3, 64, 64)
    modules, target = nn.ModuleList([model, Heads(64, (3, 64, 64))]), loader.dataset.tensors[0] / 2

    def fit_autoencoder(method: str) -> None:
        DomainAdversarialAE(model, "16", method=method, progress=False).fit(target, source=loader, epochs=epochs)

    fits = {f"Autoencoder, `{method}`": partial(fit_autoencoder, method) for method in ("paper", "auto")}
    compare_times(partial(run_bare_loop, modules, compute_adversarial_loss, loader, epochs), fits, 2)
