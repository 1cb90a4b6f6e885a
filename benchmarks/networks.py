"""The benchmark's regressors. None of them knows about gazeadapt."""

from collections.abc import Callable

import timm
from torch import Tensor, nn


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def cnn(channels: int = 3, norm: Callable[[int], nn.Module] = nn.BatchNorm2d, outputs: int = 2) -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(channels, 24, 5, 2, 2), norm(24), nn.ReLU()]
    for before, after in [(24, 32), (32, 64)]:
        layers += [nn.Conv2d(before, after, 3, 2, 1), norm(after), nn.ReLU()]
        layers += [Residual(nn.Conv2d(after, after, 3, padding=1), norm(after), nn.ReLU())]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(256, outputs))


def light_cnn(channels: int, norm: Callable[[int], nn.Module] = nn.BatchNorm2d) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after, stride in [(channels, 16, 2), (16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1)]:
        layers += [nn.Conv2d(before, after, 3, stride, 1, bias=False), norm(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2))


def group_norm_cnn() -> nn.Module:
    return cnn(norm=lambda width: nn.GroupNorm(8, width))


class ImageNetRegressor(nn.Module):
    """A timm backbone with ImageNet's input scaling and two outputs."""

    def __init__(self, name: str, pretrained: bool):
        super().__init__()
        self.backbone = timm.create_model(name, pretrained=pretrained, num_classes=2)
        nn.init.zeros_(self.backbone.get_classifier().weight)

    def forward(self, image: Tensor) -> Tensor:
        return self.backbone((image.expand(-1, 3, -1, -1) - 0.45) / 0.225)


def vit() -> nn.Module:
    return timm.models.VisionTransformer(
        img_size=64, patch_size=8, num_classes=2, embed_dim=64, depth=4, num_heads=4, mlp_ratio=2, global_pool="avg"
    )


def signal_cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in [(2, 16), (16, 32), (32, 32), (32, 32)]:
        layers += [nn.Conv1d(before, after, 7, 2, 3), nn.BatchNorm1d(after), nn.GELU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 2))


def mlp() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in [(6, 96), (96, 48)]:
        layers += [nn.Linear(before, after), nn.BatchNorm1d(after), nn.SiLU()]
    return nn.Sequential(*layers, nn.Linear(48, 1))
