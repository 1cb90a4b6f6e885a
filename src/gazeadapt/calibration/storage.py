"""A calibration's own file, and the fingerprint that ties it to a model's weights.

The file is in safetensors format. Its metadata has one entry, `METADATA_KEY`: a JSON object with `format_version`,
`checksum` and `calibration`, the configuration.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from gazeadapt._files import write_bytes_atomically
from gazeadapt._torch.tensors import Tensors, copy_to_cpu
from gazeadapt.errors import FileFormatError, OutputExistsError

FORMAT_VERSION = 3
METADATA_KEY = "gazeadapt.calibration"
FINGERPRINT_TOLERANCE = 2e-5  # relative; above the rounding that differs between devices


def write_calibration(path: Path, config: dict[str, Any], tensors: Tensors) -> None:
    """Write the file atomically. Only an earlier calibration is replaced."""
    if exists := path.is_file():
        try:
            _read_file(path)
        except FileFormatError as error:
            raise OutputExistsError(
                f"{path} exists and is not a calibration.", "Choose another path, or delete it.", path=path
            ) from error
    tensors = copy_to_cpu(tensors)
    header = {"format_version": FORMAT_VERSION, "checksum": _compute_checksum(config, tensors), "calibration": config}
    write_bytes_atomically(path, save(tensors, {METADATA_KEY: json.dumps(header)}), overwrite=exists)


def read_calibration(path: Path) -> tuple[dict[str, Any], Tensors]:
    header, tensors = _read_file(path)
    if (version := header.get("format_version")) != FORMAT_VERSION:
        raise FileFormatError(
            f"{path} has format version {version!r}; expected {FORMAT_VERSION}.", "Upgrade gazeadapt.", path=path
        )
    if header.get("checksum") != _compute_checksum(header.get("calibration"), tensors):
        raise FileFormatError(f"{path} is corrupt: it fails its checksum.", "Copy it again.", path=path)
    return header["calibration"], tensors


@torch.no_grad()
def compute_fingerprint(*modules: nn.Module | None) -> Tensor:
    """Return (T, 2): a projection and a norm of each of the modules' T floating-point tensors.

    Unlike a hash, it can be compared with a tolerance: averaging checkpoints rounds differently on each device.
    """
    rows = [torch.zeros(2)]
    for module in modules:
        for tensor in module.state_dict().values() if module is not None else ():
            if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel():
                values = torch.atleast_1d(tensor).float()[..., None]
                dimensions = tuple(range(1, values.ndim))
                summary = values.sum(dimensions) + 2 * torch.linalg.vector_norm(values, dim=dimensions)
                summary = summary.nan_to_num(0, 0, 0).cpu()
                rows.append(torch.stack([summary @ torch.arange(len(summary)).to(summary).cos(), summary.norm()]))
    return torch.stack(rows)


def fingerprints_match(expected: Tensor, actual: Tensor) -> bool:
    expected = expected.to(actual)
    return expected.shape == actual.shape and bool(
        ((expected - actual).abs() <= FINGERPRINT_TOLERANCE * expected[:, 1:]).all()
    )


def _read_file(path: Path) -> tuple[dict[str, Any], Tensors]:
    remedy = "Pass a file that calibration.save wrote."
    if path.exists() and not path.is_file():
        raise FileFormatError(f"{path} is not a regular file.", remedy, path=path)
    try:
        with safe_open(path, "pt") as file:
            header = dict(json.loads((file.metadata() or {})[METADATA_KEY]))
            return header, {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise FileFormatError(f"{path} is not a calibration, or is truncated.", remedy, path=path) from error


def _compute_checksum(config: Any, tensors: Tensors) -> str:
    digest = hashlib.sha256(json.dumps(config).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
