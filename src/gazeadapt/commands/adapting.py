"""The adapt command."""

import logging
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from torch.utils.data import Dataset

from gazeadapt._checks import check_count
from gazeadapt._data.batches import Record
from gazeadapt._extras import import_extra
from gazeadapt._files import write_atomically
from gazeadapt.commands.checking import check_outputs
from gazeadapt.commands.opening import get_preprocessing, get_source_members, open_model
from gazeadapt.commands.options import Options, select_model_options, select_options
from gazeadapt.commands.outputs import check_output_directory, check_output_file, list_inputs
from gazeadapt.commands.sources import Source, spread_indices
from gazeadapt.datasets import Reader
from gazeadapt.ensemble.profile import Profile
from gazeadapt.errors import ArgumentError, CalibrationDroppedWarning
from gazeadapt.gaze import GazeCheck
from gazeadapt.hub.remote import PathLike
from gazeadapt.models.preprocessing import STANDARD_ORDER, Preprocessing
from gazeadapt.reporting import Evaluation, write_report
from gazeadapt.reporting.gallery import Gallery
from gazeadapt.source_free import Auto, Report, SourceFreeAdapter

logger = logging.getLogger(__name__)

FRAMES_PER_SAMPLE = 3  # some frames show no face
MAX_REPORT_SAMPLES = 1000


@dataclass(frozen=True)
class Adapted:
    """The result of `adapt`. It prints as a summary.

    Attributes:
        model: The fitted adapter.
        report: What the fit measured and decided.
        check: What `check_gaze_model` found, for a gaze model.
        evaluation: The error on the report's samples, if they have labels.
        folder: The saved model's directory.
        page: The HTML report.
    """

    model: SourceFreeAdapter
    report: Report
    check: GazeCheck | None
    evaluation: Evaluation | None
    folder: Path
    page: Path

    def __str__(self) -> str:
        return "\n".join(
            map(str, filter(None, [self.report, self.evaluation, f"Wrote {self.folder} and {self.page}."]))
        )


def adapt(
    model: PathLike,
    data: PathLike,
    output: PathLike,
    *,
    method: str = "auto",
    assume_sensor_shift: bool = False,
    samples: int = 100,
    profile: PathLike | None = None,
    images: int = 0,
    overwrite: bool = False,
    **options: Unpack[Options],
) -> Adapted:
    """Check a model's outputs, adapt it to unlabelled images or video, and save it with a report.

    Args:
        model: As for `open_model`. A saved adapter starts again from its source weights.
        data: A directory, a video, a camera index, a label file or a data set. Labels go only into the report.
        output: The directory to save in. The report goes beside it, under the same name with `.html` added.
        method: `"auto"`, `"adabn"`, `"unrega"` or `"unrega-released"`.
        assume_sensor_shift: Tell `"auto"` that the sensor is known to have changed.
        samples: How many samples to fit on.
        profile: A file from `Profile.save`.
        images: How many of the data's images the report shows.
        overwrite: Whether to replace an earlier saved model and report.
        **options: See `Options`.
    """
    settings = select_options(options, Options)
    import_extra("matplotlib", "vision")
    check_count("samples", samples)
    Gallery(images, 0)  # rejects an invalid count before any work
    if assume_sensor_shift and method != "auto":
        raise ArgumentError(f"--assume-sensor-shift applies only to --method auto; got {method}.")
    inputs = list_inputs(model, data, settings)
    directory = check_output_directory(output, inputs, overwrite)
    stem = directory.resolve() if directory.name in ("", "..") else directory
    page = check_output_file(f"{stem}.html", [".html"], inputs, overwrite)
    source, opened = Source(data, settings), open_model(model, **select_model_options(settings))
    if getattr(opened, "calibration", None) is not None:
        message = "The calibration was fitted to the previous weights, and is not in the new model."
        warnings.warn(message, CalibrationDroppedWarning, stacklevel=2)

    declared = get_preprocessing(opened)
    target, report_data = _read_target(source, declared, samples)
    preprocessing = replace(declared, size=target[0]["image"].shape[1:], order=declared.order or STANDARD_ORDER)
    adapter = SourceFreeAdapter(
        get_source_members(opened),
        Auto(assume_sensor_shift=True) if assume_sensor_shift else method,
        getattr(opened, "enhancer", None),
        None if profile is None else Profile.load(profile),
        samples=samples,
        **opened.options.to_dict(input_fn=preprocessing, seed=settings.get("seed", 0)),
    )
    check = check_outputs(adapter, target, declared.order is not None)
    logger.info("Adapting.")
    adapter.fit(target)
    logger.info("Writing the report.")
    metric: Any = None if declared.not_gaze else "angular"
    # The report reads more data than the fit. If that fails, an earlier model and its report both stay.
    with write_atomically(page, overwrite) as staged:
        evaluation = write_report(
            adapter,
            report_data,
            staged,
            images=images,
            metric=metric,
            seed=adapter.options.seed,
            progress=source.progress,
        )
        adapter.save_pretrained(directory, overwrite=overwrite)
    return Adapted(adapter, adapter.report, check, evaluation, directory, page)


def _read_target(source: Source, preprocessing: Preprocessing, sample_count: int) -> tuple[Any, Any]:
    """Return the data to fit on, and the data to report on."""
    if source.has_frames(preprocessing.size):
        faces = source.sample_faces(source.create_face_options(preprocessing), FRAMES_PER_SAMPLE * sample_count)
        return faces, faces
    patches, is_video = source.read_patches(preprocessing.size), source.format == "video"
    indices = spread_indices(len(patches), sample_count if is_video else MAX_REPORT_SAMPLES)
    subset = _ReportSubset(patches, indices, ("gaze",) if preprocessing.not_gaze else ("label", "point"))
    return subset if is_video else patches, subset


@dataclass
class _ReportSubset(Dataset[Record]):
    """Some samples, without the labels that the model's predictions cannot be compared with."""

    reader: Reader
    indices: list[int]
    excluded_keys: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Record:
        sample = self.reader[self.indices[index]]
        return Record({key: value for key, value in sample.items() if key not in self.excluded_keys})
