"""load_model: a reference estimator with weights from the Hub or from the user's file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from gazeadapt.errors import ArgumentError
from gazeadapt.hub.checkpoint_io import read_checkpoint
from gazeadapt.hub.keys import match_weights
from gazeadapt.hub.remote import PathLike, fetch_published_weights
from gazeadapt.models.estimator import Estimator
from gazeadapt.models.networks import IMAGENET_CLASSES, get_head_name
from gazeadapt.models.table import TABLE

HUB_FILE = "model.safetensors"


def load_model(
    name: str,
    checkpoint: PathLike | Mapping[str, Any] | None = None,
    *,
    pretrained: bool = True,
    outputs: int = 2,
    resize: bool = True,
) -> Estimator:
    """Return a reference estimator in eval mode on the CPU, from RGB images in 0..1 to (pitch, yaw) in radians.

    Args:
        name: An ImageNet backbone with an untrained head: `resnet18`, `resnet50`, `efficientnetv2-b0`, `-b2` or
            `-b3`, or `autoencoder-small`, `-medium` or `-large`. The gaze-trained `ptgaze-eth-xgaze-resnet18`. Or, with
            a checkpoint: `unrega-resnet18`, `unrega-resnet50`, `eth-xgaze-resnet50`, `l2cs-gaze360` or
            `l2cs-mpiigaze`.
        checkpoint: A file or a state dict, as the authors publish it or as `state_dict()` gives it. It is loaded
            strictly, and nothing is downloaded.
        pretrained: Without a checkpoint, False gives the untrained architecture.
        outputs: The size of an ImageNet backbone's head.
        resize: Whether a gaze-trained model resizes images to the size that its published weights were trained on.

    Raises:
        OSError: If the weights cannot be downloaded or the file is missing.
    """
    model = Estimator(name, outputs, resize)
    if checkpoint is None and not pretrained:
        return model
    state, origin = _read_state(_fetch_weights(model.name) if checkpoint is None else checkpoint)
    # A head of ImageNet's size in a checkpoint may be the user's own.
    if TABLE[model.name].imagenet and (checkpoint is None or outputs != IMAGENET_CLASSES):
        state = _replace_classifier(state, model)
    model.load_state_dict(match_weights(model, state, f"{origin}, opened as {model.name!r},"))
    return model


def _fetch_weights(name: str) -> Path:
    repo = TABLE[name].repo
    if repo is None:
        raise ArgumentError(
            f"The weights of {name} are not on the Hub, so they must be fetched from its authors.",
            "Pass checkpoint=path, or pretrained=False for the untrained architecture.",
            arguments=["checkpoint"],
        )
    return fetch_published_weights(repo, HUB_FILE, "checkpoint=path")


def _read_state(checkpoint: object) -> tuple[Any, str]:
    if isinstance(checkpoint, Mapping):
        return checkpoint, "The checkpoint"
    if not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(f"checkpoint must be a file's path or a state dict; got {type(checkpoint).__name__}.")
    path = Path(checkpoint).expanduser()
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a directory, and checkpoint takes one file. To load all of them, call "
            "CheckpointEnsemble.from_checkpoints(name, directory)."
        )
    return read_checkpoint(path), str(path)


def _replace_classifier(state: Any, model: Estimator) -> Any:
    """Give an ImageNet classifier's weights the model's new head. Return any other weights as they are."""
    head = get_head_name(model.network).split(".")[0]
    weight = state.get(f"{head}.weight") if isinstance(state, Mapping) else None
    if not isinstance(weight, Tensor) or weight.shape[:1] != (IMAGENET_CLASSES,):
        return state
    body = {name: value for name, value in state.items() if not name.startswith(f"{head}.")}
    return {**body, **model.network.get_submodule(head).state_dict(prefix=f"{head}.")}
