"""`predict` and `stream` beside the bare module in eval mode."""

from functools import partial

import timm
import torch
from torch import Tensor, nn

from benchmarks import networks
from benchmarks.speed.adapting import build_resnet18, make_target
from benchmarks.speed.timing import DEVICE, IS_CUDA, compare_times, measure_seconds, print_row
from gazeadapt import SourceFreeAdapter

WARM_UP_CALLS = 20  # `predict` selects its fast paths within these


@torch.no_grad()
def predict_bare(model: nn.Module, batch: Tensor) -> Tensor:
    return model(batch.to(DEVICE)).cpu()


def predict_loader(model: nn.Module, batches: list[Tensor]) -> Tensor:
    return torch.cat([predict_bare(model, batch) for batch in batches])


def time_predict() -> None:
    for name, model, shape, is_small in [
        ("ResNet-18", build_resnet18(), (3, 224, 224), False),
        ("EfficientNetV2-B0", timm.create_model("tf_efficientnetv2_b0", num_classes=2), (3, 224, 224), False),
        ("small CNN", networks.light_cnn(3), (3, 64, 64), True),
        ("MLP", networks.mlp(), (6,), True),
    ]:
        adapter, frame = SourceFreeAdapter(model.to(DEVICE).eval(), progress=False), torch.rand(1, *shape)
        for _ in range(WARM_UP_CALLS):
            adapter.predict(frame)
        predict = {f"`predict`, {name}, batch 1": partial(adapter.predict, frame)}
        compare_times(partial(predict_bare, model, frame), predict, 10, calls=50 if IS_CUDA or is_small else 3)
        batches = [torch.rand(64, *shape)] * (32 if IS_CUDA or is_small else 1)
        predict = {f"`predict`, {name}, {len(batches)}x64": partial(adapter.predict, batches)}
        compare_times(partial(predict_loader, model, batches), predict)


def time_stream(frame_count: int = 200) -> None:
    model = build_resnet18()
    stream = SourceFreeAdapter(model).stream()
    frames = make_target(frame_count).split(1)
    times = torch.tensor(
        [[measure_seconds(partial(predict_bare, model, x)), measure_seconds(partial(stream, x))] for x in frames]
    )
    print_row("`stream`, ResNet-18, mean", *times.mean(0).tolist())
    print_row("`stream`, ResNet-18, 99th percentile", *times.quantile(0.99, 0).tolist())
