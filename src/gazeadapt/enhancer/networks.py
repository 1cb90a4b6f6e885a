"""The enhancer's network, by name, from a file or from a config."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from gazeadapt._torch.modules import clone_module
from gazeadapt.enhancer.compact import CompactNet
from gazeadapt.enhancer.rrdbnet import RRDBNet, load_rrdbnet
from gazeadapt.errors import ArgumentError, FileFormatError

Network = str | os.PathLike[str] | nn.Module
MAX_BLOCKS = 100  # keeps a corrupt config from asking for gigabytes


def build_network(network: Network) -> nn.Module:
    if not isinstance(network, str | os.PathLike):
        return clone_module(network)
    if network == "compact":
        return CompactNet()
    if network == "realesrgan":
        return load_rrdbnet()
    if not Path(network).expanduser().is_file():
        raise ArgumentError(
            f"network must be 'compact', 'realesrgan', the path of a Real-ESRGAN file or a module; got {network!r}."
        )
    return load_rrdbnet(network)


def describe_network(network: nn.Module) -> dict[str, Any] | None:
    """Return what `rebuild_network` needs, or None for a user's own module."""
    if type(network) is RRDBNet:
        return {"name": "rrdbnet", "blocks": network.blocks}
    return {"name": "compact"} if type(network) is CompactNet else None


def rebuild_network(spec: dict[str, Any]) -> nn.Module:
    if spec["name"] == "compact":
        return CompactNet()
    if spec["name"] != "rrdbnet" or spec["blocks"] not in range(1, MAX_BLOCKS + 1):
        raise FileFormatError(f"The config is corrupt: {spec!r} is not a known network.", "Copy it again.")
    return RRDBNet(spec["blocks"])
