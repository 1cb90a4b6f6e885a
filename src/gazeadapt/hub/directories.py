"""Selects and orders checkpoints, and loads their weights for a model."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gazeadapt._torch.tensors import Tensors
from gazeadapt.errors import ArgumentError, FileFormatError
from gazeadapt.hub.checkpoint_io import read_checkpoint
from gazeadapt.hub.keys import match_weights
from gazeadapt.hub.remote import PathLike
from gazeadapt.hub.store import CONFIG, WEIGHTS

logger = logging.getLogger(__name__)

Checkpoint = PathLike | Mapping[str, Any]

SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".pkl", ".tar")
TRAINER_FILES = ("model.safetensors", "pytorch_model.bin")
NOT_WEIGHTS = re.compile(r"(optim(i[sz]er)?|scheduler|scaler|rng_state|training_args)(?![a-z])")
ALIAS = re.compile(r"(?<![a-z])(best|last|latest|final)(?![a-z])")
UNTRAINED = re.compile(r"(?<![a-z])(init|initial|untrained|random|pretrained|imagenet)(?![a-z])")
COUNTER = re.compile(r"(?:epoch|step|iter(?:ation)?|(?<![a-z])ep)s?[=_\- ]?(\d+)")
FRACTION = r"\d+\.\d+(?:e-?\d+)?"
# Cosine similarities of weights: independent initialisations have about 0, and consecutive epochs almost 1.
UNRELATED_COSINE, RELATED_COSINE = 0.3, 0.9
REMEDY = "Pass a list of the files to use, oldest first."


def load_checkpoints(
    model: nn.Module, checkpoints: Checkpoint | Iterable[Checkpoint], last: int | None = None
) -> Iterator[Tensors]:
    """Yield the weights for `model` from the `last` checkpoints of a directory, or of files and state dicts."""
    if isinstance(checkpoints, str | os.PathLike) and (directory := Path(checkpoints).expanduser()).is_dir():
        yield from _load_directory(model, directory, last)
        return
    sources = [checkpoints] if isinstance(checkpoints, str | os.PathLike | Mapping) else list(checkpoints)
    if not sources:
        raise ArgumentError("The list of checkpoints is empty.", arguments=["checkpoints"])
    for index, source in list(enumerate(sources))[-(last or 0) :]:
        is_path = isinstance(source, str | os.PathLike)
        yield _load_file(model, source) if is_path else match_weights(model, source, f"Checkpoint {index}")


def _load_file(model: nn.Module, path: Any) -> Tensors:
    return match_weights(model, read_checkpoint(Path(path).expanduser()), str(path))


def _find_series(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the directory's checkpoints, oldest first, and the aliases beside them, such as best.pt."""
    names = {path: str(path.relative_to(directory).with_suffix("")).lower() for path in _list_files(directory)}
    series = sorted(_select_series(names, directory), key=lambda path: _get_sort_key(names[path]))
    if excluded := sorted(names.keys() - series):
        listing = ", ".join(path.name for path in excluded)
        logger.warning("Files in %s that are not in its numbered series are skipped: %s", directory, listing)
    return series, [path for path in excluded if ALIAS.search(names[path])]


def _load_directory(model: nn.Module, directory: Path, last: int | None) -> Iterator[Tensors]:
    series, aliases = _find_series(directory)
    selected, signatures = series[-(last or 0) :], {}
    for path in (series if len(series) > 1 else aliases + series)[-3 : -len(selected)]:  # an outlier shows among three
        with suppress(FileFormatError):
            signatures[path] = _compute_signature(_load_file(model, path))
    for path in selected:
        weights = _load_file(model, path)
        signatures[path] = _compute_signature(weights)
        yield weights
    _check_one_run(signatures, len(selected))


def _list_files(directory: Path) -> list[Path]:
    visible = [path for path in directory.iterdir() if path.name[0] != "." and not NOT_WEIGHTS.match(path.name.lower())]
    # Hugging Face's Trainer writes one subdirectory for each checkpoint.
    nested = [path / name for path in visible if path.name.startswith("checkpoint-") for name in TRAINER_FILES]
    files = [path for path in nested if path.is_file()]
    files = files or [path for path in visible if path.is_file() and path.suffix.lower() in SUFFIXES]
    if not files:
        raise FileNotFoundError(
            f"{directory} holds no checkpoint: no file name ends in {', '.join(SUFFIXES)}. Subdirectories are not "
            "searched; Lightning's files are in version_*/checkpoints."
        )
    if (directory / CONFIG).is_file() and any(WEIGHTS.fullmatch(path.name) for path in files):
        raise FileFormatError(f"{directory} is a saved gazeadapt model.", "Open it with from_pretrained.")
    return files


def _select_series(names: dict[Path, str], directory: Path) -> list[Path]:
    """Return the files whose names differ only in their numbers, if exactly one such group is a training run."""
    groups: dict[str, list[Path]] = {}
    for path, name in names.items():
        groups.setdefault(re.sub(rf"-?{FRACTION}|\d+", "#", name), []).append(path)
    trained = [pattern for pattern in groups if not UNTRAINED.search(pattern)]
    candidates = [groups[pattern] for pattern in [name for name in trained if not ALIAS.search(name)] or trained]
    # Beside other files, a single file must count epochs or steps: the 18 of resnet18.pt does not number a series.
    numbered = [group for group in candidates if len(group) > 1]
    numbered = numbered or [group for group in candidates if len(candidates) == 1 and COUNTER.search(names[group[0]])]
    if len(groups) > 1 and len(numbered) != 1:
        examples = sorted(group[0].name for group in groups.values())[:5]
        problem = f"{directory} holds several kinds of checkpoint, such as {examples}."
        raise ArgumentError(problem, REMEDY, arguments=["checkpoints"], path=directory)
    return numbered[0] if numbered else list(names)


def _get_sort_key(name: str) -> tuple[int, list[int], list[int | str]]:
    """Order by epoch or step, since a loss may precede it in the name; then by integers; then as text."""
    counter = COUNTER.search(name)
    integers = [int(digits) for digits in re.findall(r"\d+", re.sub(FRACTION, "", name))]
    parts = [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]
    return int(counter[1]) if counter else -1, integers, parts


def _compute_signature(weights: Tensors) -> Tensor:
    """Return a unit vector of samples of the weight matrices, in which each sample counts about equally."""
    matrices = [value for value in weights.values() if value.ndim > 1 and value.is_floating_point()]
    samples = [value.flatten()[:: value.numel() // 256 + 1].float().cpu() for value in matrices if not value.is_sparse]
    signature = torch.cat([torch.zeros(1), *(sample / (sample.abs().mean() + 1e-12) for sample in samples)])
    return signature.div(signature.norm())  # NaN without weights, which is neither related nor unrelated


def _check_one_run(signatures: dict[Path, Tensor], selected_count: int) -> None:
    """Raise if some files are of one run and a selected one is not. Members that are all independent are valid."""
    paths, matrix = list(signatures), torch.stack(list(signatures.values()))
    cosines = (matrix @ matrix.T).fill_diagonal_(0)
    has_relative = (cosines > RELATED_COSINE).any(1)
    for index in range(len(paths) - selected_count, len(paths)):
        is_outlier = has_relative.any() and cosines[index].max() < UNRELATED_COSINE
        starts_run = index > len(paths) - selected_count and cosines[index - 1, index] < UNRELATED_COSINE
        if is_outlier or (starts_run and has_relative[index - 1 : index + 1].all()):
            problem = f"The weights of {paths[index]} are unrelated to the adjacent files', as from another run."
            raise ArgumentError(problem, REMEDY, arguments=["checkpoints"], path=paths[index])
