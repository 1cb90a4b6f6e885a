"""The library's errors, warnings and log, as plain lines that name options as they are typed."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gazeadapt.errors import GazeAdaptError

# By an error's argument, the remedy that replaces the one for the Python API.
REMEDIES = {
    "overwrite": "Write to another path, or pass --overwrite.",
    "checkpoint": "Pass the file as --checkpoints.",
    "checkpoints": "Pass a directory, or the files oldest first, as --checkpoints.",
    "device": "Pass --device cpu, or omit it.",
    "format": "Specify the data's format with --format; --format images reads no labels.",
    "model": "Name the function that builds it: --factory file.py:function.",
    "input_fn": "Check that --size and --grey are as in training, or wrap the model in your factory.",
    "output_fn": "Check --degrees and --not-gaze, or wrap the model in your factory so that it returns one tensor.",
    "label_fn": "Check the labels' columns and unit (--read).",
    "enhancer": "An enhancer needs the Python API.",
    "smallest": "Faces must be upright and near-frontal. For small ones, pass --smallest-face 40, which is the "
    "minimum; for images that are already cut out, --patches.",
}
READ_OPTIONS = ("bit_depth", "columns", "every", "images", "order", "signs", "unit")
SPLIT_OPTIONS = ("activity", "sessions", "split", "subset")
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_control_characters(text: str) -> str:
    """Names come from other people's files, and a terminal would execute their escape codes."""
    return CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def format_error(error: Exception, keywords: set[str]) -> str:
    """`keywords` names the commands' options."""
    if not isinstance(error, ValueError | TypeError | OSError | ImportError):
        return f"{type(error).__name__}: {error}\nRun the command again with --traceback to see where."
    parts = [str(error)]
    if isinstance(error, GazeAdaptError) and error.arguments:
        # An error about a file means the reader's `order` or `images`, and not the command's.
        flags = {name: f"--{name.replace('_', '-')}" for name in keywords}
        flags |= {
            name: f"--read {name}=VALUE" for name in READ_OPTIONS + SPLIT_OPTIONS if error.path or name not in flags
        }
        if error.arguments[0] in REMEDIES:
            parts = [error.problem, REMEDIES[error.arguments[0]]]
        elif hints := [flags[name] for name in error.arguments if name in flags]:
            parts.append(f"(On the command line: {', '.join(hints)}.)")
    return " ".join([*parts, *getattr(error, "__notes__", [])])


class _LineHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _print_line("warning: " * (record.levelno >= logging.WARNING) + record.getMessage())


def _print_line(line: str) -> None:
    from tqdm import tqdm

    tqdm.write(escape_control_characters(line), sys.stderr)  # above any progress bar


@contextmanager
def redirect_messages(verbose: bool) -> Iterator[None]:
    """Print warnings, and if `verbose` each step, to standard error without their source location."""
    logger, handler = logging.getLogger("gazeadapt"), _LineHandler()
    level, propagate = logger.level, logger.propagate

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        _print_line(f"warning: {message}")

    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        logger.addHandler(handler)
        logger.setLevel(logging.INFO if verbose else logging.WARNING)
        logger.propagate = False  # a user's factory may configure logging, which would print each line twice
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate
