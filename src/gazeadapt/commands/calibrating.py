"""The calibrate command."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

from gazeadapt._files import write_atomically
from gazeadapt.calibration import CalibrationReport
from gazeadapt.commands.opening import as_adapter, get_preprocessing, open_model
from gazeadapt.commands.options import Options, select_model_options, select_options
from gazeadapt.commands.outputs import check_output_directory, check_output_file, list_inputs
from gazeadapt.commands.sources import Source
from gazeadapt.datasets.pixels import to_uint8
from gazeadapt.errors import ArgumentError
from gazeadapt.gaze import GazeTracker, ScreenCalibration
from gazeadapt.hub.remote import PathLike

SUFFIXES = CALIBRATION_SUFFIX, SCREEN_SUFFIX = ".calibration", ".json"


@dataclass(frozen=True)
class Calibrated:
    """The result of `calibrate`. It prints as a summary.

    Attributes:
        report: What was fitted, and its error.
        path: The file or directory that was written.
    """

    report: CalibrationReport | ScreenCalibration | None
    path: Path

    def __str__(self) -> str:
        if isinstance(self.report, ScreenCalibration):
            return f"The median error at held-out points is {self.report.error:.3g}. Wrote {self.path}."
        return f"{self.report}\nWrote {self.path}."


def calibrate(
    model: PathLike,
    data: PathLike,
    output: PathLike,
    *,
    features: Sequence[str] = (),
    overwrite: bool = False,
    **options: Unpack[Options],
) -> Calibrated:
    """Fit a calibration for one person or device to a few labelled images.

    Args:
        model: As for `open_model`.
        data: A directory with a CSV of labels, that CSV, a label file or a data set.
        output: For patches, a `.calibration` file, or else a directory for the whole calibrated model. For whole
            frames, labelled with screen points, a `.json` file for `predict`'s `screen`.
        features: Keys of the samples that the calibration may use too, such as `["head"]`.
        overwrite: Whether to replace the output.
        **options: See `Options`.
    """
    settings = select_options(options, Options)
    inputs, suffix = list_inputs(model, data, settings), Path(output).suffix.lower()
    if suffix in SUFFIXES:
        path = check_output_file(output, SUFFIXES, inputs, overwrite)
    else:
        path = check_output_directory(output, inputs, overwrite)
    source = Source(data, settings, labelled=True)
    key, width = source.label
    opened = open_model(model, **select_model_options(settings))
    preprocessing = get_preprocessing(opened)

    if source.has_frames(preprocessing.size):
        if suffix != SCREEN_SUFFIX or key == "gaze" or width != 2 or features:
            raise ArgumentError(
                f"{source.path} is read as whole frames, which need screen points as labels, a .json output and no "
                "--features. If the model takes these images as they are, pass --patches."
            )
        tracker = GazeTracker(opened, **source.create_face_options(preprocessing))
        samples = map(source.reader.picture, range(len(source.reader)))
        screen = tracker.calibrate((to_uint8(sample.pixels), sample.values[key]) for sample in samples).screen
        assert screen is not None
        screen.save(path, overwrite=overwrite)
        return Calibrated(screen, path)

    if suffix == SCREEN_SUFFIX:
        raise ArgumentError(f"{source.path} is read as patches, so the output is a .calibration file or a directory.")
    patches = source.read_patches(preprocessing.size)
    adapter = as_adapter(opened, input_fn=replace(preprocessing, size=patches.size))
    # If the model is known to predict gaze, the label's key settles the units, which a few samples may not.
    same_units = key == "gaze" if preprocessing.order and not preprocessing.not_gaze else None
    calibration = adapter.calibrate(patches, features=features, same_units=same_units).calibration
    assert calibration is not None
    if suffix == CALIBRATION_SUFFIX:
        with write_atomically(path, overwrite) as staged:
            calibration.save(staged)
    else:
        adapter.save_pretrained(path, overwrite=overwrite)
    return Calibrated(calibration.report, path)
