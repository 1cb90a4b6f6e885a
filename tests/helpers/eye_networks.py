"""Small networks trained on rendered eyes, once for each test session."""

from functools import cache

import torch
from torch import nn

from gazeadapt import CheckpointEnsemble, SourceFreeAdapter, profile_source
from gazeadapt.datasets import cheap_camera, render_eyes
from gazeadapt.gaze import angular_error

EYES, GAZE = render_eyes(3000, seed=1)
WEBCAM = cheap_camera(EYES)
NARROW = (GAZE[:, 0] < -0.1) & (GAZE[:, 1] > 0.1)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


NORMS = {"batch": nn.BatchNorm2d, "group": lambda width: nn.GroupNorm(2, width), "layer": ChannelNorm}


def build_network(norm="batch"):
    model = nn.Sequential()
    for before, after, stride in [(3, 8, 2), (8, 16, 2), (16, 16, 1)]:
        model.extend([nn.Conv2d(before, after, 3, stride, 1), NORMS[norm](after), nn.ReLU()])
    return model.extend([nn.AdaptiveAvgPool2d((3, 5)), nn.Flatten(), nn.Linear(240, 2)])


def train_model(model, inputs, labels, steps=400):
    optimizer, checkpoints = torch.optim.Adam(model.parameters(), 2e-3), CheckpointEnsemble(keep=3, device="cpu")
    for step in range(1, steps + 1):
        batch = torch.randint(len(inputs), (32,))
        optimizer.zero_grad()
        nn.functional.l1_loss(model(inputs[batch]), labels[batch]).backward()
        optimizer.step()
        if step % 20 == 0 and step > steps - 60:
            checkpoints.add(model)
    return checkpoints


@cache
def get_checkpoints(norm="batch", seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return train_model(build_network(norm), *render_eyes(1500))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@cache
def get_deep_checkpoints(seed):
    """Return a network with 14 batch norms in series, and its profile."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = build_network()[:6]
        for _ in range(12):
            model.append(Residual(nn.Conv2d(16, 16, 3, padding=1, groups=4), nn.BatchNorm2d(16), nn.ReLU()))
        checkpoints = train_model(
            model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2)]), *render_eyes(1500), steps=400
        )
    return checkpoints, profile_source(checkpoints, render_eyes(500)[0])


@cache
def get_profile(norm="batch"):
    return profile_source(get_checkpoints(norm), render_eyes(500)[0])


def fit_adapter(model, data, *args, **options):
    return SourceFreeAdapter(model, *args, **{"device": "cpu", "progress": False} | options).fit(data)


def compute_error(predictor, images=WEBCAM, rows=slice(-300, None)):
    return angular_error(predictor.predict(images[rows]), GAZE[rows]).mean().item()
