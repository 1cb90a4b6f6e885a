"""Checks of where a command will write, made before it does any work."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gazeadapt._files import check_output_path, check_writable
from gazeadapt.commands.options import list_checkpoints
from gazeadapt.errors import ArgumentError, OutputExistsError
from gazeadapt.hub.remote import PathLike
from gazeadapt.hub.store import read_previous_config


def list_inputs(model: PathLike, data: PathLike | int | None, options: dict[str, Any]) -> list[Path]:
    """Return every existing path that a command was given to read."""
    code_files = [str(factory).rpartition(":")[0] for factory in (model, options.get("factory", ""))]
    names = [model, data, options.get("camera"), *code_files, *list_checkpoints(options)]
    return [path for name in names if name and (path := Path(str(name)).expanduser()).exists()]


def check_output_file(output: PathLike, suffixes: Sequence[str], inputs: list[Path], overwrite: bool) -> Path:
    path = _check_not_input(output, inputs)
    if path.suffix.lower() not in suffixes:
        raise ArgumentError(f"The name of {path} must end in {' or '.join(suffixes)}.")
    check_output_path(path, overwrite)
    return path


def check_output_directory(output: PathLike, inputs: list[Path], overwrite: bool) -> Path:
    """A directory with only hidden files, such as a repository's or an unfinished run's, counts as empty."""
    path = _check_not_input(output, inputs)
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file. Give the name of a directory to save in.")
    if not overwrite and any(path.glob("[!.]*")):
        raise OutputExistsError(
            f"{path} is not empty.", "Pass another path, or overwrite=True.", arguments=["overwrite"]
        )
    read_previous_config(path)  # raises for another library's config
    check_writable(path)
    return path


def _check_not_input(output: PathLike, inputs: list[Path]) -> Path:
    path = Path(output).expanduser()
    if path.exists() and any(map(path.samefile, inputs)):
        raise ArgumentError(f"{path} is also an input of this command.", "Write to another path.")
    return path
