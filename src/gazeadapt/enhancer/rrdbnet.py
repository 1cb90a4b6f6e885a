"""Real-ESRGAN's generator with the same size in and out, and the loading of its official weights."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gazeadapt._checks import check_count
from gazeadapt.enhancer.filters import match_channels
from gazeadapt.errors import FileFormatError
from gazeadapt.hub.checkpoint_io import read_checkpoint
from gazeadapt.hub.keys import match_weights
from gazeadapt.hub.remote import PathLike, fetch_published_weights

REPO, FILE = "Comfy-Org/Real-ESRGAN_repackaged", "RealESRGAN_x4plus.safetensors"
WIDTH, GROWTH = 64, 32


class _DenseBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        for index in range(5):
            conv = nn.Conv2d(WIDTH + index * GROWTH, GROWTH if index < 4 else WIDTH, 3, padding=1)
            # A tenth of Kaiming's standard deviation, so that a deep stack of fresh blocks stays stable.
            nn.init.normal_(conv.weight, std=0.1 * (2 / (9 * conv.in_channels)) ** 0.5)
            nn.init.zeros_(conv.get_parameter("bias"))
            self.add_module(f"conv{index + 1}", conv)

    def forward(self, features: Tensor) -> Tensor:
        *growing, last = self.children()
        stacked = features
        for conv in growing:
            stacked = torch.cat([stacked, F.leaky_relu(conv(stacked), 0.2)], 1)
        return features.add(last(stacked), alpha=0.2)


class _ResidualInResidual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rdb1, self.rdb2, self.rdb3 = _DenseBlock(), _DenseBlock(), _DenseBlock()

    def forward(self, features: Tensor) -> Tensor:
        return features.add(self.rdb3(self.rdb2(self.rdb1(features))), alpha=0.2)


class RRDBNet(nn.Module):
    """Real-ESRGAN's x2 generator without its last upsampling, as in section 3.3 of the UnReGA paper.

    It maps RGB or grey in 0..1, (N, C, H, W), to the same shape, unclamped. The weights have the official names.

    Args:
        blocks: The number of residual-in-residual dense blocks.
    """

    def __init__(self, blocks: int = 23):
        super().__init__()
        check_count("blocks", blocks)
        self.blocks = blocks
        self.conv_first = nn.Conv2d(12, WIDTH, 3, padding=1)
        self.body = nn.Sequential(*(_ResidualInResidual() for _ in range(blocks)))
        self.conv_body, self.conv_up1, self.conv_up2, self.conv_hr = (
            nn.Conv2d(WIDTH, WIDTH, 3, padding=1) for _ in range(4)
        )
        self.conv_last = nn.Conv2d(WIDTH, 3, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        even = F.pad(images.expand(-1, 3, -1, -1), (0, width % 2, 0, height % 2), mode="reflect")
        features = self.conv_first(F.pixel_unshuffle(even, 2))
        features = F.interpolate(features + self.conv_body(self.body(features)), scale_factor=2)
        for conv in self.conv_up1, self.conv_up2, self.conv_hr:
            features = F.leaky_relu(conv(features), 0.2)
        return match_channels(self.conv_last(features)[..., :height, :width], images)


def load_rrdbnet(path: PathLike | None = None) -> RRDBNet:
    """An RRDBNet with Real-ESRGAN's weights. They were trained to enlarge, so they need training at this size.

    Args:
        path: An official x4 or x2 file, `.pth` or `.safetensors`. By default the x4 weights come from the Hub.
    """
    file = fetch_published_weights(REPO, FILE, "network=path; the official .pth files work too", path)
    saved = read_checkpoint(file)
    if isinstance(saved, Mapping):
        saved = saved.get("params_ema", saved.get("params", saved))
    names = map(str, saved) if isinstance(saved, Mapping) else ()
    blocks = {match[1] for name in names if (match := re.search(r"\bbody\.(\d+)\.rdb", name))}
    if not blocks:
        raise FileFormatError(
            f"{file} holds no RRDBNet: it has no key like 'body.0.rdb1.conv1.weight'. "
            "Pass RealESRGAN_x4plus.pth or RealESRGAN_x2plus.pth, or a file trained from one of them."
        )
    with torch.device("meta"):
        model = RRDBNet(len(blocks))
    state = match_weights(model, {name: _convert_first_layer(name, value) for name, value in saved.items()}, str(file))
    model.to_empty(device="cpu").load_state_dict(state)
    return model


def _convert_first_layer(name: str, value: object) -> object:
    """Spread an x4 model's first layer over each colour's four channels, so that it sees their average."""
    if str(name).endswith("conv_first.weight") and isinstance(value, Tensor) and value.shape == (WIDTH, 3, 3, 3):
        return value.float().repeat_interleave(4, 1) / 4
    return value
