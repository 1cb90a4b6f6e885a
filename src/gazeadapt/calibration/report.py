"""The summary of a calibration."""

from dataclasses import dataclass

KINDS = {
    "none": "the samples support no correction, so the predictions are unchanged",
    "offset": "an offset",
    "scale": "a scale and an offset for each column",
    "linear": "a linear map of the predictions",
    "linear with features": "a linear map of the predictions and the features",
    "linear with activations": "a linear map of the predictions and the model's activations",
}


@dataclass(frozen=True)
class CalibrationReport:
    """What was fitted, and how well. Print it to read it. It holds no sample and no label.

    Attributes:
        kind: The most probable of the maps that were averaged: `"offset"`, `"scale"`, `"linear"`,
            `"linear with features"` or `"linear with activations"`. `"none"` if the predictions are unchanged.
        same_units: Whether the labels were taken to be in the predictions' units.
        samples: The number of samples that the map was fitted to.
        points: The number of different labels among them.
        missing: The number of further samples that had a NaN or an infinite value.
        bad: The number of further samples that were outliers.
        errors: The mean distance from the label, in the labels' units. Under `kind`, that of the calibration at
            held-out points; in the same units, also that of the uncalibrated predictions, under `"none"`.
        correction: In the same units, the mean distance by which the calibration moves the samples' predictions.
    """

    kind: str
    same_units: bool
    samples: int
    points: int
    missing: int
    bad: int
    errors: dict[str, float]
    correction: float | None = None

    def __str__(self) -> str:
        lines = [
            f"Calibration on {self.samples} samples at {self.points} point{'s' * (self.points != 1)}: "
            f"{KINDS[self.kind]}.",
            f"- Mean error at held-out points, in the labels' units: {self.errors[self.kind]:.3g}.",
        ]
        if self.correction:
            lines.append(f"- Mean error before: {self.errors['none']:.3g}. Mean correction: {self.correction:.3g}.")
        if not self.same_units:
            lines.append("- The labels have other units or axes than the model's output. Predictions now have theirs.")
        if self.missing:
            lines.append(f"- Skipped for a NaN or an infinite value: {self.missing}.")
        if self.bad:
            lines.append(f"- Removed as outliers: {self.bad}.")
        return "\n".join(lines)
