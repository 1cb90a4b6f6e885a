"""SourceFreeAdapter."""

import copy
import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any, Literal, Self, overload

from torch import Tensor, nn

from gazeadapt._checks import check_count
from gazeadapt._data.batches import Inputs, collate
from gazeadapt._data.binder import Binder, InputFn
from gazeadapt._data.labels import LabelFn
from gazeadapt._data.sampling import Sample, draw_sample
from gazeadapt._torch.averaging import average_weights, create_merge_error, find_unrelated_weights, probe_merge
from gazeadapt._torch.enhancing import apply_enhancer
from gazeadapt._torch.fast_inference import BatchSplitter, InferenceRunner
from gazeadapt._torch.modules import (
    Device,
    ModelOrFactory,
    clone_frozen,
    clone_module,
    diff_state_dicts,
    get_changed_weights,
    get_weights,
    list_tensors,
)
from gazeadapt._torch.options import RuntimeOptions
from gazeadapt._torch.outputs import OutputFn
from gazeadapt._torch.prediction import predict_batches
from gazeadapt._torch.rng import isolate_torch_state
from gazeadapt._torch.tensors import Tensors
from gazeadapt._torch.tracing import Step
from gazeadapt.calibration import Calibration
from gazeadapt.enhancer import GazeKeepingEnhancer
from gazeadapt.ensemble.checkpoint_ensemble import (
    CheckpointEnsemble,
    check_enhancer_not_required,
    check_member_count,
)
from gazeadapt.ensemble.profile import Profile, check_profile
from gazeadapt.ensemble.stored_model import PredictorMixin
from gazeadapt.errors import ArgumentError, CalibrationDroppedWarning, ModelError
from gazeadapt.hub.store import Config
from gazeadapt.models.image_size import find_image_size
from gazeadapt.models.predictor import OutputKind
from gazeadapt.source_free.calibrating import assign_calibration, fit_calibration
from gazeadapt.source_free.method import AdaptationInput, Method
from gazeadapt.source_free.methods import resolve_method
from gazeadapt.source_free.pipeline import Pipeline
from gazeadapt.source_free.report import Report
from gazeadapt.source_free.saving import pack_adapter, unpack_adapter
from gazeadapt.source_free.stream import Stream
from gazeadapt.source_free.unrega import UnReGA

DEFAULT_SAMPLES = 100
ENHANCER_BATCH_SIZE = 20


def _predict_inputs(pipeline: Pipeline, members: CheckpointEnsemble | None, inputs: Inputs) -> list[Tensor]:
    return pipeline.predict(*pipeline.prepare(inputs), members)


class SourceFreeAdapter(PredictorMixin):
    """Adapts a trained regressor to unlabelled samples from the place where it will run.

    It works on clones. Until `fit` is called, it predicts with the source weights.

    Args:
        model: A module, a list of checkpoints of one, a `CheckpointEnsemble` or a reference model's name.
        method: `"auto"` corrects a change of sensor. `"adabn"` re-estimates every batch norm. `"unrega"` and
            `"unrega-released"` need two or more checkpoints. Or an `Auto`, an `UnReGA` or your own `Method`.
        enhancer: An image-to-image module. It is frozen, and runs before the model in fitting and prediction.
        profile: What `profile_source` recorded. This and the next three default to the ensemble's.
        input_fn: Converts a batch to the model's input: a tensor, a tuple of arguments or a mapping.
        output_fn: Converts the model's output to the prediction tensor.
        device: Where the work runs. The default is CUDA where it is available.
        seed: Determines which samples are drawn, and their order.
        progress: Whether long calls show a progress bar.
        samples: How many target samples to draw, in place of the method's own number.
        steps: The number of steps, for a method that has such a field.
        lr: The learning rate, for a method that has such a field.
    """

    def __init__(
        self,
        model: nn.Module | Iterable[nn.Module] | str,
        method: str | Method = "auto",
        enhancer: nn.Module | None = None,
        profile: Profile | None = None,
        *,
        input_fn: InputFn | None = None,
        output_fn: OutputFn | None = None,
        device: Device = None,
        seed: int = 0,
        progress: bool = True,
        samples: int | None = None,
        steps: int | None = None,
        lr: float | None = None,
    ):
        self._method_name, self._method = resolve_method(method, samples=samples, steps=steps, lr=lr)
        self._sample_count: int = samples or getattr(self._method, "samples", DEFAULT_SAMPLES)
        check_count("samples", self._sample_count)
        self._options = options = RuntimeOptions.create(model, input_fn, output_fn, device, seed, progress)
        self._source = source = CheckpointEnsemble(model, profile=profile, **options.to_dict())
        check_member_count(source, 2 if isinstance(self._method, UnReGA) else 1, f"The method {self._method_name!r}")
        if enhancer is None:
            check_enhancer_not_required(source)
        if source.profile is not None:
            check_profile(source.profile, source)
        self._enhancer = clone_frozen(enhancer, options.device)
        self._report: Report | None = None
        # Fused weights are kept between calls only while the user holds no module through which to modify them.
        self._runner: tuple[Pipeline, InferenceRunner] | None = None
        self._is_exposed = False
        self._members, self._merge_obstacle = source, find_unrelated_weights(list(source))

    def fit(self, target: Any) -> Self:
        """Adapt to `target`, starting from the source weights. Labels in it are never read.

        If the weights change, an earlier calibration no longer applies, and is dropped with a warning.

        Args:
            target: A loader (any iterable of batches), a data set, or one tensor or array of samples.
        """
        source, options = self._source, self._options
        with isolate_torch_state(options.seed, options.device):
            sample = draw_sample(target, source.binder, self._sample_count, options.seed, options.progress)
            data, obstacle = self._prepare_input(sample)
            result = self._method.adapt(data)
            members = source if result.members is None else self._wrap_members(result.members)
            pipeline = self._build_pipeline(members, obstacle)
        notes = result.notes + ([str(create_merge_error(obstacle))] if obstacle else [])
        if (previous := vars(self).get("_pipeline")) is not None and previous.calibration is not None:
            if get_changed_weights(pipeline.model, previous.model):
                notes.append(
                    "The calibration was fitted to the previous weights, and was dropped. Call calibrate again."
                )
                warnings.warn(notes[-1], CalibrationDroppedWarning, stacklevel=2)
            else:
                pipeline = previous
        changed = members is not source and bool(get_changed_weights(source.members, members.members))
        self._members, self._merge_obstacle, self._pipeline = members, obstacle, pipeline
        self._image_size = find_image_size(batch.inputs for batch in sample.batches)
        self._report = Report(
            method=self._method_name,
            status="adapted" if changed else "no_shift" if result.status == "no_shift" else "skipped",
            reason=result.reason,
            samples=len(sample),
            population=sample.population,
            members=len(source),
            averaged=len(source) > 1 and not obstacle,
            notes=notes,
            figures={name: float(value) for name, value in result.figures.items()},
            history={name: list(map(float, values)) for name, values in result.history.items()},
            layer_shifts=result.layer_shifts,
        )
        return self

    def calibrate(
        self,
        labelled: Any,
        label_fn: LabelFn | None = None,
        features: Sequence[str] = (),
        *,
        same_units: bool | None = None,
    ) -> Self:
        """Fit a `Calibration` to a few labelled samples, in place of any earlier one. Call it after `fit`.

        Args:
            labelled: A loader, a data set or one batch, with 3 or more samples. The labels may be in the model's units
                or in others, such as screen points; `predict` then gives those.
            label_fn: Selects the label from a batch.
            features: Keys of the batch that the map may use too, such as `["face_size"]`. From then on `predict` needs
                them in its batches, and `pipeline` as keyword arguments.
            same_units: Whether the model already predicts these labels, column for column. By default the samples
                decide.
        """
        self._pipeline = fit_calibration(
            self._pipeline, self._options, self._merged_profile, labelled, label_fn, features, same_units
        )
        return self

    @overload
    def predict(self, data: Any, return_std: Literal[False] = False) -> Tensor: ...
    @overload
    def predict(self, data: Any, return_std: Literal[True]) -> tuple[Tensor, Tensor]: ...
    def predict(self, data: Any, return_std: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """Return the prediction for a loader or a batch, on the CPU.

        Args:
            data: A loader, a data set or one batch.
            return_std: Also return the members' standard deviation (divisor K - 1), in the same shape and units.
        """
        if return_std:
            check_member_count(self._members, 2, "return_std")
        if (pipeline := self._pipeline).model.training:
            pipeline.eval()
        step: Step = partial(_predict_inputs, pipeline, self._members if return_std else None)
        if not (return_std or self._is_exposed or self._merge_obstacle):
            if self._runner is None or self._runner[0] is not pipeline:
                self._runner = pipeline, InferenceRunner(step, pipeline)
            step = self._runner[1]
        modules = nn.ModuleList([pipeline, self._members]) if return_std else pipeline
        prediction, *spread = predict_batches(step, modules, data, self.binder, self._options)
        return (prediction, spread[0]) if return_std else prediction

    def predict_interval(self, data: Any, coverage: float = 0.9) -> tuple[Tensor, Tensor]:
        """Return the lower and upper bounds of each predicted value. It needs a calibration, but only one checkpoint.

        Args:
            data: A loader, a data set or one batch.
            coverage: The probability that a value of the label lies between its bounds.
        """
        if self.calibration is None:
            raise ArgumentError("A prediction interval needs labelled samples.", "Call adapter.calibrate first.")
        margin = self.calibration.compute_margin(coverage).cpu()
        prediction = self.predict(data)
        return prediction - margin, prediction + margin

    def stream(self) -> Stream:
        """Return a `Stream`, which starts from the present weights and calibration, and follows a changing sensor."""
        is_fitted = self._report is not None and self._report.changed
        source = self._build_pipeline(self._source, self._merge_obstacle).model if is_fitted else None
        return Stream(self._pipeline, source, self._merged_profile, self._options, self.output_kind)

    def create_baseline(self) -> Self:
        """Return an adapter that predicts as this one did before `fit` and `calibrate`, with the same enhancer."""
        baseline = copy.copy(self)
        baseline._members, baseline._report, baseline._own_configs = self._source, None, frozenset()
        baseline._pipeline = self._build_pipeline(self._source, self._merge_obstacle)
        return baseline

    @property
    def model(self) -> nn.Module:
        """One plain module of your own class, in eval mode, with the same state-dict keys.

        It holds no enhancer and no calibration.

        Raises:
            MergeError: If the members cannot be averaged, as when they were trained from different seeds.
        """
        if self._merge_obstacle:
            raise create_merge_error(self._merge_obstacle)
        return self._expose_pipeline().model

    @property
    def pipeline(self) -> nn.Module:
        """What `predict` runs, as one module: it takes the model's arguments, and any features by keyword."""
        return self._expose_pipeline()

    @property
    def fitted_pipeline(self) -> nn.Module:
        """`pipeline`, for reading only: `predict` keeps its fused weights."""
        return self._pipeline

    @property
    def calibration(self) -> Calibration | None:
        """What `calibrate` fitted, if anything. Assign one to switch user, or None to clear it.

        Raises:
            FileFormatError: If the assigned calibration was fitted to other weights.
        """
        return self._pipeline.calibration

    @calibration.setter
    def calibration(self, calibration: Calibration | None) -> None:
        self._pipeline = assign_calibration(self._pipeline, calibration, self._options.device)

    @property
    def members(self) -> CheckpointEnsemble:
        """The adapted checkpoints."""
        self._members = self._unshare_members(self._members)
        return self._members

    @property
    def enhancer(self) -> nn.Module | None:
        """The frozen clone of the enhancer, if there is one."""
        return None if self._enhancer is None else self._expose_pipeline().enhancer

    @property
    def report(self) -> Report:
        """What the last `fit` measured and decided."""
        if self._report is None:
            raise ArgumentError("There is no report before a fit.", "Call adapter.fit(target_loader) first.")
        return self._report

    @property
    def options(self) -> RuntimeOptions:
        return self._options

    @property
    def binder(self) -> Binder:
        return self._pipeline.binder

    @property
    def output_kind(self) -> OutputKind:
        report = None if self.calibration is None else self.calibration.report
        return self._source.output_kind if report is None or report.same_units else "converted"

    def __repr__(self) -> str:
        return f"SourceFreeAdapter({self._source!r}, method={self._method_name!r}, fitted={self._report is not None})"

    @cached_property
    def _pipeline(self) -> Pipeline:
        """Built on first use, so that a fit does not pay for the unadapted one."""
        return self._build_pipeline(self._members, self._merge_obstacle)

    @property
    def _merged_profile(self) -> Profile | None:
        """The profile names the layers of one model, so it does not apply to members that have no average."""
        return None if self._merge_obstacle else self._source.profile

    def _expose_pipeline(self) -> Pipeline:
        self._is_exposed, self._runner = True, None
        return self._pipeline

    def _prepare_input(self, sample: Sample) -> tuple[AdaptationInput, str | None]:
        """Return the method's input, and the reason why the members cannot be averaged, if there is one."""
        members, samples = list(self._source), [batch.inputs for batch in sample.batches]
        # Another module may be a preprocessing step, before which the source's images would differ too.
        unrestored = samples if isinstance(self._enhancer, GazeKeepingEnhancer) else []
        if self._enhancer is not None:
            enhance = partial(apply_enhancer, self._enhancer)
            samples = BatchSplitter(ENHANCER_BATCH_SIZE).run_with_oom_retry(
                lambda parts: collate(map(enhance, parts)), samples
            )
        merged = members[0] if len(members) == 1 else average_weights(members)
        obstacle = probe_merge(members, merged, samples[0], self._options.output_fn)
        average, profile = None if obstacle else merged, self._source.profile
        return AdaptationInput(members, average, samples, profile, self._options, unrestored), obstacle

    def _wrap_members(self, models: list[nn.Module]) -> CheckpointEnsemble:
        source = self._source
        problems = [diff_state_dicts(get_weights(source[0]), get_weights(model)) for model in models]
        if len(models) != len(source) or any(problems):
            raise ModelError(
                f"The method must return {len(source)} modules with the source's architecture; got {len(models)}. "
                f"{max(problems, default='')}"
            )
        return source.replace_members([model.to(self._options.device).eval() for model in models])

    def _unshare_members(self, members: CheckpointEnsemble) -> CheckpointEnsemble:
        """Return members that the user may modify: `members`, or clones if they share a tensor with the source."""
        if set(map(id, list_tensors(members))).isdisjoint(map(id, list_tensors(self._source))):
            return members
        return members.replace_members(list(map(clone_module, members)))

    def _build_pipeline(self, members: CheckpointEnsemble, obstacle: str | None) -> Pipeline:
        if obstacle:
            return Pipeline(self._unshare_members(members), self._enhancer, None, self._source.binder)
        return Pipeline(average_weights(list(members)), self._enhancer, self._options.output_fn, self._source.binder)

    def _pack(self) -> tuple[Config, Tensors, str]:
        return pack_adapter(self)

    @classmethod
    def _unpack(cls, config: Config, tensors: Tensors, model: ModelOrFactory | None, **options: Any) -> Self:
        return unpack_adapter(cls, config, tensors, model, options)
