"""The source profile: aggregate statistics of a network's inputs and activations on its training data."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from gazeadapt._files import write_bytes_atomically
from gazeadapt._torch.averaging import RELATED_COSINE
from gazeadapt._torch.sites import list_candidate_layers
from gazeadapt._torch.tensors import Tensors, add_prefix, copy_to_cpu, select_by_prefix
from gazeadapt.errors import ArgumentError, FileFormatError, OutputExistsError

FORMAT_VERSION = 3
_RECORD_AGAIN = "Record it again with profile_source."


@dataclass(frozen=True, eq=False)
class Profile:
    """Aggregate statistics of one network on its source data, from `profile_source`. It holds no sample or label.

    Attributes:
        moments: For each layer's name, its channel means and variances as (2, channels).
        fingerprint: A few of the network's weights, to tell it from another run of the same architecture.
        factors: For each early layer, the leading principal axes along which samples' moments vary, scaled by their
            standard deviations, as (rank, 2 * channels). Profiles from before format 3 have none.
        residuals: For each early layer, the mean variance that its factor omits.
        spreads: For each last linear layer of an image or signal network, the standard deviations of its outputs.
    """

    moments: dict[str, Tensor]
    fingerprint: Tensor
    factors: dict[str, Tensor] = field(default_factory=dict)
    residuals: dict[str, Tensor] = field(default_factory=dict)
    spreads: dict[str, Tensor] = field(default_factory=dict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, to keep beside a checkpoint of your own. It replaces only an earlier profile."""
        if (path := Path(path).expanduser()).is_file():
            try:
                self.load(path)
            except FileFormatError:
                problem = f"{path} exists, and is not a profile."
                raise OutputExistsError(problem, "Choose another name.", path=path) from None
        write_bytes_atomically(path, save(copy_to_cpu(self.tensors())), overwrite=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that `save` wrote, in this or an earlier release."""
        if not (path := Path(path).expanduser()).is_file():
            raise FileNotFoundError(f"There is no profile file at {path}.")
        try:
            return cls.from_tensors(load_file(path))
        except (SafetensorError, KeyError) as error:
            raise FileFormatError(f"{path} is truncated or is not a profile.", _RECORD_AGAIN, path=path) from error

    def tensors(self) -> Tensors:
        """Return the entries of the saved file."""
        tensors = add_prefix(self.moments, "moments.") | {"fingerprint": self.fingerprint}
        if self.factors:
            tensors |= add_prefix(self.factors, "factors.") | add_prefix(self.residuals, "residuals.")
            tensors |= add_prefix(self.spreads, "spreads.")
            tensors["format_version"] = torch.tensor(FORMAT_VERSION)
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        """Rebuild a profile from what `tensors` returned."""
        if (version := tensors.get("format_version", torch.tensor(1)).sum().item()) not in (1, FORMAT_VERSION):
            problem = f"The profile has format version {version}, and this release reads up to {FORMAT_VERSION}."
            raise FileFormatError(problem, "Upgrade gazeadapt.")
        moments, *groups = (
            select_by_prefix(tensors, key) for key in ("moments.", "factors.", "residuals.", "spreads.")
        )
        profile = cls(moments, tensors["fingerprint"], *groups)
        if not profile._is_consistent():
            raise FileFormatError("The profile's statistics are misshapen, negative or not finite.", _RECORD_AGAIN)
        return profile

    def _is_consistent(self) -> bool:
        return (
            all(tensor.isfinite().all() for tensor in self.tensors().values())
            and all(pair.shape[:-1] == (2,) and (pair[1] >= 0).all() for pair in self.moments.values())
            and self.factors.keys() == self.residuals.keys() <= self.moments.keys()
            and all(factor.shape[1:] == (self.moments[name].numel(),) for name, factor in self.factors.items())
            and all(residual.ndim == 0 and residual >= 0 for residual in self.residuals.values())
            and all(name in self.moments and std.ndim == 1 and (std >= 0).all() for name, std in self.spreads.items())
        )

    def __repr__(self) -> str:
        return f"Profile({len(self.moments)} layers)"


def compute_fingerprint(model: nn.Module) -> Tensor:
    matrices = [weight.detach().flatten() for weight in model.parameters() if weight.ndim > 1][-8:]
    return torch.cat([torch.zeros(1), *(flat[:: max(1, len(flat) // 32)].real.float().cpu() for flat in matrices)])


def check_profile(profile: Profile, models: Iterable[nn.Module]) -> None:
    """Reject a profile that was recorded on another network."""
    if not isinstance(profile, Profile):
        raise TypeError(f"profile must come from profile_source or Profile.load; got {type(profile).__name__}.")
    for model in models:
        actual = compute_fingerprint(model)
        if (
            not set(profile.moments) <= set(list_candidate_layers(model))
            or actual.shape != profile.fingerprint.shape
            or actual @ profile.fingerprint < RELATED_COSINE * actual.norm() * profile.fingerprint.norm()
        ):
            raise ArgumentError(
                f"The profile was recorded on another architecture or training run than this {type(model).__name__}.",
                "Record it with profile_source(model, source_loader) on this one.",
                arguments=["profile"],
            )
