"""The published architectures. Layers have the names that they have in the published files.

Every head starts at zero, which marks it as untrained and keeps its first gradients from disturbing the backbone.
"""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from gazeadapt._extras import import_extra

IMAGENET_CLASSES = 1000
LATENT, GAZE_PART, LATENT_LAYER = 128, 32, "classifier.latent"
RESNET_FEATURES = {"resnet18": 512, "resnet50": 2048}


def build_backbone(architecture: str, outputs: int) -> nn.Module:
    """A timm network with a regression head instead of its classifier."""
    network: nn.Module = import_extra("timm", "vision").create_model(architecture, num_classes=outputs)
    _zero_parameters(network.get_submodule(get_head_name(network)))
    return network


def build_autoencoder(architecture: str, outputs: int) -> nn.Module:
    """The adversarial autoencoder's encoder, and its gaze decoder, which reads only the latent's gaze part."""
    network = build_backbone(architecture, outputs)
    features = network.get_parameter("classifier.weight").shape[1]
    network.classifier = _build_sequential(
        latent=nn.Sequential(nn.Linear(features, 320), nn.SiLU(), nn.Linear(320, LATENT)),
        gaze_part=_GazePart(),
        gaze=nn.Sequential(nn.Linear(GAZE_PART, 64), nn.SiLU(), _zero_parameters(nn.Linear(64, outputs))),
    )
    return network


class _GazePart(nn.Module):
    def forward(self, latent: Tensor) -> Tensor:
        return latent[:, :GAZE_PART]


def build_unrega(resnet: str, outputs: int) -> nn.Module:
    """UnReGA's GazeRes."""
    neck = {"fc1": nn.Linear(RESNET_FEATURES[resnet], 1000), "relu": nn.ReLU(), "fc2": nn.Linear(1000, 256)}
    return _build_sequential(
        base_model=_build_sequential(**_build_trunk(resnet), **neck),
        dropout=nn.Dropout(0.5),
        last_layer=_zero_parameters(nn.Linear(256, outputs)),
    )


def build_eth_xgaze(outputs: int) -> nn.Module:
    """The ETH-XGaze baseline."""
    return _build_sequential(
        gaze_network=_build_sequential(**_build_trunk("resnet50"), fc=_UnusedLinear(2048, IMAGENET_CLASSES)),
        gaze_fc=nn.Sequential(_zero_parameters(nn.Linear(2048, outputs))),
    )


class L2CSNet(nn.Module):
    """L2CS-Net, which classifies each angle into `bins` bins of `width` degrees, the first of them at `start`."""

    def __init__(self, bins: int, width: int, start: int):
        super().__init__()
        self.width, self.start = width, start
        for name, layer in _build_trunk("resnet50").items():
            self.add_module(name, layer)
        self.fc_finetune = _UnusedLinear(2051, 3)
        # These names are right. It is the authors' scripts that swap the two.
        self.fc_yaw_gaze = _zero_parameters(nn.Linear(2048, bins))
        self.fc_pitch_gaze = _zero_parameters(nn.Linear(2048, bins))

    def forward(self, features: Tensor) -> Tensor:
        *trunk, yaw, pitch = self.children()
        for layer in trunk:
            features = layer(features)
        logits = torch.stack([pitch(features), yaw(features)], 1)
        # Half precision would round the mean bin by up to a degree.
        probabilities = logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        degrees = self.start + self.width * torch.arange(logits.shape[-1], device=logits.device)
        return (probabilities * degrees).sum(-1).deg2rad().to(logits.dtype)


class _UnusedLinear(nn.Module):
    """A linear layer that is in the published files and never runs. Buffers keep it from optimisers and DDP."""

    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        self.register_buffer("weight", torch.zeros(outputs, inputs))
        self.register_buffer("bias", torch.zeros(outputs))

    def forward(self, features: Tensor) -> Tensor:
        return features


def get_head_name(network: nn.Module) -> str:
    """Return the name of the last linear layer."""
    return str([name for name, layer in network.named_modules() if isinstance(layer, nn.Linear)][-1])


def _build_trunk(resnet: str) -> dict[str, nn.Module]:
    """A ResNet's layers in running order, up to the pooled features."""
    network = import_extra("timm", "vision").create_model(resnet, num_classes=0)
    return {name: layer for name, layer in network.named_children() if name != "fc"}


def _build_sequential(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))


def _zero_parameters(head: nn.Module) -> nn.Module:
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return head
