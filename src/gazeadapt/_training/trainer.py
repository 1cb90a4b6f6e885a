"""The training loop."""

import hashlib
import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial, reduce
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import Optimizer
from tqdm.auto import tqdm

from gazeadapt._data.binder import InputTransform
from gazeadapt._data.loaders import create_endless_loader_error
from gazeadapt._files import check_writable
from gazeadapt._torch.modules import diff_state_dicts, get_device_and_dtype, get_weights, set_weights
from gazeadapt._torch.rng import isolate_torch_state, reseed_rngs
from gazeadapt._torch.tensors import Tensors, add_prefix, copy_to_cpu, select_by_prefix
from gazeadapt._training.distributed import DistributedContext, synchronize_batch_norms
from gazeadapt._training.loader import LocalBatch, ResumableLoader
from gazeadapt._training.resume import Checksums, State, StateFile, compute_checksum, compute_data_checksums
from gazeadapt._training.task import History, Task, TrainingConfig, list_parameters
from gazeadapt.errors import ArgumentError, DivergenceError, ModelError

logger = logging.getLogger(__name__)

CHECK_INTERVAL = 50  # in steps; reading the loss synchronises a GPU
MAX_EPOCH_BATCHES = 50_000  # for a loader without a length, which may never end
MIXED_PRECISION_DEVICES = ("cuda",)


class Trainer:
    """Runs a task in rounds: the first loader's epochs, or equal parts of the steps. `loaders` are named for errors.

    Attributes:
        history: For each round, the step, the mean of each loss term and the validation metrics.
        kept: The weights after each of the last `config.keep` rounds.
    """

    def __init__(self, task: Task, config: TrainingConfig, **loaders: ResumableLoader):
        self.task, self.config, self.loaders = task, config, loaders
        self._epoch_loader, self._seed = next(iter(loaders.values())), config.runtime.seed
        if self._epoch_loader.is_one_shot and config.steps is None and config.round_count > 1:
            raise ArgumentError(
                f"A generator can be read only once, not for {config.round_count} epochs.",
                "Pass a DataLoader or a list, or steps= for a generator that is long enough.",
                arguments=["steps"],
            )
        self._device = get_device_and_dtype(task.modules)[0]
        self._context = DistributedContext.join(self._device)
        self._parameters = {optimizer: list_parameters(optimizer) for optimizer in task.optimizers}
        self._reducers = {key: self._context.create_reducer(weights) for key, weights in self._parameters.items()}
        is_mixed = task.suits_float16 if config.mixed_precision is None else config.mixed_precision
        self._is_mixed = is_mixed and self._device.type in MIXED_PRECISION_DEVICES
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=self._is_mixed)
        self._step_count = config.steps or (self._epoch_loader.length or 0) * config.round_count or None
        self.step = 0
        self.history: History = []
        self.kept: list[Tensors] = []
        self._totals: Tensors = {}  # for each term, its weighted sum and its sample count in this round
        self._positions = self._get_positions()  # of the loaders, after the last complete step or round
        self._is_updating = False  # whether the weights are ahead of `step`
        self._file: StateFile | None = None

    def run(self) -> None:
        with isolate_torch_state(self._seed, self._device), ExitStack() as stack:
            for loader in self.loaders.values():
                stack.enter_context(loader.preserve_generators())
            # Every rank takes the state of rank 0: a saved one, or else its starting weights.
            if state := self._context.broadcast(partial(self._open_state, stack)):
                self._restore_state(*state)
            streams = [loader.iterate(self._seed, self._context) for loader in self.loaders.values()]
            try:
                self._run_rounds(*(stack.enter_context(closing(stream)) for stream in streams))
                self._save_state()
            except KeyboardInterrupt:
                if self._file is not None and self.step and not self._is_updating:
                    self._save_state()
                    logger.warning("Saved step %s to %s. The same call resumes it.", self.step, self._file.path)
                raise

    def _run_rounds(self, first: Iterator[LocalBatch | None], *others: Iterator[LocalBatch | None]) -> None:
        is_shown, saved_at = self.config.runtime.progress and self._context.rank == 0, time.monotonic()
        with tqdm(desc=self.task.name, total=self._step_count, initial=self.step, disable=not is_shown) as bar:
            while len(self.history) < self.config.round_count:
                for batch in self._iterate_round(first):
                    if self._step_count is None and self._epoch_loader.position > MAX_EPOCH_BATCHES:
                        raise create_endless_loader_error(f"{MAX_EPOCH_BATCHES:,} batches in one epoch")
                    self._take_step(batch, *(next(filter(None, stream)) for stream in others))
                    bar.update()
                    if self.step % CHECK_INTERVAL == 1:
                        bar.set_postfix(self._compute_means(), refresh=False)
                    if time.monotonic() - saved_at >= self.config.save_every:
                        self._save_state()
                        saved_at = time.monotonic()
                self._end_round()

    def _iterate_round(self, stream: Iterator[LocalBatch | None]) -> Iterator[LocalBatch]:
        if self.config.steps is None:
            return iter(partial(next, stream), None)
        last_step = self.config.steps * (len(self.history) + 1) // self.config.round_count
        return islice(filter(None, stream), last_step - self.step)

    def _take_step(self, *batches: LocalBatch) -> None:
        is_split = any(len(local.batch) < local.global_size for local in batches)
        reseed_rngs(self._seed, self.step + 1, self._context.rank * is_split)
        completed, total = (
            (self.step, self._step_count) if self._step_count else (len(self.history), self.config.round_count)
        )
        updates = self.task.compute_updates(self.step + 1, completed / total, *batches)
        with _defer_interrupt(), torch.enable_grad():
            while True:
                with (
                    torch.autocast(self._device.type, torch.float16, self._is_mixed),
                    synchronize_batch_norms(is_split),
                ):
                    update = next(updates, None)
                if update is None:
                    break
                self._apply_update(*update, batches[0])
            self._scaler.update()
            self.step, self._positions, self._is_updating = self.step + 1, self._get_positions(), False

    def _apply_update(self, optimizer: Optimizer, terms: dict[str, Tensor], local: LocalBatch) -> None:
        loss = reduce(torch.add, terms.values())
        if not loss.requires_grad:
            raise ModelError("The loss has no gradient.", "Remove detach() and no_grad() from the model and output_fn.")
        if self._context.world_size > 1:
            loss = self._reducers[optimizer](loss * (local.weight * self._context.world_size))
        # `inputs` spares another optimizer's parameters, but rules out reentrant gradient checkpointing.
        self._scaler.scale(loss).backward(inputs=self._parameters[optimizer] if len(self._reducers) > 1 else None)
        values = torch.stack([term.detach().float() for term in terms.values()])
        totals = self._context.all_reduce(F.pad(values[:, None], (0, 1), value=1) * (local.weight * local.global_size))
        self._is_updating = True
        self._scaler.step(optimizer)
        optimizer.zero_grad()
        for name, total in zip(terms, totals, strict=True):
            self._totals[name] = self._totals.get(name, 0) + total

    def _compute_means(self) -> dict[str, float]:
        means = {name: float(total / count) for name, (total, count) in self._totals.items()}
        if not all(map(math.isfinite, means.values())):
            raise self._create_divergence_error("loss", "the inputs and labels for NaN")
        return means

    def _check_finite(self) -> None:
        """A gradient can be NaN where the loss is not, and the last step has no next loss to show it."""
        self._compute_means()
        if not all(weight.isfinite().all() for weights in self._parameters.values() for weight in weights):
            raise self._create_divergence_error("weights", "the model for a square root or a norm of zero")

    def _create_divergence_error(self, subject: str, causes: str) -> DivergenceError:
        remedy = f"Check {causes}, and lower lr (it is {self.config.lr})"
        remedy += " or pass mixed_precision=False." if self._is_mixed else "."
        return DivergenceError(f"The {subject} became NaN or infinite by step {self.step}.", remedy, arguments=["lr"])

    def _end_round(self) -> None:
        self._check_finite()
        reseed_rngs(self._seed)
        row = {"step": self.step} | self._compute_means() | self.task.validate()
        with _defer_interrupt():
            if len(self.history) >= self.config.round_count - self.config.keep:
                self.kept.append(copy_to_cpu(get_weights(self.task.modules)))
            self.history.append(row)
            self._totals, self._positions = {}, self._get_positions()

    def _get_positions(self) -> list[tuple[int, int]]:
        return [(loader.epoch, loader.position) for loader in self.loaders.values()]

    def _open_state(self, stack: ExitStack) -> State | None:
        """On rank 0: lock the state file until `stack` exits, and return the state to start from, if it is needed."""
        if self.config.folder is not None:
            path = Path(self.config.folder).expanduser() / f"{self.task.name}.state"
            check_writable(path.parent)
            modules = [module for module in self.task.starting_modules if module is not None]
            weights = compute_checksum(value for module in modules for value in get_weights(module).values())
            checksums = {"starting weights": weights} | self._compute_data_checksums(skip_one_shot=False)
            self._file = file = StateFile(path, self._describe_settings(modules), checksums)
            stack.enter_context(file.lock())
            if path.exists():
                counters, tensors = file.read(self._compute_data_checksums, self.config.force_resume)
                if problem := diff_state_dicts(get_weights(self.task.modules), select_by_prefix(tensors, "modules.")):
                    raise file.create_mismatch_error(f"another architecture ({problem})")
                logger.warning("Resuming from step %s of the run in %s.", counters["step"], path)
                return counters, tensors
        return self._get_state() if self._context.world_size > 1 else None

    def _compute_data_checksums(self, skip_one_shot: bool = True) -> Checksums:
        checksums: Checksums = {}
        for name, loader in self.loaders.items():
            if not (skip_one_shot and loader.is_one_shot):
                probe = self.task.probe_output_fn if loader is self._epoch_loader else None
                checksums |= compute_data_checksums(name, loader.probe(self._seed), probe)
        return checksums

    def _describe_settings(self, modules: list[torch.nn.Module]) -> dict[str, Any]:
        layer_types = [type(layer).__name__ for module in modules for layer in module.modules()]
        trained = [[tuple(weight.shape) for weight in weights] for weights in self._parameters.values()]
        numbers = {name: getattr(self.config, name) for name in ("epochs", "steps", "lr", "batch_size", "keep")}
        numbers |= {"seed": self._seed} | self.task.settings
        input_fn = self.config.runtime.input_fn
        return {name: value and float(value) for name, value in numbers.items()} | {
            "architecture": hashlib.sha256(repr((layer_types, trained)).encode()).hexdigest()[:8],
            "preprocessing": repr(input_fn) if isinstance(input_fn, InputTransform) else None,
            "batches_per_epoch": [loader.length for loader in self.loaders.values()],
        }

    def _save_state(self) -> None:
        if self._file is not None:
            self._check_finite()  # a diverged run must not replace its last good state
            self._file.write(self._get_state())

    def _get_state(self) -> State:
        tensors = add_prefix(get_weights(self.task.modules), "modules.") | add_prefix(self._totals, "totals.")
        for index, weights in enumerate(self.kept):
            tensors |= add_prefix(weights, f"kept.{index}.")
        for index, optimizer in enumerate(self.task.optimizers):
            for parameter_index, moments in optimizer.state_dict()["state"].items():
                tensors |= add_prefix(moments, f"optimizer.{index}.{parameter_index}.")
        counters = {
            "step": self.step,
            "history": self.history,
            "kept": len(self.kept),
            "feeds": self._positions,
            "scaler": self._scaler.state_dict(),
        }
        return counters, {name: value.cpu() for name, value in tensors.items()}

    def _restore_state(self, counters: dict[str, Any], tensors: Tensors) -> None:
        self.step, self.history, self._positions = counters["step"], counters["history"], counters["feeds"]
        set_weights(self.task.modules, select_by_prefix(tensors, "modules."))
        self._totals = {name: value.to(self._device) for name, value in select_by_prefix(tensors, "totals.").items()}
        self.kept = [select_by_prefix(tensors, f"kept.{index}.") for index in range(counters["kept"])]
        for index, optimizer in enumerate(self.task.optimizers):
            _restore_optimizer(optimizer, select_by_prefix(tensors, f"optimizer.{index}."))
        for loader, position in zip(self.loaders.values(), self._positions, strict=True):
            loader.epoch, loader.position = position
        if counters["scaler"]:
            self._scaler.load_state_dict(counters["scaler"])


def _restore_optimizer(optimizer: Optimizer, tensors: Tensors) -> None:
    state: dict[int, Tensors] = {}
    parameters = list_parameters(optimizer)
    for key, value in tensors.items():
        index, name = key.split(".")
        # Fused Adam reads raw memory, so a moment needs its parameter's strides.
        moment = value if name == "step" else torch.empty_like(parameters[int(index)]).copy_(value)
        state.setdefault(int(index), {})[name] = moment
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


@contextmanager
def _defer_interrupt() -> Iterator[None]:
    """Delay the first Ctrl-C until the block ends, so that the state stays consistent. A second one acts at once."""
    handler, received = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def record_signal(*arguments: Any) -> None:
        received.append(arguments)
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, record_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])
