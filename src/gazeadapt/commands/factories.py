"""The user's own architecture. This is the only module that imports code, and it is given only what the user typed."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from gazeadapt._torch.modules import build_module, get_weights
from gazeadapt.errors import ArgumentError

PACKAGE = str(Path(__file__).parent.parent)


def call_factory(factory: str, seed: int, require_trained: bool = False) -> nn.Module:
    """Return the module that `module:function` or `file.py:function` builds."""
    location, _, name = factory.rpartition(":")
    if not location or not name:
        raise ArgumentError(f"A factory is written module:function or file.py:function; got {factory!r}.")
    file = Path(location).expanduser().absolute() if location.endswith(".py") else None
    if file is not None and not file.is_file():
        raise FileNotFoundError(f"There is no Python file at {file}.")
    with _extend_import_path(Path.cwd(), *([] if file is None else [file.parent])), _wrap_user_errors(factory):
        function = reduce(getattr, name.split("."), import_module(location) if file is None else _import_file(file))
        model = build_module(function, seed)  # type: ignore[arg-type]
        reseeded = get_weights(build_module(function, seed + 1) if require_trained else model)  # type: ignore[arg-type]
    # Trained weights are the same under any seed.
    if random_keys := [key for key, value in get_weights(model).items() if not _is_equal(value, reseeded[key])]:
        raise ArgumentError(
            f"{factory} returns random weights (such as {random_keys[-1]}), so the model is untrained. "
            "Give its weights with --checkpoints, or load them inside the function."
        )
    return model


def _is_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first is second or torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


def _import_file(file: Path) -> ModuleType:
    # Under its own name, a file called model.py or code.py would displace another module.
    spec = spec_from_file_location(f"_gazeadapt_factory_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _extend_import_path(*directories: Path) -> Iterator[None]:
    original = list(sys.path)
    sys.path[:0] = map(str, reversed(directories))
    try:
        yield
    finally:
        sys.path[:] = original


@contextmanager
def _wrap_user_errors(factory: str) -> Iterator[None]:
    """Summarise whatever the user's code raises. A training script may parse arguments on import, and exit."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [
            frame for frame in frames if not frame.filename.startswith((PACKAGE, "<", sys.prefix, sys.base_prefix))
        ]
        position = f" in {user_frames[-1].filename}, line {user_frames[-1].lineno}" if user_frames else ""
        reason = getattr(error, "problem", str(error))
        raise ArgumentError(
            f"{factory} failed{position}: {type(error).__name__}: {reason.rstrip('.')}. "
            "It must name a function or class that takes no arguments and returns a torch.nn.Module."
        ) from error
