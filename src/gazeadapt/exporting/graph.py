"""A model as a function of plain tensors, and its trace by torch.export."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from gazeadapt._data.batches import Inputs
from gazeadapt._data.binder import Binder, InputTransform
from gazeadapt._data.columns import list_columns
from gazeadapt._data.loaders import DEFAULT_BATCH_SIZE, iterate_batches
from gazeadapt._torch.modules import clone_module, get_device_and_dtype
from gazeadapt.ensemble.resolving import resolve_predictor
from gazeadapt.errors import BatchError
from gazeadapt.models import Preprocessing
from gazeadapt.models.predictor import Predictor
from gazeadapt.source_free.pipeline import Pipeline

OUTPUT = "prediction"
# torch.export takes a size of 1 for a constant.
TRACED_BATCH_SIZE = 2


class FlatModule(nn.Module):
    """A clone of a predictor's pipeline on the CPU, behind its preprocessing. It takes the tensors one by one."""

    def __init__(self, pipeline: nn.Module, binder: Binder, layout: Inputs):
        super().__init__()
        self.module, self._transform, self._layout = clone_module(pipeline, "cpu"), binder.transform, layout

    def forward(self, *tensors: Tensor) -> Any:
        remaining = iter(tensors)
        inputs = self._transform(self._layout.map(lambda _: next(remaining)))
        return self.module.forward(*inputs.args, **inputs.kwargs)


def resolve_pipeline(model: Any) -> tuple[nn.Module, Binder]:
    """Return the module to export, and what converts a batch to its arguments."""
    if not isinstance(model, nn.Module | Predictor):
        model = getattr(model, "pipeline", model)
    if isinstance(model, Pipeline):
        return model, model.binder
    predictor = resolve_predictor(model, device=None if hasattr(model, "binder") else "cpu")
    return predictor.pipeline, predictor.binder


def read_example(example: Any, module: nn.Module, binder: Binder) -> Inputs:
    """Return the first batch before any preprocessing, on the CPU and in the order of `forward`'s parameters."""
    first = next(iterate_batches(example, replace(binder, transform=InputTransform()), progress=False)).inputs
    if not first.has_only_tensors():
        raise BatchError(
            f"An exported model takes only tensors, and the example gives it ({first}).",
            "Remove lists, such as file names, from the example, or convert them to tensors.",
        )
    kwargs = {key: value for key, value in binder.signature.get_named_arguments(first).items() if key in first.kwargs}
    inputs = Inputs(first.args, kwargs).take_first(DEFAULT_BATCH_SIZE)
    return inputs.copy_to(torch.device("cpu"), torch.promote_types(get_device_and_dtype(module)[1], torch.float32))


def list_input_names(inputs: Inputs, binder: Binder) -> list[str]:
    """Return a distinct name for each tensor: that of its parameter or key, or "image" if it is preprocessed."""

    def list_leaves(name: str, value: Any) -> list[str]:
        if isinstance(value, Mapping):
            return [leaf for key, item in value.items() for leaf in list_leaves(str(key), item)]
        is_preprocessed = isinstance(binder.transform, Preprocessing)
        return ["image" if is_preprocessed and tensor.ndim == 4 else name for tensor in list_columns(value)]

    parameters = list(binder.signature.get_named_arguments(Inputs(inputs.args, {})))
    positional = zip(parameters + ["input"] * len(inputs.args), inputs.args, strict=False)
    names = [leaf for name, value in [*positional, *inputs.kwargs.items()] for leaf in list_leaves(name, value)]
    return [name if [OUTPUT, *names].count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names)]


def repeat_rows(inputs: Inputs, count: int) -> tuple[Tensor, ...]:
    """Return the tensors of a batch of `count` samples, which repeats those of `inputs` as needed."""
    return tuple(tensor.contiguous() for tensor in inputs.take(row % len(inputs) for row in range(count)).tensors())


def trace_program(flat: FlatModule, inputs: Inputs) -> ExportedProgram:
    """Return the graph for any batch size. A model that holds for only some sizes is an error."""
    tensors, batch = repeat_rows(inputs, TRACED_BATCH_SIZE), Dim("batch")
    program = torch.export.export(flat, tensors, dynamic_shapes=(tuple({0: batch} for _ in tensors),), strict=False)
    _keep_batch_of_one(program)
    return program


def _keep_batch_of_one(program: ExportedProgram) -> None:
    """Give each bare squeeze() explicit dimensions, or it would drop that of a batch of one too."""
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.squeeze.default):
        source = node.args[0]
        dims = [dim for dim, size in enumerate(source.meta["val"].shape) if isinstance(size, int) and size == 1]
        if dims:
            node.target, node.args = torch.ops.aten.squeeze.dims, (source, dims)
        else:
            node.target = torch.ops.aten.alias.default
    program.graph_module.recompile()
