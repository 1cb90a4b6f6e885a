"""Trains UnReGA's students together, each followed by a teacher."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from gazeadapt._data.batches import Inputs
from gazeadapt._torch.cuda_graphs import CudaGraphRunner, GraphFunction
from gazeadapt._torch.fast_inference import MIN_MICRO_BATCH, BatchSplitter
from gazeadapt._torch.modules import clone_module, clone_trainable, enable_rnn_gradients, get_device_and_dtype
from gazeadapt._torch.outputs import OutputFn, call_members, call_model, check_finite, flatten_predictions
from gazeadapt._torch.tracing import TRACED_ROWS, has_hooks, trace_model
from gazeadapt.errors import ModelError

Loss = Callable[[Tensor, Tensor], Tensor]  # from (K, N, D) predictions and (N, D) pseudo-labels to (loss, *terms)
OptimizerFactory = Callable[[nn.Module], torch.optim.Optimizer]
# Of all members together. A CPU gets micro-batches beyond it, since it may run out of memory without an exception.
MAX_CPU_ACTIVATION_BYTES = 2**31


@dataclass(frozen=True)
class Capabilities:
    """What a trace of the model allows. The default is the plain loop."""

    is_separable: bool = False  # allows micro-batches and CUDA graphs
    channels_last: bool = False
    micro_batch_size: int | None = None


@torch.no_grad()
def detect_capabilities(members: list[nn.Module], batch: Inputs, output_fn: OutputFn | None) -> Capabilities:
    model = clone_trainable(members[0])
    if has_hooks(model) or len(batch) < MIN_MICRO_BATCH:
        return Capabilities()
    probe = batch.take_first(len(TRACED_ROWS) + 1)
    trace = trace_model(lambda inputs: [call_model(model, inputs, output_fn)], model, probe)
    if not (trace.is_separable and trace.matches(call_model(model, probe, output_fn))):
        return Capabilities()
    try:
        channels_last = trace.suits_channels_last and trace.matches(
            call_model(_to_channels_last(model), probe, output_fn)
        )
    except ModelError:  # a view that needs the contiguous layout
        channels_last = False
    size = max(MIN_MICRO_BATCH, MAX_CPU_ACTIVATION_BYTES // (len(members) * max(1, trace.total_bytes)))
    return Capabilities(True, channels_last, None if trace.prediction.is_cuda else size)


def _to_channels_last(model: nn.Module) -> nn.Module:
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.to(memory_format=torch.channels_last)
    return model


def _list_trainable(model: nn.Module) -> list[Tensor]:
    return [weight for weight in model.parameters() if weight.requires_grad]


class EnsembleTrainer:
    """Minimises a loss that is a mean over samples, so the gradients of micro-batches add up to the batch's."""

    def __init__(
        self,
        members: list[nn.Module],
        loss: Loss,
        create_optimizer: OptimizerFactory,
        output_fn: OutputFn | None,
        capabilities: Capabilities,
    ):
        self.students = nn.ModuleList(enable_rnn_gradients(clone_trainable(member)) for member in members)
        if capabilities.channels_last:
            _to_channels_last(self.students)
        self.teachers = nn.ModuleList(map(clone_module, self.students))
        self._learned, self._averaged = _list_trainable(self.students), _list_trainable(self.teachers)
        self.source_predictions = torch.empty(0)  # on the first step's samples
        self._loss, self._output_fn, self._optimizer = loss, output_fn, create_optimizer(self.students)
        self._splitter = BatchSplitter(capabilities.micro_batch_size) if capabilities.is_separable else None
        self._graph = CudaGraphRunner(get_device_and_dtype(self.students)[0], allowed=capabilities.is_separable)

    def predict(self, models: nn.ModuleList, batches: list[Inputs]) -> Tensor:
        """Return the students' or teachers' (K, N, D) predictions."""

        def run(parts: list[Inputs]) -> Tensor:
            return flatten_predictions(
                [check_finite(call_members(models, part, self._output_fn), part) for part in parts]
            )

        return self._run_split(run, batches)

    def step(self, batches: list[Inputs], teacher_rate: float) -> Tensor:
        """Take one step on these samples, and return the loss and its terms."""
        terms = self._run_split(partial(self._graph, self._backpropagate), batches)
        if not self._optimizer.state:  # before the first update, a NaN is no divergence
            check_finite(self.source_predictions, batches[0])
        self._optimizer.step()
        torch._foreach_lerp_(self._averaged, self._learned, teacher_rate)
        return terms.clone()  # a graph replay reuses its output

    def _run_split(self, function: GraphFunction, batches: list[Inputs]) -> Tensor:
        return function(batches) if self._splitter is None else self._splitter.run_with_oom_retry(function, batches)

    def _backpropagate(self, parts: list[Inputs]) -> Tensor:
        # A CUDA graph needs each gradient to keep its address. Without one, Adam must skip a branch that did not run.
        self._optimizer.zero_grad(set_to_none=not self._graph.is_allowed)
        sample_count, totals, first_outputs = sum(map(len, parts)), [], []
        for part in parts:
            with torch.enable_grad():
                predictions = call_members(self.students, part, self._output_fn)
            if not predictions.requires_grad:
                raise ModelError(
                    "The prediction has no gradient with respect to any trainable weight. Remove detach() and "
                    "no_grad() from the model and output_fn, and unfreeze the layers that may change."
                )
            if len(self.source_predictions):
                outputs = call_members(self.teachers, part, self._output_fn)
            else:  # the teachers still equal the students
                first_outputs.append(outputs := predictions.detach())
            pseudo_label = outputs.mean(0).reshape(len(part), -1)  # eq. 7
            with torch.enable_grad():
                terms = (
                    len(part) / sample_count * self._loss(predictions.reshape(-1, *pseudo_label.shape), pseudo_label)
                )
                terms[0].backward()
            totals.append(terms.detach())
        if first_outputs:
            self.source_predictions = flatten_predictions(first_outputs)
        return torch.stack(totals).sum(0)
