"""Detects swapped and mis-scaled outputs without labels: mirroring an image negates yaw and preserves pitch."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from gazeadapt._checks import is_plausible_radians
from gazeadapt._data.batches import Inputs, collate, split_batches
from gazeadapt._data.binder import InputFn
from gazeadapt._data.sampling import draw_sample, hash_inputs
from gazeadapt._torch.modules import Device
from gazeadapt._torch.outputs import OutputFn, compute_rms
from gazeadapt._torch.rng import seed_rngs
from gazeadapt.gaze.prediction import predict_pairs, resolve_gaze_predictor

MAX_SAMPLES, MIN_SAMPLES, BATCH_SIZE = 200, 20, 20
MIN_CORRELATION, MIN_STANDARD_ERRORS = 0.5, 3  # a significant correlation reaches both
MIN_RADIANS = 0.01  # about half a degree, which is below any estimator's noise
Order = Literal["pitch, yaw", "yaw, pitch"]
Code = Literal["swapped", "not_radians", "constant", "too_small"]


@dataclass(frozen=True)
class GazeCheck:
    """The result of `check_gaze_model`. Print it for a summary.

    Attributes:
        samples: The number of distinct images that were used.
        order: The order of the outputs, or None if the images do not determine it.
        evidence: The measurement behind `order`, as text.
        problems: Each problem with its remedy, as text. Empty if none was found.
        codes: The code of each problem: `"swapped"`, `"not_radians"`, `"constant"` or `"too_small"`.
    """

    samples: int
    order: Order | None
    evidence: str
    problems: tuple[str, ...]
    codes: tuple[Code, ...] = ()

    def __str__(self) -> str:
        order = f"({self.order})" if self.order else "cannot tell"
        problems = [f"Problem: {problem}" for problem in self.problems] or ["No problem was found."]
        return "\n".join([f"Order of the outputs, from {self.samples} images: {order}. {self.evidence}", *problems])


def check_gaze_model(
    model: Any,
    images: Any,
    *,
    input_fn: InputFn | None = None,
    output_fn: OutputFn | None = None,
    device: Device = None,
    seed: int = 0,
    progress: bool = True,
) -> GazeCheck:
    """Check, without labels, that a model predicts (pitch, yaw) in radians.

    They are `"swapped"` if mirroring correlates output 0 at -0.5 or below and output 1 at +0.5 or above (0.62 at the
    minimum of 20 images), with other inputs held at their mean; `"not_radians"` if a tenth exceed a full turn; and
    `"too_small"` under a root mean square of 0.01. A flipped sign, or a small error of scale, is not detected.

    Args:
        model: A module, which is copied, or any predictor.
        images: A loader, data set, tensor or array of faces or eyes with varied gaze. Up to 200 are sampled.
        input_fn: Converts a batch to the model's input.
        output_fn: Converts the model's output to the (N, 2) prediction.
        device: Where a module runs. The default is CUDA where it is available.
        seed: Seeds the sampling.
        progress: Whether slow sampling shows a progress bar.
    """
    predictor = resolve_gaze_predictor(model, input_fn, output_fn, device)
    with seed_rngs(seed):
        rows = draw_sample(images, predictor.binder, MAX_SAMPLES, seed, progress).split_inputs(1)
        rows = list({hash_inputs(row): row for row in rows}.values())  # duplicates are not independent evidence
        batches, order = split_batches(collate(rows), BATCH_SIZE), None
        angles = predict_pairs(predictor, batches)
        if len(rows) < MIN_SAMPLES:
            evidence = f"The mirror test needs at least {MIN_SAMPLES} distinct images."
        elif sum(tensor.ndim == 4 for tensor in rows[0].tensors()) != 1:
            evidence = f"The mirror test needs exactly one input of shape [N, C, H, W]; a sample is ({rows[0]})."
        else:
            variants = ([_isolate_image(batch, batches[0], mirror) for batch in batches] for mirror in (False, True))
            order, evidence = _infer_order(*(predict_pairs(predictor, variant) for variant in variants))
    swapped = "Pitch and yaw are swapped. Reverse them with output_fn=lambda output: output.flip(1)."
    problems: dict[Code, str] = {"swapped": swapped} if order == "yaw, pitch" else {}
    problems |= _find_scale_problem(angles)
    return GazeCheck(len(rows), order, evidence, tuple(problems.values()), tuple(problems))


def _isolate_image(batch: Inputs, reference: Inputs, mirror: bool) -> Inputs:
    """Hold every other input at its mean in `reference`: a head pose cannot be mirrored without its convention."""
    constants = iter(reference.tensors())

    def convert(tensor: Tensor) -> Tensor:
        values = next(constants)
        if tensor.ndim != 4:
            return (values.mean(0) if values.is_floating_point() else values[0]).expand(len(tensor), *values.shape[1:])
        is_channels_last = tensor.shape[3] <= 4 < tensor.shape[1]
        return tensor.flip(2 if is_channels_last else 3) if mirror else tensor

    return batch.map(convert)


def _infer_order(plain: Tensor, mirrored: Tensor) -> tuple[Order | None, str]:
    if min(plain.std(0).min(), mirrored.std(0).min()) < MIN_RADIANS:
        return None, "An output hardly varies between images. Use images with varied gaze."
    correlations = torch.corrcoef(torch.cat([plain, mirrored], 1).T).diagonal(2)
    threshold = max(MIN_CORRELATION, math.tanh(MIN_STANDARD_ERRORS / math.sqrt(len(plain) - 3)))
    # The uncentred values must agree too: in a video of a few poses, a correlation can have either sign by chance.
    is_consistent = correlations.sign() == (plain * mirrored).mean(0).sign()
    signs = (correlations.sign() * (is_consistent & (correlations.abs() >= threshold))).tolist()
    measured = "Outputs 0 and 1 correlate at {:+.2f} and {:+.2f} with those for mirrored images".format(*correlations)
    if sorted(signs) == [-1, 1]:
        return "pitch, yaw" if signs[0] == 1 else "yaw, pitch", f"{measured}, so output {signs.index(-1)} flips sign."
    return None, (
        f"{measured}, but exactly one must flip sign, in its values as well. The images may be too few or too "
        "similar, or the model may be inaccurate on them or trained on the eyes of one side only."
    )


def _find_scale_problem(angles: Tensor) -> dict[Code, str]:
    if not is_plausible_radians(angles):
        problem = f"The outputs range from {angles.min():.3g} to {angles.max():.3g}, which cannot be radians."
        return {"not_radians": f"{problem} For degrees, pass output_fn=torch.deg2rad; otherwise check the pixel scale."}
    if len(angles) < MIN_SAMPLES:
        return {}
    if constant := (angles.std(0) < 1e-6).nonzero().flatten().tolist():
        subject = "Both outputs are" if len(constant) == 2 else f"Output {constant[0]} is"
        return {"constant": f"{subject} the same for every image. Check that the trained weights were loaded."}
    if compute_rms(angles) < MIN_RADIANS:
        problem = f"The outputs stay within {angles.abs().max():.2g} of zero, which is too small for varied gaze."
        return {"too_small": f"{problem} They may have been converted from degrees twice."}
    return {}
