"""What training adds to a regressor: the decoder D and the domain classifier C."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from gazeadapt.errors import BatchError

FIRST_SIDE = 7
MAX_DENSE_WEIGHTS = 2**24


class ImageDecoder(nn.Sequential):
    """Transposed convolutions that each double the size, from a grid of at most 7 x 7."""

    def __init__(self, latent: int, channels: int, height: int, width: int):
        blocks = max(1, math.ceil(math.log2(max(height, width) / FIRST_SIDE)))
        widths = [min(128, 8 * 2**level) for level in reversed(range(blocks))]
        grid = (widths[0], math.ceil(height / 2**blocks), math.ceil(width / 2**blocks))
        super().__init__(nn.Linear(latent, math.prod(grid)), nn.Unflatten(1, grid))
        for before, after in pairwise([*widths, channels]):
            self.extend([nn.LeakyReLU(0.2), nn.ConvTranspose2d(before, after, 4, 2, 1)])


def build_dense_decoder(latent: int, shape: Sequence[int]) -> nn.Module:
    value_count = math.prod(shape)
    hidden = max(1, min(256, MAX_DENSE_WEIGHTS // value_count))
    return nn.Sequential(nn.Linear(latent, hidden), nn.LeakyReLU(0.2), nn.Linear(hidden, value_count))


class Heads(nn.Module):
    """The decoder and the classifier, for latents of `latent` values and inputs of `shape` (None if none is decoded).

    Attributes:
        input_moments: The mean and standard deviation of all input values, so that inputs may have any unit.
        latent_spread: The standard deviation of the latents when the training started.
    """

    input_moments: Tensor
    latent_spread: Tensor

    def __init__(self, latent: int, shape: Sequence[int] | None):
        super().__init__()
        self.latent, self.shape = latent, None if shape is None else list(shape)
        self.decoder = None
        if shape is not None:
            self.decoder = ImageDecoder(latent, *shape) if len(shape) == 3 else build_dense_decoder(latent, shape)
        self.standardise = nn.BatchNorm1d(latent, eps=1e-2, affine=False)
        self.classifier = nn.Sequential(nn.Linear(latent, 128), nn.ReLU(), nn.Linear(128, 1), nn.Flatten(0))
        self.register_buffer("input_moments", torch.tensor([0.0, 1.0]))
        self.register_buffer("latent_spread", torch.ones(()))

    def reconstruct(self, latents: Tensor, like: Tensor) -> Tensor:
        """Return D(z), in the shape and units of `like`."""
        shape = list(like.shape[1:])
        is_image = self.shape is not None and len(shape) == len(self.shape) == 3 and shape[0] == self.shape[0]
        if self.decoder is None or not (is_image or shape == self.shape):
            raise BatchError(
                f"The decoder was built for inputs shaped {self.shape}, and these are {shape}.", "Resize or pad them."
            )
        decoded = self.decoder(latents).float()
        if is_image and decoded.shape != like.shape:
            decoded = nn.functional.interpolate(decoded, shape[1:], mode="bilinear")
        return torch.addcmul(self.input_moments[0], self.input_moments[1], decoded.reshape(like.shape))

    def prepare_features(self, latents: Tensor, standardised: bool) -> Tensor:
        features: Tensor = self.standardise(latents / self.latent_spread) if standardised else latents
        return features
