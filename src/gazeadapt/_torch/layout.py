"""Selects the memory format in which a model is trained."""

from contextlib import suppress

import torch
from torch import nn

from gazeadapt._data.batches import Inputs, get_layout
from gazeadapt._torch.cuda_graphs import recording_graph
from gazeadapt._torch.fusion import to_channels_last
from gazeadapt._torch.modules import clone_module, get_device_and_dtype
from gazeadapt._torch.outputs import OutputFn, call_model
from gazeadapt._torch.rng import isolate_torch_state
from gazeadapt._torch.tracing import TRACED_ROWS, has_hooks, trace_model
from gazeadapt.errors import GazeAdaptError


class LayoutSelector:
    """Converts images of the first batch's size to channels last, if a clone of the model gives equal results."""

    def __init__(self, model: nn.Module, output_fn: OutputFn | None):
        self._model, self._output_fn = model, output_fn
        self._device = get_device_and_dtype(model)[0]
        self._is_probed, self._converted_layout = False, ""

    def __call__(self, inputs: Inputs) -> Inputs:
        if not self._is_probed:
            self._is_probed, has_images = True, any(tensor.ndim == 4 for tensor in inputs.tensors())
            with suppress(GazeAdaptError, RuntimeError):  # as from a view of the image; a real fault recurs in the step
                if has_images and not has_hooks(self._model) and self._probe(inputs):
                    self._converted_layout = get_layout(inputs)
        is_converted = self._converted_layout and self._converted_layout == get_layout(inputs)
        return self._convert(inputs) if is_converted else inputs

    def _convert(self, inputs: Inputs) -> Inputs:
        return inputs.map(lambda tensor: to_channels_last(tensor.to(self._device)))

    def _probe(self, inputs: Inputs) -> bool:
        sample = inputs.take([row % len(inputs) for row in range(len(TRACED_ROWS))]).map(torch.Tensor.detach)
        with isolate_torch_state(0, self._device), recording_graph():
            clone = clone_module(self._model)
            trace = trace_model(lambda batch: [call_model(clone, batch, self._output_fn)], clone, sample)
            if not (
                trace.suits_channels_last and trace.matches(call_model(clone, self._convert(sample), self._output_fn))
            ):
                return False
            clone.train()  # some branches run only in train mode
            for layer in clone.modules():
                if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                    layer.training = False  # it would communicate with the other ranks
            with torch.enable_grad():
                call_model(clone, self._convert(sample), self._output_fn).sum().backward()
        return True
