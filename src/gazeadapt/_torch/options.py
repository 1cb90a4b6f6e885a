"""The options that every public class takes."""

import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from gazeadapt._checks import check_count
from gazeadapt._data.batches import Inputs
from gazeadapt._data.binder import Binder, InputFn, InputTransform
from gazeadapt._data.signature import Signature
from gazeadapt._torch.modules import Device, clone_module
from gazeadapt._torch.outputs import OutputFn, call_model
from gazeadapt._torch.rng import seed_rngs
from gazeadapt.errors import ArgumentError, ModelError

CPU = torch.device("cpu")
PROBE_SIZE = 5


@dataclass(frozen=True)
class RuntimeOptions:
    """How batches reach a model, how its output is read, and where it runs."""

    input_fn: InputFn | None = None
    output_fn: OutputFn | None = None
    device: torch.device = CPU
    seed: int = 0
    progress: bool = True

    @classmethod
    def create(
        cls,
        model: object = None,
        input_fn: InputFn | None = None,
        output_fn: OutputFn | None = None,
        device: Device = None,
        seed: int = 0,
        progress: bool = True,
    ) -> Self:
        """Validate the user's arguments. Those that are None are inherited from `model`, if that has options."""
        check_count("seed", seed, minimum=0)
        if output_fn is None and isinstance(input_fn, InputTransform):
            output_fn = input_fn.output_fn
        if isinstance(parent := getattr(model, "options", None), RuntimeOptions):
            # An output_fn that came with the parent's transform is replaced along with that.
            is_derived = isinstance(parent.input_fn, InputTransform) and parent.output_fn == parent.input_fn.output_fn
            if output_fn is None and not (is_derived and isinstance(input_fn, InputTransform)):
                output_fn = parent.output_fn
            input_fn = parent.input_fn if input_fn is None else input_fn
            device = parent.device if device is None else device
        return cls(input_fn, output_fn, resolve_device(device), int(seed), progress)

    def to_dict(self, **changes: Any) -> dict[str, Any]:
        """Return the options as keyword arguments of a public class."""
        return vars(replace(self, **changes))

    def create_binder(self, model: nn.Module) -> Binder:
        signature, probe = Signature(model), partial(_find_effective, model, self.output_fn)
        if isinstance(self.input_fn, InputTransform):
            return Binder(signature, probe, transform=self.input_fn)
        return Binder(signature, probe, self.input_fn)


def resolve_device(device: Device) -> torch.device:
    """Return `device`, or for None, CUDA where it is available."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if str(device) == "cuda" and "LOCAL_RANK" in os.environ:  # torchrun starts one process for each GPU
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    resolved = torch.device(device)
    if resolved.type == "cuda" and (resolved.index or 0) >= torch.cuda.device_count():
        raise ArgumentError(
            f"The device is {str(device)!r}, but torch sees {torch.cuda.device_count()} CUDA devices.",
            "Pass device='cpu', or omit it.",
            arguments=["device"],
        )
    return resolved


@torch.no_grad()
def _find_effective(
    model: nn.Module, output_fn: OutputFn | None, inputs: Inputs, extensions: dict[str, Inputs]
) -> str | None:
    """Probe a clone on the CPU: on CUDA, an index out of range would make the device unusable."""
    clone, rows = clone_module(model, "cpu"), range(min(PROBE_SIZE, len(inputs)))

    def predict(arguments: Inputs) -> torch.Tensor | None:
        try:
            with seed_rngs(0):
                return call_model(clone, arguments.take(rows), output_fn)
        except ModelError:
            return None

    expected = predict(inputs)
    for name, actual in zip(extensions, map(predict, extensions.values()), strict=True):
        if actual is not None and (
            expected is None or expected.shape != actual.shape or not expected.allclose(actual, 1e-4, 1e-6)
        ):
            return name
    return None
