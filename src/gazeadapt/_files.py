"""Atomic writes and file locks."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from gazeadapt.errors import OutputExistsError

STAGING_PREFIX = ".saving-"


def check_output_path(path: Path, overwrite: bool) -> None:
    """Raise if `write_atomically` would. Call it before the work that produces the content."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory. Pass the path of a file.")
    if os.path.lexists(path) and not overwrite:
        raise OutputExistsError(
            f"{path} exists already.", "Pass another path, or overwrite=True.", arguments=["overwrite"], path=path
        )
    check_writable(path.parent)


def check_writable(directory: Path) -> None:
    """Raise if `directory` can neither be written to nor created."""
    ancestor = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    try:
        TemporaryDirectory(prefix=STAGING_PREFIX, dir=ancestor).cleanup()
    except OSError as error:
        raise type(error)(f"{ancestor} is not writable ({error.strerror}). Pass another path.") from error


@contextmanager
def write_atomically(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block raises no exception."""
    check_output_path(path, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(prefix=STAGING_PREFIX, dir=path.parent) as staging_directory:
            staged = Path(staging_directory, f"file{path.suffix.lower()}")
            yield staged
            check_output_path(path, overwrite)  # another process may have created it meanwhile
            replace_atomically(staged, path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(f"No disk space for {path} ({error.strerror}). Free some, or pass another path.") from error


def write_bytes_atomically(path: Path, content: bytes, overwrite: bool) -> None:
    with write_atomically(path, overwrite) as staged:
        staged.write_bytes(content)


def replace_atomically(staged: Path, destination: Path) -> None:
    """Flush `staged` to disk, and rename it to `destination`."""
    with staged.open("rb+") as file:
        os.fsync(file.fileno())
    staged.replace(destination)


def create_lock(path: Path, timeout: float = -1) -> FileLock:
    """Return a context manager that excludes other threads and processes from `path`, by `.<name>.lock` beside it.

    Entering it creates the directory, and raises `TimeoutError` after `timeout` seconds (-1 waits indefinitely). The
    operating system releases the lock of a process that dies.
    """
    return FileLock(path.with_name(f".{path.name}.lock"), timeout)
