"""What an enhancer does to images, and to the gaze that is read from them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gazeadapt._data.batches import Inputs
from gazeadapt._torch.enhancing import call_enhancer, find_image, replace_image
from gazeadapt._torch.outputs import OutputFn, call_model, check_finite
from gazeadapt.enhancer.normalization import Normalization

Camera = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Quality:
    """Means over images that were degraded and then enhanced. Print it to read it.

    Drift is the mean absolute difference from the estimator's prediction on the original, in the prediction's units.
    It is None where the estimator was not run.

    Attributes:
        samples: How many images were measured.
        psnr_degraded: The degraded image against the original, in dB.
        psnr_enhanced: The same after enhancing.
        drift_degraded: The drift after degrading.
        drift_enhanced: The drift after degrading and enhancing.
        drift_clean: The drift after enhancing the original.
    """

    samples: int
    psnr_degraded: float
    psnr_enhanced: float
    drift_degraded: float | None = None
    drift_enhanced: float | None = None
    drift_clean: float | None = None

    def __str__(self) -> str:
        text = (
            f"On {self.samples} degraded images, enhancing takes the PSNR from {self.psnr_degraded:.2f} to "
            f"{self.psnr_enhanced:.2f} dB."
        )
        if self.drift_clean is None:
            return text
        return (
            f"{text} It takes the gaze drift from {self.drift_degraded:.3g} to {self.drift_enhanced:.3g}, and moves "
            f"the gaze of clean images by {self.drift_clean:.3g}."
        )


def compute_psnr(images: Tensor, originals: Tensor) -> Tensor:
    """Return the PSNR of each image in 0..1, in dB; at most 100."""
    return -10 * (images - originals).square().flatten(1).mean(1).clamp_min(1e-10).log10()


def measure_quality(
    network: nn.Module,
    normalization: Normalization,
    batches: list[Inputs],
    camera: Camera,
    estimator: nn.Module | None,
    output_fn: OutputFn | None,
) -> Quality:
    rows = []
    for inputs in batches:
        original = normalization.to_unit(find_image(inputs))
        degraded = camera(original).clamp(0, 1)
        enhanced = check_finite(call_enhancer(network, degraded), inputs).clamp(0, 1)
        metrics = [compute_psnr(degraded, original), compute_psnr(enhanced, original)]
        if estimator is not None:
            images = map(normalization.from_unit, (original, degraded, enhanced, call_enhancer(network, original)))
            gaze, *others = (
                check_finite(call_model(estimator, replace_image(inputs, image), output_fn), inputs) for image in images
            )
            metrics += [(other - gaze).abs().reshape(len(gaze), -1).mean(1) for other in others]
        rows.append(torch.stack(metrics, 1))
    values = torch.cat(rows)
    return Quality(len(values), *values.mean(0).tolist())
