"""The loss networks of Real-ESRGAN's training: its discriminator, and VGG19."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# The older spectral norm, because it gives the official file's keys.
from torch.nn.utils import spectral_norm

from gazeadapt._checks import check_count
from gazeadapt.hub.checkpoint_io import read_checkpoint
from gazeadapt.hub.keys import match_weights
from gazeadapt.hub.remote import PathLike, fetch_published_weights

VGG_REPO, VGG_FILE = "timm/vgg19.tv_in1k", "model.safetensors"
VGG_STAGES = ((64, 2), (128, 2), (256, 4), (512, 4), (512, 4))
# The last convolution of each stage, and its weight in the perceptual loss.
VGG_TAPS = {2: 0.1, 7: 0.1, 16: 1.0, 25: 1.0, 34: 1.0}


class UNetDiscriminator(nn.Module):
    """Maps RGB in 0..1, (N, 3, H, W) of any size, to a logit for each pixel being real, (N, 1, H, W).

    Args:
        width: The channels of the first layer. The cost grows with its square; the official weights have 64.
    """

    def __init__(self, width: int = 64):
        super().__init__()
        check_count("width", width)

        def build_conv(before: int, after: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
            return spectral_norm(nn.Conv2d(before * width, after * width, size, stride, padding=1, bias=False))

        self.conv0 = nn.Conv2d(3, width, 3, padding=1)
        self.conv1, self.conv2, self.conv3 = (build_conv(before, 2 * before, size=4, stride=2) for before in (1, 2, 4))
        self.conv4, self.conv5, self.conv6 = (build_conv(2 * after, after) for after in (4, 2, 1))
        self.conv7, self.conv8 = build_conv(1, 1), build_conv(1, 1)
        self.conv9 = nn.Conv2d(width, 1, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        skips = [F.pad(images, (0, -width % 8, 0, -height % 8), mode="replicate")]
        for conv in self.conv0, self.conv1, self.conv2, self.conv3:
            skips.append(F.leaky_relu(conv(skips[-1]), 0.2))
        features = skips.pop()
        for conv in self.conv4, self.conv5, self.conv6:
            features = F.leaky_relu(conv(F.interpolate(features, scale_factor=2, mode="bilinear")), 0.2) + skips.pop()
        for conv in self.conv7, self.conv8:
            features = F.leaky_relu(conv(features), 0.2)
        logits: Tensor = self.conv9(features)
        return logits[..., :height, :width]


class VGG19Features(nn.Module):
    """Maps RGB in 0..1, (N, 3, H, W), to five feature maps of a frozen VGG19. `load_vgg19` gives it its weights.

    The maps are taken before the ReLU and are already weighted, so the perceptual loss is the sum of their mean
    absolute differences.
    """

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        channels = 3
        for width, depth in VGG_STAGES:
            for _ in range(depth):
                layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU()]
                channels = width
            # Rounding up keeps the last row of an odd map, and a small image from vanishing.
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        self.features = nn.Sequential(*layers[: max(VGG_TAPS) + 1]).requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        red, green, blue = images.unbind(1)
        features = torch.stack([(red - 0.485) / 0.229, (green - 0.456) / 0.224, (blue - 0.406) / 0.225], 1)
        maps = []
        for index, layer in enumerate(self.features):
            features = layer(features)
            if index in VGG_TAPS:
                maps.append(VGG_TAPS[index] * features)
        return maps


def load_vgg19(path: PathLike | None = None) -> VGG19Features:
    """VGG19's convolutions with their ImageNet weights.

    Args:
        path: timm's or torchvision's VGG19 file, without batch norm. By default timm's comes from the Hub.
    """
    file = fetch_published_weights(
        VGG_REPO, VGG_FILE, "perceptual=load_vgg19(path), or pass another module or None", path
    )
    saved = read_checkpoint(file)
    if isinstance(saved, Mapping):
        saved = {name: saved[name] for name in saved if not str(name).startswith(("classifier", "pre_logits", "head"))}
    with torch.device("meta"):
        model = VGG19Features()
    state = match_weights(model, saved, str(file))
    model.to_empty(device="cpu").load_state_dict(state)
    return model.eval()
