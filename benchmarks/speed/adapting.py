"""The default `fit` beside one AdaBN pass, and exact UnReGA beside its released loop."""

import copy
from functools import cache, partial

import timm
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from benchmarks import networks
from benchmarks.speed.timing import DEVICE, IS_CUDA, compare_times, make_checkpoints, resize_images
from gazeadapt import SourceFreeAdapter
from gazeadapt.datasets import cheap_camera, render_eyes

BATCH_SIZE = 20


@cache
def build_resnet18() -> nn.Module:
    """Return an untrained ResNet-18 whose batch norms hold the statistics of rendered eyes."""
    model = timm.create_model("resnet18", num_classes=2, zero_init_last=False).to(DEVICE)
    update_bn(resize_images(render_eyes(100)[0]).split(BATCH_SIZE), model, DEVICE)
    return model.eval()


def make_target(count: int = 100) -> Tensor:
    return resize_images(cheap_camera(render_eyes(count, seed=1)[0]))


def run_released_loop(models: list[nn.Module], samples: Tensor, steps: int) -> None:
    """UnReGA as its released code runs it, with one Adam parameter group for each weight."""
    students = nn.ModuleList(copy.deepcopy(models))
    teachers = nn.ModuleList(copy.deepcopy(models)).requires_grad_(False)
    optimizer = torch.optim.Adam([{"params": weight} for weight in students.parameters()], 2e-5, betas=(0.9, 0.95))
    for step in range(1, steps + 1):
        batch = samples[torch.randperm(len(samples))[:BATCH_SIZE]].to(DEVICE)
        outputs = torch.stack([student(batch) for student in students])
        label = sum(teacher(batch) for teacher in teachers) / len(teachers)
        deviation = outputs.std(0)
        optimizer.zero_grad()
        (deviation + 1e-4 * (outputs - label).abs() / deviation.detach()).mean().backward()
        optimizer.step()
        for mean, weight in zip(teachers.parameters(), students.parameters(), strict=True):
            mean.data.lerp_(weight.data, max(1 / step, 0.01))


def fit_unrega(models: list[nn.Module], samples: Tensor, steps: int) -> None:
    SourceFreeAdapter(models, "unrega-released", steps=steps, progress=False).fit(samples)


def fit_default(models: list[nn.Module], samples: Tensor) -> None:
    if not SourceFreeAdapter(models).fit(samples).report.changed:
        raise RuntimeError("The default method made no correction, so its time is not representative.")


def time_default() -> None:
    model, target = build_resnet18(), make_target()
    baseline = partial(update_bn, target.split(BATCH_SIZE), copy.deepcopy(model), DEVICE)
    fits = {
        f"Default `fit`, {name}": partial(fit_default, make_checkpoints(model, count), target)
        for count, name in ((1, "one checkpoint"), (10, "ten checkpoints"))
    }
    compare_times(baseline, fits)


def time_unrega(steps: int) -> None:
    for name, model, samples, step_count, repeats in [
        ("MLP", networks.mlp(), torch.rand(100, 6), 50, 3),
        ("small CNN", networks.light_cnn(3), torch.rand(100, 3, 64, 64), 50 if IS_CUDA else 20, 2),
        ("ResNet-18", build_resnet18(), make_target(), steps, 2 if IS_CUDA else 1),
    ]:
        arguments = make_checkpoints(model, 10), samples, step_count
        fit = {f"UnReGA, {name}, {step_count} steps": partial(fit_unrega, *arguments)}
        compare_times(partial(run_released_loop, *arguments), fit, repeats)
