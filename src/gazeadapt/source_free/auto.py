"""The default method: estimate the sensor's part of the shift at each early layer, and remove it."""

from dataclasses import dataclass
from functools import partial

from torch import nn

from gazeadapt._checks import check_count
from gazeadapt._data.batches import Inputs
from gazeadapt._torch.activations import check_samples, fold_corrections, prefer_channels_last
from gazeadapt._torch.fast_inference import BatchSplitter
from gazeadapt._torch.modules import clone_as_float32, get_device_and_dtype
from gazeadapt.errors import ArgumentError
from gazeadapt.source_free.estimator import Fit, fit_corrections
from gazeadapt.source_free.findings import get_status, write_notes
from gazeadapt.source_free.method import AdaptationInput, AdaptationResult
from gazeadapt.source_free.probes import count_sample_values
from gazeadapt.source_free.references import SourceStatistics

MAX_PASS_VALUES = 2**25


@dataclass(frozen=True, kw_only=True)
class Auto:
    """The default method. It corrects a change of sensor, and leaves a change of subjects or labels uncorrected.

    Attributes:
        samples: How many target samples are drawn.
        assume_sensor_shift: Whether the sensor is known to have changed, so that the samples need not show it.
    """

    samples: int = 100
    assume_sensor_shift: bool = False

    def __post_init__(self) -> None:
        check_count("samples", self.samples)
        if not isinstance(self.assume_sensor_shift, bool):
            problem = f"assume_sensor_shift must be True or False; got {self.assume_sensor_shift!r}."
            raise ArgumentError(problem, arguments=["assume_sensor_shift"])

    def adapt(self, data: AdaptationInput) -> AdaptationResult:
        """Fit the members' average and correct them all alike; or, if they have no average, fit each."""
        splitter = BatchSplitter(max(2, MAX_PASS_VALUES // count_sample_values(data.samples)))
        models = data.source_members if data.merged is None else [data.merged]
        fits = [splitter.run_with_oom_retry(partial(self._fit, model, data), data.samples) for model in models]
        members = None
        if any(fit.corrections for fit in fits):
            members = [
                fold_corrections(member, fits[index % len(fits)].corrections)
                for index, member in enumerate(data.source_members)
            ]
        prefixes = [f"member {index}: " for index in range(len(fits))] if data.merged is None else [""]
        labelled = list(zip(prefixes, fits, strict=True))
        decisive = max(fits, key=lambda fit: bool(fit.corrections))
        return AdaptationResult(
            members,
            get_status(decisive.reason),
            decisive.reason,
            notes=[prefix + note for prefix, fit in labelled for note in write_notes(fit.reason, fit.figures)],
            figures={prefix + name: value for prefix, fit in labelled for name, value in fit.figures.items()},
            layer_shifts=[fit.layer_shifts for fit in fits],
        )

    def _fit(self, model: nn.Module, data: AdaptationInput, batches: list[Inputs]) -> Fit:
        if get_device_and_dtype(model)[1].itemsize < 4:
            model = clone_as_float32(model)
        output_fn = data.options.output_fn
        check_samples(model, batches, output_fn)
        batches, source = prefer_channels_last(
            model,
            batches,
            lambda batch: SourceStatistics.create(model, data.profile, batch, output_fn, self.assume_sensor_shift),
        )
        if source.skip_reason:
            return Fit(source.skip_reason)
        return fit_corrections(source.add_exposure(batches[0]), batches, data.unrestored, self.assume_sensor_shift)
