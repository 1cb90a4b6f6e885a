"""What a training run consists of: its options, its task, and the optimizer and weight average that tasks use."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TypedDict

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

from gazeadapt._checks import check_count, check_non_negative
from gazeadapt._data.batches import Batch
from gazeadapt._torch.modules import clone_module
from gazeadapt._torch.options import RuntimeOptions
from gazeadapt._training.loader import LocalBatch
from gazeadapt.errors import ModelError

History = list[dict[str, float]]
Update = tuple[Optimizer, dict[str, Tensor]]
ROUND_COUNT = 40  # a run of `steps` is divided into this many rounds, in place of epochs


class TrainingOptions(TypedDict, total=False):
    """Options that every training call takes.

    Attributes:
        folder: The directory for the run's state. The same call with the same directory resumes it.
        save_every: The seconds between two saves of the state; 300 by default.
        force_resume: Resume although the data or the starting weights differ from the saved run's.
        mixed_precision: Whether to compute in float16 on CUDA. By default, only reference gaze models do.
    """

    folder: str | os.PathLike[str] | None
    save_every: float
    force_resume: bool
    mixed_precision: bool | None


@dataclass(frozen=True)
class TrainingConfig:
    """The arguments of one training call. `steps`, if given, replaces `epochs`."""

    runtime: RuntimeOptions
    epochs: int | None
    steps: int | None
    lr: float
    batch_size: int
    keep: int = 0
    folder: str | os.PathLike[str] | None = None
    save_every: float = 300
    force_resume: bool = False
    mixed_precision: bool | None = None

    def __post_init__(self) -> None:
        for name in ("epochs" if self.steps is None else "steps", "batch_size"):
            check_count(name, getattr(self, name))
        for name in ("lr", "save_every"):
            check_non_negative(name, getattr(self, name))

    @property
    def round_count(self) -> int:
        return int(self.epochs or 0) if self.steps is None else int(min(self.steps, max(ROUND_COUNT, self.keep)))


class Task(ABC):
    """What is trained, and on which losses.

    Attributes:
        name: Names the progress bar and the state file.
        modules: What the state file holds. Its keys are part of the saved format.
        starting_modules: Those whose weights, as passed in, must be the same for a run to resume.
        optimizers: In a fixed order.
        settings: What must be the same, besides the config, for a run to resume.
        suits_float16: Whether inputs and outputs are known to fit float16's range and resolution.
    """

    name: str
    modules: nn.Module
    starting_modules: Sequence[nn.Module | None]
    optimizers: list[Optimizer]
    settings: dict[str, float]
    suits_float16: bool

    @abstractmethod
    def compute_updates(self, step: int, progress_fraction: float, *batches: LocalBatch) -> Iterator[Update]:
        """Yield an optimizer and the terms of its loss, each a batch mean. It steps before the generator resumes.

        `step` counts from 1. There is one batch for each loader.
        """

    @abstractmethod
    def validate(self) -> dict[str, float]:
        """Return metrics for the history, at the end of a round. They do not affect training."""

    def probe_output_fn(self, batch: Batch) -> list[Tensor]:
        """Return values that identify the task's `output_fn`, which must be the same for a run to resume."""
        return []


def create_adam(model: nn.Module, lr: float, betas: tuple[float, float] = (0.9, 0.999)) -> Optimizer:
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    if not trainable:
        raise ModelError(
            "Every parameter is frozen, so there is nothing to train.",
            "Call requires_grad_(True) on the layers that may change.",
        )
    optimizer = torch.optim.Adam(trainable, lr, betas, fused=all(weight.is_floating_point() for weight in trainable))
    # Inside a caller's autocast block, the cached casts of the old weights would otherwise never be replaced.
    optimizer.register_step_post_hook(lambda *_: torch.clear_autocast_cache())
    return optimizer


def list_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class WeightAverage:
    """A running average of a model's weights and buffers, in `module`.

    torch's AveragedModel cannot copy every model, and turns the infinities of an attention mask into NaN.
    """

    def __init__(self, model: nn.Module):
        self.module, self._model = clone_module(model), model
        tensors = _get_tensors(model).items()
        self._averaged = [name for name, value in tensors if value.is_floating_point() and value.isfinite().all()]

    @torch.no_grad()
    def update(self, decay: float) -> None:
        means, current = _get_tensors(self.module), _get_tensors(self._model)
        names = self._averaged
        get_ema_multi_avg_fn(decay)([means.pop(name) for name in names], [current[name] for name in names], None)
        for name, tensor in means.items():
            tensor.copy_(current[name])


def _get_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the tensors of the state dict, with tied ones listed once."""
    saved = model.state_dict().keys()
    return {name: value for name, value in chain(model.named_parameters(), model.named_buffers()) if name in saved}
