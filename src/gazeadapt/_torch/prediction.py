"""The prediction loop."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gazeadapt._data.batches import Inputs
from gazeadapt._data.binder import Binder
from gazeadapt._data.loaders import create_endless_loader_error, has_length, is_single_batch, iterate_batches
from gazeadapt._torch.fast_inference import InferenceRunner
from gazeadapt._torch.options import CPU, RuntimeOptions
from gazeadapt._torch.outputs import OutputFn, call_model, check_finite, flatten_predictions
from gazeadapt._torch.rng import fork_torch_rng, seed_rngs
from gazeadapt._torch.tracing import Step
from gazeadapt.errors import OutputError

MAX_RESULT_BYTES = 2**31  # for a loader without a length


def predict_batches(step: Step, model: nn.Module, data: Any, binder: Binder, options: RuntimeOptions) -> list[Tensor]:
    """Run `step` on every batch, and concatenate each of its results on the CPU. `model` holds what it runs."""
    runner = step if isinstance(step, InferenceRunner) else InferenceRunner(step, model)
    if type(data) is Tensor and binder.passes_tensors:
        with torch.no_grad():
            if replayed := runner.replay([data]):
                return _collect_results(replayed, Inputs((data,), {}))
    results, byte_count = [], 0
    # Only loaders draw from NumPy's and Python's RNGs, and saving those would slow frame-by-frame use.
    with torch.no_grad(), fork_torch_rng() if is_single_batch(data) else seed_rngs(options.seed):
        for batch in iterate_batches(data, binder, options.progress):
            results.append(_collect_results(runner(batch.inputs), batch.inputs))
            byte_count += sum(part.nbytes for part in results[-1])
            if byte_count > MAX_RESULT_BYTES and not (is_single_batch(data) or has_length(data)):
                raise create_endless_loader_error(f"{MAX_RESULT_BYTES >> 30} GiB of predictions")
    return concatenate_results(results)


def _collect_results(results: list[Tensor], inputs: Inputs) -> list[Tensor]:
    # Copied, because a prediction may be a view of a large activation.
    return [check_finite(result.to(CPU, copy=True), inputs) for result in results]


@torch.no_grad()
def predict_members(models: Iterable[nn.Module], batches: Iterable[Inputs], output_fn: OutputFn | None) -> Tensor:
    """Return the predictions of K models for N samples as one finite (K, N, D) tensor."""

    def step(model: nn.Module, inputs: Inputs) -> list[Tensor]:
        return [call_model(model, inputs, output_fn)]

    runners = [InferenceRunner(partial(step, model), model) for model in models]
    parts = [check_finite(torch.stack([runner(batch)[0] for runner in runners]), batch) for batch in batches]
    return flatten_predictions(parts)


def concatenate_results(results: list[list[Tensor]]) -> list[Tensor]:
    """Concatenate each batch's results, the prediction first, over the batches."""
    if len(results) == 1:
        return results[0]
    if len(shapes := {tuple(result[0].shape[1:]) for result in results}) > 1:
        raise OutputError(
            f"One sample's prediction has different shapes in different batches ({sorted(shapes)[:3]}), so they "
            "cannot be concatenated. Pass one batch at a time."
        )
    return [torch.cat(parts) for parts in zip(*results, strict=True)]
