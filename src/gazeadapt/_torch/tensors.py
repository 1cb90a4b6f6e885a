"""Mappings of named tensors: prefixes, CPU copies and safetensors files."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

Tensors = dict[str, Tensor]


def select_by_prefix(tensors: Tensors, prefix: str) -> Tensors:
    """Return the tensors whose names start with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def add_prefix(tensors: Tensors, prefix: str) -> Tensors:
    return {prefix + name: value for name, value in tensors.items()}


def copy_to_cpu(tensors: Tensors) -> Tensors:
    """Return contiguous copies that share no memory, also where the originals are tied."""
    return {name: value.detach().to("cpu", copy=True).contiguous() for name, value in tensors.items()}


def write_tensors(tensors: Tensors, path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file. To make that atomic, pass the path that `write_atomically` yields."""
    path.touch()
    mode = path.stat().st_mode  # safetensors ignores the umask
    try:
        save_file(copy_to_cpu(tensors), path, metadata)
    except SafetensorError as error:
        raise OSError(f"The weights could not be written to {path}: {error}") from error
    path.chmod(mode)
