"""The runs whose states gazeadapt 0.2.0 wrote to state_format_1/ at step 5 of 8, with their results."""

import torch
from torch import nn

from gazeadapt import DomainAdversarialAE, GazeKeepingEnhancer, train_source

IMAGES = torch.arange(12 * 64.0).square().remainder(101).div(100).view(12, 1, 8, 8)
LABELS = IMAGES[:, 0, 0, :2] - 0.5
RUNTIME = {"device": "cpu", "progress": False}
LENGTH = {"steps": 8, "batch_size": 4}


def build_model():
    return nn.Sequential(nn.Conv2d(1, 2, 4, 4), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 2))


def run_train_source(**options):
    return train_source(build_model, (IMAGES, LABELS), keep=5, lr=1e-2, **RUNTIME, **LENGTH, **options)


def run_enhancer(**options):
    network, discriminator = nn.Conv2d(1, 1, 3, padding=1), nn.Conv2d(3, 1, 3)
    estimator = build_model()
    for parameter in (*network.parameters(), *discriminator.parameters(), *estimator.parameters()):
        parameter.data = torch.arange(parameter.numel()).cos().abs().div(6).view_as(parameter)
    enhancer = GazeKeepingEnhancer(estimator, network, perceptual=None, discriminator=discriminator, **RUNTIME)
    return enhancer.fit((IMAGES, LABELS), lr=1e-2, **LENGTH, **options).network


def run_autoencoder(**options):
    autoencoder = DomainAdversarialAE(build_model, "3", **RUNTIME)
    options = {"reconstruction_weight": 0.1, "domain_weight": 0.1} | options  # the defaults of the stored run
    return autoencoder.fit(IMAGES / 2, source=(IMAGES, LABELS), **LENGTH, **options).model


RUNS = {"train_source": run_train_source, "fit": run_enhancer, "autoencoder-fit": run_autoencoder}
