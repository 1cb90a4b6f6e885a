"""The reference models by name. A stored config can select from this table, and from nothing else."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from gazeadapt.errors import ArgumentError
from gazeadapt.models.networks import L2CSNet, build_autoencoder, build_backbone, build_eth_xgaze, build_unrega


@dataclass(frozen=True)
class Entry:
    """How to build one model, and its preprocessing."""

    build: Callable[[int], nn.Module]  # from the number of outputs
    repo: str | None = None  # None where the authors publish outside the Hub
    imagenet: bool = False  # the published weights are a classifier's, so the head is new
    equalize: bool = False
    resize: int | None = None  # the side of the images that the published weights were trained on


def _create_imagenet_entry(timm_name: str, build: Callable[[str, int], nn.Module] = build_backbone) -> Entry:
    return Entry(lambda outputs: build(timm_name, outputs), f"timm/{timm_name}", imagenet=True)


TABLE = {
    "resnet18": _create_imagenet_entry("resnet18.a1_in1k"),
    "resnet50": _create_imagenet_entry("resnet50.a1_in1k"),
    "efficientnetv2-b0": _create_imagenet_entry("tf_efficientnetv2_b0.in1k"),
    "efficientnetv2-b2": _create_imagenet_entry("tf_efficientnetv2_b2.in1k"),
    # timm's default weights for B3 take another mean and std.
    "efficientnetv2-b3": _create_imagenet_entry("tf_efficientnetv2_b3.in1k"),
    "autoencoder-small": _create_imagenet_entry("tf_efficientnetv2_b0.in1k", build_autoencoder),
    "autoencoder-medium": _create_imagenet_entry("tf_efficientnetv2_b2.in1k", build_autoencoder),
    "autoencoder-large": _create_imagenet_entry("tf_efficientnetv2_b3.in1k", build_autoencoder),
    "ptgaze-eth-xgaze-resnet18": Entry(
        lambda outputs: build_backbone("resnet18", outputs), "hysts/ptgaze-eth-xgaze-resnet18", resize=224
    ),
    "unrega-resnet18": Entry(lambda outputs: build_unrega("resnet18", outputs), equalize=True, resize=224),
    "unrega-resnet50": Entry(lambda outputs: build_unrega("resnet50", outputs), equalize=True, resize=224),
    "eth-xgaze-resnet50": Entry(build_eth_xgaze, resize=224),
    "l2cs-gaze360": Entry(lambda _: L2CSNet(bins=90, width=4, start=-180), resize=448),
    "l2cs-mpiigaze": Entry(lambda _: L2CSNet(bins=28, width=3, start=-42), resize=448),
}


def resolve_model_name(name: object) -> str:
    """Return the table's spelling of a name or a Hub id, whatever its letter case, hyphens and underscores."""
    for known, entry in TABLE.items():
        if isinstance(name, str) and _normalize_name(name) in map(_normalize_name, (known, entry.repo or known)):
            return known
    raise ArgumentError(
        f"There is no reference model called {name!r}. Choose one of: {', '.join(TABLE)}. "
        "Files load with CheckpointEnsemble.from_checkpoints."
    )


def _normalize_name(name: str) -> str:
    return re.sub("[-_]", "", name.lower())
