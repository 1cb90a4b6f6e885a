"""train_source: equations 1 and 4 of UnReGA."""

import logging
from collections.abc import Iterator
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from gazeadapt._checks import check_count
from gazeadapt._data.batches import Batch
from gazeadapt._data.binder import InputFn
from gazeadapt._data.labels import LabelFn, compute_l1_loss
from gazeadapt._data.sampling import draw_sample
from gazeadapt._torch.modules import Device, clone_with_weights
from gazeadapt._torch.options import RuntimeOptions
from gazeadapt._torch.outputs import OutputFn
from gazeadapt._torch.rng import isolate_torch_state
from gazeadapt._training.loader import LocalBatch, ResumableLoader
from gazeadapt._training.task import Task, TrainingConfig, TrainingOptions, Update, create_adam
from gazeadapt._training.trainer import Trainer
from gazeadapt.ensemble.checkpoint_ensemble import CheckpointEnsemble, check_enhancer_not_required
from gazeadapt.ensemble.profile import check_profile
from gazeadapt.ensemble.profiling import profile_source
from gazeadapt.ensemble.resolving import resolve_module
from gazeadapt.ensemble.supervised import Learner
from gazeadapt.models.image_size import find_image_size

logger = logging.getLogger(__name__)

SIZE_PROBE_COUNT = 20


def train_source(
    model: Any,
    source: Any,
    epochs: int = 40,
    keep: int = 10,
    enhancer: nn.Module | None = None,
    *,
    steps: int | None = None,
    lr: float = 1e-4,
    batch_size: int = 128,
    validation: Any = None,
    label_fn: LabelFn | None = None,
    input_fn: InputFn | None = None,
    output_fn: OutputFn | None = None,
    device: Device = None,
    seed: int = 0,
    progress: bool = True,
    **options: Unpack[TrainingOptions],
) -> CheckpointEnsemble:
    """Train a copy of `model` with an L1 loss and Adam, and return its last checkpoints, with their source profile.

    Args:
        model: A module, a function that builds one, or a reference model's name. Checkpoints are merged first.
        source: Labelled data: a loader, a data set, or a tuple or mapping of tensors.
        epochs: Passes over the data.
        keep: How many of the last epochs' checkpoints to return.
        enhancer: A frozen module that the images pass through first (eq. 4). Give the adapter the same one.
        steps: The number of steps, in place of `epochs`. Each fortieth of them then counts as an epoch for `keep`.
        lr: Adam's learning rate.
        batch_size: For data that is not a loader; a loader keeps its own.
        validation: Labelled data whose error goes into the ensemble's `history` after each epoch.
        label_fn: Converts a batch to its label.
        input_fn: Converts a batch to the model's input.
        output_fn: Converts the model's output to the prediction tensor.
        device: Where the work runs. The default is CUDA where it is available.
        seed: Seeds the order of the samples, their augmentation and dropout.
        progress: Whether to show a progress bar.
        **options: `folder`, `save_every`, `force_resume` and `mixed_precision`.
    """
    check_count("keep", keep)
    if enhancer is None:
        check_enhancer_not_required(model)
    runtime = RuntimeOptions.create(model, input_fn, output_fn, device, seed, progress)
    config = TrainingConfig(runtime, epochs, steps, lr, batch_size, keep, **options)
    template = resolve_module(model, runtime)
    with isolate_torch_state(seed, runtime.device):
        learner = Learner(template, runtime, label_fn, validation, enhancer)
        loader = ResumableLoader(source, learner.binder, batch_size)
    trainer = Trainer(_SupervisedTask(learner, lr), config, source=loader)
    trainer.run()
    ensemble = CheckpointEnsemble((clone_with_weights(template, state) for state in trainer.kept), **runtime.to_dict())
    ensemble.history, ensemble.expects_enhancer = trainer.history, enhancer is not None
    del trainer, learner  # frees device memory
    try:
        with isolate_torch_state(seed, runtime.device):
            sample = draw_sample(loader.head, ensemble.binder, SIZE_PROBE_COUNT, seed, progress=False)
        ensemble._image_size = find_image_size(batch.inputs for batch in sample.batches)
        profile = profile_source(ensemble, loader.head, enhancer=enhancer, seed=seed, progress=progress)
        check_profile(profile, ensemble)
        ensemble.profile = profile
    except (ValueError, OSError, torch.OutOfMemoryError) as error:  # a failed merge or read must not lose the training
        logger.warning("The checkpoints come without a source profile. %s", error)
    return ensemble


class _SupervisedTask(Task):
    name = "train_source"

    def __init__(self, learner: Learner, lr: float):
        self.modules, self._learner = learner.model, learner
        self.starting_modules = [learner.model, learner.enhancer]
        self.optimizers = [create_adam(self.modules, lr)]
        self.settings = {"enhancer": learner.enhancer is not None}
        self.suits_float16 = learner.predicts_radians

    def compute_updates(self, step: int, progress_fraction: float, *batches: LocalBatch) -> Iterator[Update]:
        self._learner.prepare_step(*batches)
        batch = batches[0].batch
        prediction = self._learner.predict(self.modules, batch.inputs)
        yield self.optimizers[0], {"loss": compute_l1_loss(prediction, batch.label)}

    def probe_output_fn(self, batch: Batch) -> list[Tensor]:
        return self._learner.probe_output_fn(batch.inputs)

    def validate(self) -> dict[str, float]:
        return self._learner.validate(self.modules)
