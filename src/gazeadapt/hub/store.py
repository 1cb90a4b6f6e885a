"""The saved format: config.json, one safetensors file that it names, and a model card.

The weights file is named after its checksum, so a new one never overwrites the previous one. Replacing config.json,
which is atomic, switches from one saved model to the next.
"""

import hashlib
import json
import logging
import re
from collections.abc import Container
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from safetensors.torch import load_file

from gazeadapt._files import STAGING_PREFIX, create_lock, replace_atomically, write_bytes_atomically
from gazeadapt._torch.tensors import Tensors, write_tensors
from gazeadapt._version import __version__
from gazeadapt.errors import FileFormatError, OutputExistsError
from gazeadapt.hub.card import is_card_replaceable

logger = logging.getLogger(__name__)

PLAIN_FORMAT, CALIBRATED_FORMAT, EXTENDED_FORMAT = FORMATS = (1, 2, 3)
CONFIG, CARD = "config.json", "README.md"
WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")
MAX_CONFIG_BYTES = 64 * 2**20

Config = dict[str, Any]


def write_model(
    directory: Path, config: Config, tensors: Tensors, card: str, overwrite: bool, own_configs: Container[str] = ()
) -> Config:
    """Save into `directory`, and return the config as written.

    The previous model is deleted if `overwrite` is set or its `hash_config` is in `own_configs`. Otherwise its config
    is kept under a name with that hash, also if only the config differs.
    """
    read_previous_config(directory, None if overwrite else config)  # before anything is written
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=STAGING_PREFIX, dir=directory) as staging_directory:
        staged = Path(staging_directory, "weights")
        write_tensors(tensors, staged)
        name = f"weights-{_compute_checksum(staged)}.safetensors"
        header = {"library": "gazeadapt", "format_version": PLAIN_FORMAT, "version": __version__, "weights": name}
        text = json.dumps(header | config, indent=2, default=np.generic.item)  # settings may be NumPy scalars
        config = dict(json.loads(text))
        with create_lock(directory / CONFIG):
            previous = read_previous_config(directory, None if overwrite else config) or config
            replace_atomically(staged, directory / name)
            if not (overwrite or hash_config(previous) in own_configs or hash_config(previous) == hash_config(config)):
                _back_up_config(directory, previous)
            write_bytes_atomically(directory / CONFIG, f"{text}\n".encode(), overwrite=True)
            _get_backup_path(directory, config).unlink(missing_ok=True)
            if is_card_replaceable(directory / CARD):
                write_bytes_atomically(directory / CARD, card.encode(), overwrite=True)
            if not any(previous["weights"].encode() in path.read_bytes() for path in directory.glob("config*.json")):
                (directory / previous["weights"]).unlink(missing_ok=True)
    return config


def hash_config(config: Config) -> str:
    """Return the identity of a saved model. The config names its weights by their checksum."""
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:16]


def read_previous_config(directory: Path, successor: Config | None = None) -> Config | None:
    """Return the config in `directory`, if any. Raise if it is foreign, or of another architecture than `successor`."""
    if not (directory / CONFIG).exists():
        return None
    try:
        previous = read_config(directory / CONFIG)
    except FileFormatError as error:
        raise OutputExistsError(
            f"Saving would replace {CONFIG}. {error.problem}", "Save to another directory.", path=directory
        ) from error
    if successor and _describe_architecture(previous) != _describe_architecture(successor):
        raise OutputExistsError(
            f"{directory} holds a {_describe_architecture(previous)}, not a {_describe_architecture(successor)}.",
            "Save to another directory, or pass overwrite=True to delete it.",
            arguments=["overwrite"],
            path=directory,
        )
    return previous


def _describe_architecture(config: Config) -> str:
    reference = config.get("reference")
    architecture = reference.get("name") if isinstance(reference, dict) else config.get("architecture")
    return f"{config.get('class')} of {architecture}"


def _get_backup_path(directory: Path, config: Config) -> Path:
    return directory / f"config-{hash_config(config)}.json"


def _back_up_config(directory: Path, config: Config) -> None:
    backup = _get_backup_path(directory, config)
    write_bytes_atomically(backup, (directory / CONFIG).read_bytes(), overwrite=True)
    logger.warning("%s held another model, which is kept: from_pretrained opens it by the path %s", directory, backup)


def read_model(config_path: Path) -> tuple[Config, Tensors]:
    """Return the config and the verified weights. This takes no lock, so it works in a read-only directory."""
    while True:
        before, config = config_path.stat(), read_config(config_path)
        try:
            return config, _read_weights(config_path.with_name(config["weights"]))
        except (OSError, RuntimeError):
            after = config_path.stat()
            if (before.st_ino, before.st_mtime_ns) == (after.st_ino, after.st_mtime_ns):
                raise  # otherwise a concurrent save has replaced the model


def _read_weights(path: Path) -> Tensors:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}. Copy the whole directory of the saved model.")
    if path.name != f"weights-{_compute_checksum(path)}.safetensors":
        raise FileFormatError(
            f"{path} is truncated or corrupt: it fails its checksum.",
            "Copy it again, or for a Hub id pass force_download=True.",
            path=path,
        )
    return load_file(path)


def read_config(path: Path) -> Config:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise FileFormatError(f"{path} is over {MAX_CONFIG_BYTES >> 20} MB, the limit for a config.", path=path)
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"{path} is truncated or is not JSON ({error}).", "Copy it again.", path=path) from error
    if not isinstance(config, dict) or config.get("library") != "gazeadapt":
        remedy = "Other libraries' weights load with CheckpointEnsemble.from_checkpoints."
        raise FileFormatError(f"{path} was not saved by gazeadapt.", remedy, path=path)
    if (version := config.get("format_version")) not in FORMATS:
        problem = f"{path} has format version {version!r}, and gazeadapt {__version__} reads up to {FORMATS[-1]}"
        raise FileFormatError(f"{problem}. Upgrade gazeadapt.", path=path)
    if not WEIGHTS.fullmatch(str(config.get("weights"))):
        raise FileFormatError(f"{path} is corrupt: {config.get('weights')!r} is not a weights file name.", path=path)
    return config


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
