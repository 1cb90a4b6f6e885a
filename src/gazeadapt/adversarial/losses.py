"""The domain loss, and what the default method adds to it."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

LABEL_DIRECTIONS = 3
MAX_WEIGHT = 10.0


def reverse_gradient(latents: Tensor, strength: float) -> Tensor:
    """Return `latents` with their gradient multiplied by -`strength`, so that the encoder opposes the classifier."""
    return latents.detach() - strength * (latents - latents.detach())


def compute_domain_losses(logits: Tensor, is_target: bool) -> Tensor:
    """Return each sample's binary cross-entropy (eq. 2)."""
    return F.softplus(-logits if is_target else logits)


def compute_gradient_penalty(classifier: nn.Module, features: Tensor) -> Tensor:
    """Return each sample's squared gradient norm. The penalty damps oscillation against a steep classifier."""
    features = features.detach().requires_grad_()
    [gradient] = torch.autograd.grad(classifier(features).sum(), features, create_graph=True)
    return gradient.square().sum(1)


class ImportanceWeights(nn.Module):
    """Weights for source samples, under which their predictions are distributed as the target's are.

    The classifier can then gain nothing from the label, so the encoder has no reason to move it. Each target sample
    distributes a unit weight over the source samples, by a Gaussian kernel in the predictions' principal directions.
    """

    axes: Tensor
    target: Tensor
    log_totals: Tensor

    def __init__(self, source: Tensor, target: Tensor):
        super().__init__()
        _, singular_values, directions = torch.linalg.svd(source - source.mean(0), full_matrices=False)
        count = int((singular_values[:LABEL_DIRECTIONS] > 1e-3 * singular_values[0]).sum())
        bandwidths = 0.7 * len(source) ** (-1 / (count + 2)) * singular_values[:count] / len(source) ** 0.5
        self.register_buffer("axes", directions[:count].T / bandwidths)
        self.register_buffer("target", target @ self.axes)
        log_totals = self._compute_log_kernel(source).logsumexp(0)
        self.register_buffer("log_totals", log_totals + math.log(len(target) / len(source)))
        self.register_buffer("scale", torch.ones((), device=source.device))
        self.scale: Tensor = 1 / self(source).mean()

    def forward(self, predictions: Tensor) -> Tensor:
        ratios = (self._compute_log_kernel(predictions.reshape(len(predictions), -1)) - self.log_totals).exp().sum(1)
        return self.scale * ratios.clamp_max(MAX_WEIGHT)

    def _compute_log_kernel(self, predictions: Tensor) -> Tensor:
        return -(predictions.to(self.axes) @ self.axes)[:, None].sub(self.target).square().sum(2) / 2
