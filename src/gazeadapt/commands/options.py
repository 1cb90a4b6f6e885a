"""The options that the commands share."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from gazeadapt._torch.modules import Device
from gazeadapt.errors import ArgumentError
from gazeadapt.hub.remote import PathLike


class ModelOptions(TypedDict, total=False):
    """Where a model's weights are, and how it runs. `size` to `not_gaze` are the attributes of `Preprocessing`.

    Attributes:
        checkpoints: A directory, a file or several files, for a reference name or a factory.
        last: Load only this many of them, from the end.
        factory: `module:function` or `file.py:function`, for a saved model that needs your class.
        revision: A branch, tag or commit, for a Hub id.
        device: Where the work runs. The default is CUDA where it is available.
        seed: Seeds whatever is drawn at random.
        progress: Whether long work shows a progress bar.
    """

    checkpoints: PathLike | Sequence[PathLike]
    last: int
    factory: str
    revision: str
    size: int | Sequence[int]
    grey: bool
    bgr: bool
    mean: float | Sequence[float]
    std: float | Sequence[float]
    order: Literal["pitch,yaw", "yaw,pitch"]
    degrees: bool
    not_gaze: bool
    device: Device
    seed: int
    progress: bool


class Options(ModelOptions, total=False):
    """`ModelOptions`, and how the data is read.

    Attributes:
        format: As for `datasets.read`.
        read: That format's own options, such as `{"split": "train"}`.
        frames: True for whole frames, in which faces are found; False for patches. By default the data decides.
        camera: The calibration file of the camera that took the frames.
        smallest_face: The width in pixels of the smallest face to look for.
        region: What is cut from frames. The default is eyes for a model whose size is wider than 1.2 to 1.
    """

    format: str
    read: Mapping[str, Any]
    frames: bool
    camera: PathLike
    smallest_face: int
    region: Literal["face", "eyes"]


def select_options(options: Mapping[str, Any], schema: Any) -> dict[str, Any]:
    """Return the options that have a value, and raise for a name that `schema` lacks."""
    if unknown := sorted(set(options) - set(schema.__annotations__)):
        raise TypeError(f"There is no option {unknown[0]!r}. The shared options are {list(schema.__annotations__)}.")
    return {name: value for name, value in options.items() if value is not None}


def select_model_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in ModelOptions.__annotations__}


def reject_options(options: Mapping[str, Any], names: list[str], reason: str) -> None:
    if passed := [name for name in names if options.get(name) is not None]:
        raise ArgumentError(f"{reason}, so --{passed[0].replace('_', '-')} does not apply.")


def list_checkpoints(options: Mapping[str, Any]) -> list[PathLike]:
    checkpoints = options.get("checkpoints", [])
    return list(checkpoints) if isinstance(checkpoints, list | tuple) else [checkpoints]
