"""The train command."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Unpack

from torch.utils.data import DataLoader

from gazeadapt._checks import check_count
from gazeadapt.commands.opening import get_preprocessing, get_source_members, load_any_model, predicts_gaze
from gazeadapt.commands.options import Options, select_model_options, select_options
from gazeadapt.commands.outputs import check_output_directory, list_inputs
from gazeadapt.commands.sources import Source
from gazeadapt.ensemble import CheckpointEnsemble, train_source
from gazeadapt.errors import ArgumentError, FileFormatError, OutputExistsError
from gazeadapt.hub.remote import PathLike
from gazeadapt.models.preprocessing import STANDARD_ORDER
from gazeadapt.source_free import SourceFreeAdapter

STATE_DIRECTORY = ".training"


@dataclass(frozen=True)
class Trained:
    """The result of `train`. It prints as a summary.

    Attributes:
        model: The last checkpoints, as an ensemble.
        history: The step and the mean L1 loss of each epoch. For gaze, the loss is in radians.
        folder: The saved model's directory.
    """

    model: CheckpointEnsemble
    history: list[dict[str, float]]
    folder: Path

    def __str__(self) -> str:
        first, last = (self.history[end]["loss"] for end in (0, -1))
        unit = " radians" * predicts_gaze(self.model)
        return f"The loss went from {first:.3g} to {last:.3g}{unit} in {len(self.history)} epochs. Wrote {self.folder}."


def train(
    model: PathLike,
    data: PathLike,
    output: PathLike,
    *,
    epochs: int = 40,
    keep: int = 10,
    lr: float = 1e-4,
    batch_size: int = 128,
    workers: int = 0,
    from_scratch: bool = False,
    save_every: float = 300,
    overwrite: bool = False,
    **options: Unpack[Options],
) -> Trained:
    """Train on labelled patches with `train_source`, and save the last checkpoints. The same call resumes a run.

    Args:
        model: As for `open_model`, but it may be untrained. Of several checkpoints, the last is trained.
        data: A directory with a CSV of labels, that CSV, a label file or a data set.
        output: The directory to save in. Until the run ends, it holds the run's state.
        epochs: Passes over the data.
        keep: How many of the last epochs' checkpoints to save.
        lr: Adam's learning rate.
        batch_size: Samples in a step.
        workers: Processes that read images.
        from_scratch: Start a reference model without its published weights.
        save_every: The seconds between two saves of the state.
        overwrite: Whether to replace an earlier saved model, or an unfinished run with other settings.
        **options: See `Options`.
    """
    settings = select_options(options, Options)
    check_count("batch_size", batch_size)
    check_count("workers", workers, minimum=0)
    directory = check_output_directory(output, list_inputs(model, data, settings), overwrite)
    source = Source(data, settings, labelled=True)
    key, width = source.label
    model_options = select_model_options(settings) | ({} if key == "gaze" else {"not_gaze": True})
    opened = load_any_model(model, model_options, width, from_scratch)
    if isinstance(opened, SourceFreeAdapter):
        raise ArgumentError(f"{model} is adapted already.", "Train the model that it came from, and adapt that again.")
    declared = get_preprocessing(opened)
    patches = source.read_labelled_patches(declared.size)
    preprocessing = replace(declared, size=patches.size, order=declared.order or STANDARD_ORDER)
    run = partial(
        train_source,
        get_source_members(opened)[-1],
        DataLoader(patches, batch_size, shuffle=True, num_workers=workers),
        epochs,
        keep,
        lr=lr,
        batch_size=batch_size,
        folder=directory / STATE_DIRECTORY,
        save_every=save_every,
        **opened.options.to_dict(input_fn=preprocessing, seed=settings.get("seed", 0)),
    )
    ensemble = _resume_or_restart(run, directory, overwrite)
    ensemble.save_pretrained(directory, overwrite=overwrite)
    shutil.rmtree(directory / STATE_DIRECTORY)
    return Trained(ensemble, ensemble.history, directory)


def _resume_or_restart(run: Callable[[], CheckpointEnsemble], directory: Path, overwrite: bool) -> CheckpointEnsemble:
    """The state of another run is deleted only with `overwrite`."""
    try:
        return run()
    except FileFormatError as error:
        if "folder" not in error.arguments:
            raise
        if not overwrite:
            problem = f"{directory} holds another unfinished run; repeat its command to resume it. {error.problem}"
            raise OutputExistsError(problem, "Pass overwrite=True to delete it.", arguments=["overwrite"]) from error
    shutil.rmtree(directory / STATE_DIRECTORY)
    return run()
