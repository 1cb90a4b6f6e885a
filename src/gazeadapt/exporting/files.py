"""export: writes a file, and keeps it only if its outputs match PyTorch's."""

import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gazeadapt._data.batches import Inputs
from gazeadapt._data.columns import describe_value
from gazeadapt._extras import import_extra
from gazeadapt._files import check_output_path, write_atomically
from gazeadapt._torch.outputs import check_finite
from gazeadapt._torch.rng import isolate_torch_state
from gazeadapt.errors import ArgumentError, ModelError
from gazeadapt.exporting.formats import ONNX_MODULES, WRITERS
from gazeadapt.exporting.graph import (
    FlatModule,
    list_input_names,
    read_example,
    repeat_rows,
    resolve_pipeline,
    trace_program,
)

CHECKED_BATCH_SIZES = (1, 5)
RELATIVE_TOLERANCE = 1e-3  # of the largest output: runtimes sum in different orders, and equalisation rounds to 8 bits
ROUNDING_FACTOR, PERTURBATION_COUNT = 8, 4


@dataclass(frozen=True)
class Exported:
    """What `export` wrote. It prints as one line.

    Attributes:
        path: The file.
        inputs: Each input's name, with its type and shape, in the order in which the file takes them.
        output: The prediction's type and shape.
        difference: The largest difference between the file's outputs and PyTorch's, in the prediction's units.
    """

    path: Path
    inputs: dict[str, str]
    output: str
    difference: float

    def __str__(self) -> str:
        inputs = ", ".join(f"{name}: {kind}" for name, kind in self.inputs.items())
        return f"{self.path} takes {inputs} and gives {self.output}, within {self.difference:.1e} of PyTorch."


def export(model: Any, path: str | os.PathLike[str], example: Any, *, overwrite: bool = False) -> Exported:
    """Write a model as ONNX or for `torch.export.load`, for any batch size, and check it against PyTorch.

    A `Preprocessing`, enhancer, `output_fn` and calibration are included. Any other `input_fn` is not: the file takes
    what it returns. Nothing of the example is stored but its shapes and types.

    Args:
        model: Any single model that `evaluate` takes, or an object with a `.pipeline` module. It is not modified.
        path: The file, ending in `.onnx` or `.pt2`.
        example: A batch of one sample or more, in any form that `predict` takes; or a loader, for its first batch.
        overwrite: Whether an existing file may be replaced.

    Raises:
        ValueError: If the model cannot be exported, or the file's outputs are not PyTorch's. No file is written.
    """
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    if suffix not in WRITERS:
        raise ArgumentError(f"The file's suffix selects the format, and must be .onnx or .pt2; got {path.name!r}.")
    check_output_path(path, overwrite)
    for module in ONNX_MODULES if suffix == ".onnx" else ():
        import_extra(module, "onnx")
    pipeline, binder = resolve_pipeline(model)

    with isolate_torch_state(0, torch.device("cpu")):
        inputs = read_example(example, pipeline, binder)
        names, layout = list_input_names(inputs, binder), inputs.take([])
        batches = [repeat_rows(inputs, count) for count in dict.fromkeys([len(inputs), *CHECKED_BATCH_SIZES])]
        reference = FlatModule(pipeline, binder, layout)
        expected = [check_finite(reference(*batch), Inputs(batch, {})) for batch in batches]
        tolerance = _compute_tolerance(reference, inputs, expected[0])
        with write_atomically(path, overwrite) as staged:
            with _suppress_output(), _wrap_exporter_errors(type(model).__name__, suffix):
                # Another clone, because a model may keep state from its last call.
                run = WRITERS[suffix](trace_program(FlatModule(pipeline, binder, layout), inputs), names, staged)
                actual = [run(*batch) for batch in batches]
            difference = max(map(partial(_check_difference, tolerance), actual, expected))
    described = dict(zip(names, map(_describe_tensor, batches[0]), strict=True))
    return Exported(path, described, _describe_tensor(expected[0]), difference)


def _compute_tolerance(reference: FlatModule, inputs: Inputs, expected: Tensor) -> float:
    """In half precision, rounding depends on the activations' scale, which an output near zero does not show."""
    epsilon = max((torch.finfo(x.dtype).eps for x in reference.parameters() if x.is_floating_point()), default=0)
    tolerance = max(RELATIVE_TOLERANCE, ROUNDING_FACTOR * epsilon) * float(expected.abs().max()) + 1e-7
    if epsilon < torch.finfo(torch.float16).eps or not torch.equal(reference(*inputs.tensors()), expected):
        return tolerance
    perturbed = (
        inputs.map(lambda x: x * (1 + epsilon * torch.randn_like(x)) if x.is_floating_point() else x)
        for _ in range(PERTURBATION_COUNT)
    )
    noise = max(float((reference(*batch.tensors()) - expected).abs().max()) for batch in perturbed)
    return max(tolerance, ROUNDING_FACTOR * noise)


def _check_difference(tolerance: float, actual: Tensor, expected: Tensor) -> float:
    difference = float((actual - expected).abs().max()) if actual.shape == expected.shape else torch.inf
    if not difference <= tolerance:
        raise ModelError(
            f"For a batch of {len(expected)}, the exported model gives {describe_value(actual)} and PyTorch "
            f"{describe_value(expected)}, up to {difference:.3g} apart where {tolerance:.3g} is allowed.",
            "No file was written. Check that forward draws no random numbers and keeps no state between calls.",
        )
    return difference


def _describe_tensor(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} [{', '.join(['batch', *map(str, tensor.shape[1:])])}]"


@contextmanager
def _suppress_output() -> Iterator[None]:
    """The exporters log, warn and print about their internals."""
    level = logging.root.manager.disable
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        logging.disable()
        try:
            yield
        finally:
            logging.disable(level)


@contextmanager
def _wrap_exporter_errors(name: str, suffix: str) -> Iterator[None]:
    """Turn the exporters' many kinds of error, each pages long, into one that gives the cause."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0][:300]
        other = " A .pt2 file takes more operators and types than ONNX." if suffix == ".onnx" else ""
        raise ModelError(
            f"This {name} cannot be exported as {suffix}: {type(cause).__name__}: {reason}\n"
            "Its forward and output_fn must stay in torch and hold for any batch size: no `if` on a tensor's values, "
            f"no .numpy(), and x.shape[0] instead of len(x).{other}"
        ) from error
