"""The default network: a small U-Net that adds a correction to its input."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gazeadapt.enhancer.filters import match_channels

WIDTHS = (32, 48, 64)  # at a half, a quarter and an eighth of the image's size


class _Residual(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, features: Tensor) -> Tensor:
        return features.add(self.second(self.first(features).relu()))


class CompactNet(nn.Module):
    """Maps RGB or grey in 0..1, (N, C, H, W) of any size, to the same shape, unclamped. It starts as the identity."""

    def __init__(self) -> None:
        super().__init__()
        half, quarter, eighth = WIDTHS
        self.down = nn.ModuleList(
            nn.Sequential(nn.Conv2d(before, after, 4, stride=2, padding=1), _Residual(after))
            for before, after in [(3, half), (half, quarter), (quarter, eighth)]
        )
        self.up = nn.ModuleList(
            nn.Sequential(_Residual(before), nn.Conv2d(before, 4 * after, 1), nn.PixelShuffle(2))
            for before, after in [(eighth, quarter), (quarter, half)]
        )
        last = nn.Conv2d(half, 4 * 3, 3, padding=1)
        self.correction = nn.Sequential(_Residual(half), last, nn.PixelShuffle(2))
        # The noise and the colour of the light are properties of the whole image.
        self.context = nn.Sequential(nn.Linear(eighth, eighth), nn.ReLU(), nn.Linear(eighth, 2 * 3))
        for parameter in (*last.parameters(), *self.context[-1].parameters()):
            nn.init.zeros_(parameter)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        padded = F.pad(images.expand(-1, 3, -1, -1), (0, -width % 8, 0, -height % 8), mode="replicate")
        skips = [(4 * (padded - 0.5)).contiguous(memory_format=torch.channels_last)]
        for stage in self.down:
            skips.append(stage(skips[-1]))
        features = skips.pop()
        gain, offset = self.context(features.mean((2, 3)))[..., None, None].chunk(2, 1)
        for stage in self.up:
            features = stage(features) + skips.pop()
        restored = images + self.correction(features)[..., :height, :width] / 4
        return match_channels(restored.addcmul(restored, gain).add(offset), images)
