"""The state file of a run, and the check that a call continues the same run."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gazeadapt._data.batches import Batch
from gazeadapt._files import create_lock, write_atomically
from gazeadapt._torch.tensors import Tensors, write_tensors
from gazeadapt.errors import FileFormatError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2  # format 1 has no checksums
LOCK_TIMEOUT = 10  # in seconds; the loader workers of a killed run hold its lock for up to 5
CHECKSUM_TOLERANCE = 1e-4  # above another machine's rounding
NORM_TOLERANCE = 0.25  # on the logarithm of the norm, for data that varies between reads
State = tuple[dict[str, Any], Tensors]  # counters and tensors
Checksums = dict[str, list[float]]


def compute_checksum(tensors: Iterable[Tensor]) -> list[float]:
    """Return two random projections and the mean logarithm of the norms. Unlike a hash, they tolerate rounding."""
    rng, rows = np.random.default_rng(0), []
    for tensor in tensors:
        values = tensor.detach().cpu().flatten()
        values = (torch.view_as_real(values).flatten() if values.is_complex() else values).double().nan_to_num(0, 0, 0)
        log_norm = math.log(norm := float(values.norm()) or 1)
        # A changed scale must show in the projections too, as the mean over many tensors would hide it.
        values = torch.cat([values / norm, values.new_tensor([log_norm])])
        rows.append([*(float(torch.from_numpy(rng.random(len(values)) - 0.5) @ values) for _ in range(2)), log_norm])
    first, second, log_norms = np.sum(rows or [[0.0] * 3], 0).tolist()
    return [first, second, log_norms / max(1, len(rows))]


def compute_data_checksums(
    name: str, batches: Iterable[Batch], probe_output_fn: Callable[[Batch], list[Tensor]] | None
) -> Checksums:
    labels, first_batches = list[Tensor](), list[Batch]()

    def iterate_inputs() -> Iterator[Tensor]:
        for batch in batches:
            labels.extend([] if batch.label is None else [batch.label.clone()])
            if not first_batches and len(batch):
                first_batches.append(batch.take([0, 0]))
            yield from batch.inputs.tensors()

    checksums = {f"{name} inputs": compute_checksum(iterate_inputs()), f"{name} labels": compute_checksum(labels)}
    if probe_output_fn and first_batches and (outputs := probe_output_fn(first_batches[0])):
        checksums["output_fn results"] = compute_checksum(outputs)
    return checksums


class StateFile:
    """One safetensors file, whose header holds the counters and what identifies the run.

    Attributes:
        settings: JSON values that must be equal for a run to resume.
        checksums: Of its data and starting weights.
    """

    def __init__(self, path: Path, settings: dict[str, Any], checksums: Checksums):
        self.path, self.settings, self.checksums = path, settings, checksums

    @contextmanager
    def lock(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                stack.enter_context(create_lock(self.path, LOCK_TIMEOUT))
            except TimeoutError:
                raise TimeoutError(f"Another run is using {self.path}. Wait for it, or pass another folder.") from None
            yield

    def write(self, state: State) -> None:
        counters, tensors = state
        run = self.settings | {"format_version": FORMAT_VERSION, "checksums": self.checksums}
        with write_atomically(self.path, overwrite=True) as staged:
            write_tensors(tensors, staged, {"gazeadapt": json.dumps({"run": run, "counters": counters})})

    def read(self, reread_data: Callable[[], Checksums], force: bool) -> State:
        """Return the state, if it belongs to this run. `force` accepts other checksums."""
        try:
            with safe_open(self.path, "pt") as file:
                header = json.loads(file.metadata()["gazeadapt"])
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            run, counters, version = header["run"], header["counters"], header["run"]["format_version"]
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            problem = f"{self.path} is truncated or is not a training state."
            raise FileFormatError(problem, "Move it away to start again.", path=self.path) from error
        if version not in (1, FORMAT_VERSION):
            raise FileFormatError(f"{self.path} has format {version!r}.", "Upgrade gazeadapt.", path=self.path)
        for name, value in self.settings.items():
            # Format 1 has no "preprocessing", and hashed the names of internal classes into "architecture".
            if run.get(name) != value and not (version == 1 and name in ("architecture", "preprocessing")):
                saved, actual = (f"{item:.12g}" if isinstance(item, float) else item for item in (run.get(name), value))
                raise self.create_mismatch_error(f"{name}={saved}, and this one has {actual}")
        if version == 1:
            logger.warning("%s records no checksum, so its data and starting weights are not compared.", self.path)
        elif not force:
            self._compare_checksums(run["checksums"], reread_data)
        self.checksums = run.get("checksums", self.checksums)  # later saves still describe the original call
        return counters, tensors

    def create_mismatch_error(self, difference: str, can_force: bool = False) -> FileFormatError:
        remedy = "Repeat that call to resume it, or pass another folder to start again."
        if can_force:
            remedy += (
                " If this is the same run, and the script draws weights or data without a seed, pass force_resume=True."
            )
        problem = f"{self.path} belongs to a run with {difference}."
        return FileFormatError(problem, remedy, arguments=["folder", *["force_resume"] * can_force], path=self.path)

    def _compare_checksums(self, saved: Checksums, reread_data: Callable[[], Checksums]) -> None:
        def is_close(first: list[float], second: list[float]) -> bool:
            return np.allclose(first, second, rtol=0, atol=CHECKSUM_TOLERANCE)

        changed = {name: value for name, value in self.checksums.items() if not is_close(saved.get(name, value), value)}
        second_read = reread_data() if changed else {}
        for name, value in changed.items():
            # A transform with a generator of its own gives other values on each read. Only their norm is comparable.
            again = second_read.get(name, value)
            tolerance = NORM_TOLERANCE + 4 * abs(value[-1] - again[-1])
            if is_close(value, again) or abs(value[-1] - saved[name][-1]) > tolerance:
                raise self.create_mismatch_error(f"other {name}", can_force=True)
            logger.warning("The %s differ on each read, so only their scale was compared with %s.", name, self.path)
