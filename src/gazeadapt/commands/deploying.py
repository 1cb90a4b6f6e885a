"""The evaluate and export commands."""

from typing import Unpack

import torch
from torch import nn

from gazeadapt import exporting, reporting
from gazeadapt._data.batches import Record
from gazeadapt.commands.checking import check_output_shape
from gazeadapt.commands.opening import get_preprocessing, open_model, predicts_gaze
from gazeadapt.commands.options import ModelOptions, Options, select_model_options, select_options
from gazeadapt.commands.outputs import check_output_file, list_inputs
from gazeadapt.commands.sources import Source
from gazeadapt.datasets import render_eyes
from gazeadapt.errors import ArgumentError, LabelError
from gazeadapt.exporting.formats import WRITERS
from gazeadapt.hub.remote import PathLike
from gazeadapt.reporting.metrics import Metric


def evaluate(
    model: PathLike,
    data: PathLike,
    *,
    metric: Metric | None = None,
    calibration: PathLike | None = None,
    **options: Unpack[Options],
) -> reporting.Evaluation:
    """Measure the error on labelled patches, overall and for each person; for an adapter, before adapting too.

    Args:
        model: As for `open_model`.
        data: A directory with a CSV of labels, that CSV, a label file or a data set.
        metric: As for `gazeadapt.evaluate`.
        calibration: As for `open_model`.
        **options: See `Options`.
    """
    settings = select_options(options, Options)
    source = Source(data, settings, labelled=True)
    key, _ = source.label
    opened = open_model(model, calibration=calibration, **select_model_options(settings))
    if predicts_gaze(opened) and key != "gaze":
        raise LabelError(f"The labels of {data} are not gaze angles. If the model predicts them, pass --not-gaze.")
    patches = source.read_labelled_patches(get_preprocessing(opened).size)
    check_output_shape(opened, patches)
    metric = metric or ("absolute" if key == "label" else None)
    return reporting.evaluate(opened, patches, metric=metric, seed=settings.get("seed", 0), progress=source.progress)


def export(
    model: PathLike,
    output: PathLike,
    *,
    calibration: PathLike | None = None,
    overwrite: bool = False,
    **options: Unpack[ModelOptions],
) -> exporting.Exported:
    """Write one file, with the preprocessing inside, from `image`, (N, 3, H, W) RGB in 0..1, to the prediction.

    Args:
        model: As for `open_model`.
        output: The file, ending in `.onnx` or `.pt2`.
        calibration: As for `open_model`.
        overwrite: Whether to replace the file.
        **options: See `ModelOptions`.
    """
    settings = select_options(options, ModelOptions)
    path = check_output_file(output, list(WRITERS), list_inputs(model, None, settings), overwrite)
    opened = open_model(model, calibration=calibration, **settings)
    if (size := get_preprocessing(opened).size) is None:
        raise ArgumentError("An exported file takes one size of image.", "Specify it, such as --size 224.")
    images = nn.functional.interpolate(render_eyes(4)[0], size, mode="bilinear")
    # The binder selects those of the other keys that the model or its calibration takes.
    example = Record(image=images, head=torch.full((4, 2), 0.1), face_size=torch.full((4,), 0.5))
    example["position"] = torch.tensor([0.0, 0.0, 600.0]).expand(4, 3)
    return exporting.export(opened, path, example, overwrite=overwrite)
