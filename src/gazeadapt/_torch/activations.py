"""Forward passes that measure and correct the activations at a model's sites."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor, nn

from gazeadapt._data.batches import Inputs
from gazeadapt._torch.fusion import to_channels_last
from gazeadapt._torch.modules import clone_layers
from gazeadapt._torch.moments import Affine, Moments
from gazeadapt._torch.outputs import OutputFn, call_model, check_finite, flatten_predictions
from gazeadapt._torch.sites import InstanceNorm, Site, Visitor, fold_affine, is_measured_at_input, visit_layers
from gazeadapt.errors import ModelError

Corrections = dict[str, Affine]
Solver = Callable[[Site, Moments], Affine]


class StopForward(BaseException):
    """Ends a forward pass from a hook. It is no Exception, so that a model's own handlers do not catch it."""


def measure_activation(site: Site, activation: Tensor, sample_count: int) -> Moments | None:
    """Return None if the rows cannot be assigned to samples, as after routing that depends on the data."""
    if len(activation) % sample_count or not activation.numel():
        return None
    channels = activation.movedim(site.axis, 1)
    return Moments.measure(channels.reshape(*channels.shape[:2], -1), sample_count)


def apply_affine(site: Site, activation: Tensor, affine: Affine | None) -> Tensor:
    if affine is None:
        return activation
    shape = (-1,) if site.axis == -1 else (-1, *[1] * (activation.ndim - 2))
    return torch.addcmul(affine.offset.to(activation).view(shape), activation, affine.scale.to(activation).view(shape))


def interpolate_corrections(start: Corrections, end: Corrections, weight: float) -> Corrections:
    """Interpolate site by site. A site that one side lacks has the identity there."""
    identities = {name: Affine.create_identity(len(affine.scale)) for name, affine in (start | end).items()}
    return {name: start.get(name, same).interpolate(end.get(name, same), weight) for name, same in identities.items()}


def fold_corrections(model: nn.Module, corrections: Corrections) -> nn.Module:
    """Return a clone of `model` with the corrections in its weights. It shares the other layers' tensors."""
    clone = clone_layers(model, corrections)
    for name, affine in corrections.items():
        fold_affine(clone.get_submodule(name), affine)
    return clone


def prefer_channels_last[T](
    model: nn.Module, batches: list[Inputs], trace: Callable[[Inputs], T]
) -> tuple[list[Inputs], T]:
    """Return the batches in the faster memory format, and what `trace` returns for the first of them."""
    if not any(isinstance(layer, nn.GroupNorm | InstanceNorm) for layer in model.modules()):  # slower channels last
        with suppress(ModelError):  # as from a view of the image; a real fault recurs below
            converted = [batch.map(to_channels_last) for batch in batches]
            return converted, trace(converted[0])
    return batches, trace(batches[0])


@torch.no_grad()
def check_samples(model: nn.Module, batches: Iterable[Inputs], output_fn: OutputFn | None) -> None:
    """Reject NaN or infinite inputs, unless the model fills them. A truncated pass would not reach a prediction."""
    for batch in batches:
        if not all(tensor.sum().isfinite() for tensor in batch.tensors()):
            check_finite(call_model(model, batch, output_fn), batch)


@dataclass(frozen=True)
class SiteRunner:
    """Runs a model with temporary hooks at its sites. Its weights are not modified."""

    model: nn.Module
    sites: Mapping[str, Site]
    output_fn: OutputFn | None

    @torch.no_grad()
    def predict(
        self, batches: Iterable[Inputs], corrections: Corrections, names: Collection[str] = ()
    ) -> tuple[Tensor, dict[str, Moments]]:
        """Return the (N, D) predictions under `corrections`, in float64 on the CPU, and the named sites' moments."""
        predictions, records = [], []
        for batch in batches:
            calls, visit = self._create_recorder(names, len(batch), corrections)
            with visit_layers(self.model, dict.fromkeys([*names, *corrections]), visit):
                predictions.append(check_finite(call_model(self.model, batch, self.output_fn), batch)[None])
            records.append(calls)
        return flatten_predictions(predictions)[0].cpu().double(), _merge_records(names, records)

    def measure(self, names: Iterable[str], batches: Sequence[Inputs], corrections: Corrections) -> dict[str, Moments]:
        """Return the moments at the named sites under `corrections`. Each pass ends at the last of those sites."""
        names, records = list(names), []
        for batch in batches:
            calls, visit = self._create_recorder(names, len(batch), corrections)
            self._run_truncated(names, corrections, batch, visit)
            records.append(calls)
        return _merge_records(names, records)

    def is_single_pass(self, names: Iterable[str], batches: Sequence[Inputs]) -> bool:
        """Return whether one pass aligns the named sites. Otherwise each depth takes a pass."""
        return len(batches) == 1 and all(self.sites[name].call_count == 1 for name in names)

    def align(self, names: Collection[str], batches: Sequence[Inputs], solve: Solver) -> Corrections:
        """Return each named site's correction from `solve`, given its moments after the corrections upstream."""
        corrections: Corrections = {}
        if self.is_single_pass(names, batches):
            runner = self._clone(names)
            runner._run_truncated(names, {}, batches[0], partial(runner._correct, solve, corrections, len(batches[0])))
            return corrections
        for _, level in groupby(sorted(names, key=self._get_depth), self._get_depth):
            for name, moments in self.measure(level, batches, corrections).items():
                corrections[name] = solve(self.sites[name], moments)
        return corrections

    @torch.no_grad()
    def align_and_predict(
        self, names: Collection[str], batches: Sequence[Inputs], solve: Solver
    ) -> tuple[Corrections, Tensor]:
        """Return what `align` returns, and the predictions under those corrections."""
        if not self.is_single_pass(names, batches):
            corrections = self.align(names, batches, solve)
            return corrections, self.predict(batches, corrections)[0]
        corrections, runner = {}, self._clone(names)
        with visit_layers(runner.model, names, partial(runner._correct, solve, corrections, len(batches[0]))):
            return corrections, runner.predict(batches, {})[0]

    def _clone(self, names: Iterable[str]) -> "SiteRunner":
        return replace(self, model=clone_layers(self.model, names))

    def _get_depth(self, name: str) -> int:
        return self.sites[name].depth

    def _correct(
        self, solve: Solver, corrections: Corrections, sample_count: int, name: str, activation: Tensor
    ) -> Tensor:
        """Solve for a site's correction, add it to `corrections`, and apply it. This may modify the site's layer."""
        site, layer = self.sites[name], self.model.get_submodule(name)
        if not (moments := measure_activation(site, activation, sample_count)):
            return activation
        corrections[name] = affine = solve(site, Moments.concatenate([moments]))
        if not is_measured_at_input(layer):
            return apply_affine(site, activation, affine)
        fold_affine(layer, affine)  # it has yet to run, so this spares a copy of the whole batch's activation
        return activation

    def _create_recorder(
        self, names: Collection[str], sample_count: int, corrections: Corrections
    ) -> tuple[dict[str, list[Moments]], Visitor]:
        """Return an empty record of one batch's calls, and a visitor that fills it and applies `corrections`."""
        calls = defaultdict[str, list[Moments]](list)

        def visit(name: str, activation: Tensor) -> Tensor:
            if name in names and (moments := measure_activation(self.sites[name], activation, sample_count)):
                calls[name].append(moments)
            return apply_affine(self.sites[name], activation, corrections.get(name))

        return calls, visit

    @torch.no_grad()
    def _run_truncated(self, names: Collection[str], others: Iterable[str], batch: Inputs, visit: Visitor) -> None:
        """Visit the sites in `names` and `others`, until every traced call of those in `names` has been made."""
        pending = Counter({name: self.sites[name].call_count for name in names})

        def visit_until_done(name: str, activation: Tensor) -> Tensor:
            result = visit(name, activation)
            pending[name] -= 1
            if max(pending.values()) <= 0:
                raise StopForward
            return result

        with suppress(StopForward), visit_layers(self.model, dict.fromkeys([*names, *others]), visit_until_done):
            call_model(self.model, batch, self.output_fn)


def _merge_records(names: Iterable[str], records: list[dict[str, list[Moments]]]) -> dict[str, Moments]:
    """Return each sample's moments at those of the named sites that ran on every batch."""
    return {
        name: Moments.concatenate([Moments.merge_calls(calls[name]) for calls in records])
        for name in names
        if all(name in calls for calls in records)
    }
