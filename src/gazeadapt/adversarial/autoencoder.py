"""DomainAdversarialAE."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, Self, Unpack

import torch
from torch import Tensor, nn

from gazeadapt._data.batches import Inputs, split_batches
from gazeadapt._data.binder import Binder, InputFn
from gazeadapt._data.labels import LabelFn
from gazeadapt._data.loaders import DEFAULT_BATCH_SIZE
from gazeadapt._data.sampling import Sample, draw_sample
from gazeadapt._torch.modules import (
    Device,
    ModelOrFactory,
    clone_with_weights,
    diff_state_dicts,
    get_changed_weights,
    get_weights,
    set_weights,
)
from gazeadapt._torch.options import RuntimeOptions
from gazeadapt._torch.outputs import OutputFn, compute_rms
from gazeadapt._torch.prediction import predict_batches
from gazeadapt._torch.rng import isolate_torch_state
from gazeadapt._torch.tensors import Tensors, select_by_prefix
from gazeadapt._training.loader import ResumableLoader
from gazeadapt._training.task import History, TrainingConfig, TrainingOptions
from gazeadapt._training.trainer import Trainer
from gazeadapt.adversarial.domains import InputAligner, create_target_loader
from gazeadapt.adversarial.latents import encode, find_main_input, resolve_feature_layer
from gazeadapt.adversarial.networks import Heads
from gazeadapt.adversarial.preparation import build_heads, build_teacher, compute_label_deviations, correct_remainder
from gazeadapt.adversarial.training import FINAL_LR_FRACTION, AutoencoderTask, Objective
from gazeadapt.ensemble import CheckpointEnsemble
from gazeadapt.ensemble.checkpoint_ensemble import check_enhancer_not_required
from gazeadapt.ensemble.resolving import resolve_module
from gazeadapt.ensemble.stored_model import PredictorMixin, build_template, describe_model, get_custom_model
from gazeadapt.ensemble.supervised import Learner, allow_untrained_head
from gazeadapt.errors import ArgumentError, BatchError, DivergenceError, FileFormatError
from gazeadapt.hub.mixin import list_required_arguments, restore_weights
from gazeadapt.hub.store import Config
from gazeadapt.models import Estimator
from gazeadapt.models.image_size import find_image_size
from gazeadapt.models.predictor import OutputKind
from gazeadapt.source_free.report import Report, Status

SIZES = ("small", "medium", "large")
METHODS = ("auto", "paper")
PAPER_LR, FINE_TUNING_LR = 1e-3, 3e-4
RECONSTRUCTION_WEIGHT = DOMAIN_WEIGHT = 0.1
BATCH_SIZE, SAMPLE_COUNT = 32, 500
# The paper's loss weights suit gaze in radians and pixels in 0..1, which have about these standard deviations.
LABEL_STD, INPUT_STD = 0.15, 0.25


class DomainAdversarialAE(PredictorMixin):
    """Adapts a regressor to unlabelled samples by training it further on its labelled source data.

    A decoder and a domain classifier are attached to the model's features while it trains. It works on a copy.

    Args:
        model: `"small"`, `"medium"` or `"large"`: the paper's networks, with ImageNet weights from the Hub. Or a
            module, a function that builds one, or a reference model's name. Checkpoints are merged.
        feature_layer: For your own regressor, the name of the layer whose output holds its features.
        method: `"auto"` trains on source images with the target camera's statistics, corrects what remains without
            labels, and changes no weight unless the sensor differs. `"paper"` is the plain objective.
        input_fn: Converts a batch of either loader to the model's input.
        output_fn: Converts the model's output to the prediction tensor.
        device: Where the work runs. The default is CUDA where it is available.
        seed: Seeds the order of the samples, and the decoder's and the classifier's initial weights.
        progress: Whether long calls show a progress bar.

    Attributes:
        history: The step, loss terms, domain accuracy and validation error of each epoch of the last training call.
    """

    def __init__(
        self,
        model: Any = "small",
        feature_layer: str | None = None,
        *,
        method: Literal["auto", "paper"] = "auto",
        input_fn: InputFn | None = None,
        output_fn: OutputFn | None = None,
        device: Device = None,
        seed: int = 0,
        progress: bool = True,
    ):
        if method not in METHODS:
            raise ArgumentError(f"method must be one of {METHODS}; got {method!r}.", arguments=["method"])
        check_enhancer_not_required(model)
        runtime = RuntimeOptions.create(model, input_fn, output_fn, device, seed, progress)
        if isinstance(model, str) and model.lower() in SIZES:
            model = f"autoencoder-{model}"
        self._regressor = CheckpointEnsemble(resolve_module(model, runtime), **runtime.to_dict())
        self._layer, self._method = resolve_feature_layer(self.model, feature_layer), method
        self._binder = self._regressor.binder
        self._heads: Heads | None = None
        self._trained_heads: set[str] = set()
        self._report: Report | None = None
        self.history: History = []

    def pretrain(
        self,
        source: Any,
        epochs: int = 50,
        *,
        steps: int | None = None,
        lr: float | None = None,
        batch_size: int = BATCH_SIZE,
        reconstruction_weight: float = RECONSTRUCTION_WEIGHT,
        validation: Any = None,
        label_fn: LabelFn | None = None,
        **options: Unpack[TrainingOptions],
    ) -> Self:
        """Train on the source alone, with the label and reconstruction losses. A trained regressor can skip this.

        Args:
            source: Labelled data: a loader, a data set, or a tuple or mapping of tensors.
            epochs: Passes over it.
            steps: The number of steps, in place of `epochs`.
            lr: Adam's first learning rate, which falls linearly to a tenth. The default is 1e-3, or 3e-4 for your own
                regressor under `"auto"`.
            batch_size: For data that is not a loader; a loader keeps its own.
            reconstruction_weight: Lambda r in eq. 4. At 0, this trains the paper's gaze-only baseline.
            validation: Labelled data whose error goes into `history` after each epoch.
            label_fn: Converts a source batch to its label.
            **options: `folder`, `save_every`, `force_resume` and `mixed_precision`.
        """
        is_paper_network = isinstance(self.model, Estimator) and self.model.name.startswith("autoencoder")
        default = PAPER_LR if is_paper_network or self._method == "paper" else FINE_TUNING_LR
        config = TrainingConfig(self.options, epochs, steps, default if lr is None else lr, batch_size, **options)
        return self._train(config, Objective(reconstruction_weight), source, None, validation, label_fn)

    def fit(
        self,
        target: Any,
        *,
        source: Any,
        epochs: int = 10,
        steps: int | None = None,
        lr: float | None = None,
        batch_size: int = BATCH_SIZE,
        reconstruction_weight: float | None = None,
        domain_weight: float | None = None,
        validation: Any = None,
        label_fn: LabelFn | None = None,
        **options: Unpack[TrainingOptions],
    ) -> Self:
        """Continue training, on one source and one target batch in each step. Labels in `target` are never read.

        Args:
            target: Unlabelled data, in the same form and size as the source. It restarts whenever it ends.
            source: The model's labelled training data.
            epochs: Passes over the source.
            steps: The number of steps, in place of `epochs`.
            lr: Adam's first learning rate, which falls linearly to a tenth: by default 3e-4, or for `"paper"` 1e-4,
                where `pretrain` ends.
            batch_size: For data that is not a loader; a loader keeps its own.
            reconstruction_weight: Lambda r in eq. 4. By default it is 0.1 for `"paper"`; under `"auto"` the decoder
                learns, and the encoder ignores it.
            domain_weight: Lambda c in eq. 4, with the same default. At 0 too the classifier learns, and the encoder
                ignores it.
            validation: Labelled data whose error goes into `history` after each epoch. It does not affect training.
            label_fn: Converts a source batch to its label.
            **options: `folder`, `save_every`, `force_resume` and `mixed_precision`.

        Raises:
            DivergenceError: If the error on the source doubles, and exceeds half a constant's. The weights are kept.
        """
        if target is None:
            raise TypeError("fit needs target data; got None. To train on the source alone, call pretrain.")
        default = PAPER_LR * FINAL_LR_FRACTION if self._method == "paper" else FINE_TUNING_LR
        config = TrainingConfig(self.options, epochs, steps, default if lr is None else lr, batch_size, **options)
        objective = Objective(
            RECONSTRUCTION_WEIGHT if reconstruction_weight is None else reconstruction_weight,
            DOMAIN_WEIGHT if domain_weight is None else domain_weight,
            is_decoder_detached=self._method == "auto" and reconstruction_weight is None,
            is_classifier_detached=self._method == "auto" and domain_weight is None,
        )
        return self._train(config, objective, source, target, validation, label_fn)

    @property
    def model(self) -> nn.Module:
        """The encoder and gaze decoder alone, or a plain module of your own class; in eval mode."""
        return self._regressor[0]

    @property
    def input_fn(self) -> InputFn | None:
        """As it was passed."""
        return self.options.input_fn

    @property
    def report(self) -> Report:
        """What the last `pretrain` or `fit` measured: the error on translated source samples before and after it."""
        if self._report is None:
            raise ArgumentError("There is no report before a fit. Call pretrain or fit first.")
        return self._report

    @property
    def options(self) -> RuntimeOptions:
        return self._regressor.options

    @property
    def binder(self) -> Binder:
        return self._binder

    @property
    def output_kind(self) -> OutputKind:
        return self._regressor.output_kind

    @property
    def pipeline(self) -> nn.Module:
        """What `predict` runs, as one module: it takes the model's arguments and returns the prediction."""
        return self._regressor.eval()

    def predict(self, data: Any) -> Tensor:
        """Return the prediction for a loader or a batch, on the CPU."""
        return self._regressor.eval().predict(data)

    def latents(self, data: Any) -> Tensor:
        """Return the latents, as (N, width). In the paper's networks, the first 32 of the 128 are the gaze part."""
        return self._map_latents(lambda latents, _: latents, data)

    def reconstruct(self, data: Any) -> Tensor:
        """Return the decoder's output for each sample, in the shape and units of the model's largest input."""
        heads = self._get_trained_heads("decoder", "pretrain or fit, with a reconstruction_weight above 0,")

        def decode(latents: Tensor, inputs: Inputs) -> Tensor:
            if (original := find_main_input(self._create_aligner(inputs)(inputs))) is None:
                raise BatchError(f"The inputs ({inputs}) are integers, such as tokens, which are not decoded.")
            return heads.reconstruct(latents, original)

        return self._map_latents(decode, data)

    def domain_accuracy(self, target: Any, source: Any) -> float:
        """Return the classifier's balanced accuracy: 0.5 if it cannot tell the domains apart, 1 if it always can."""
        heads = self._get_trained_heads("classifier", "fit")

        def classify(latents: Tensor, _: Inputs) -> Tensor:
            logits: Tensor = heads.classifier(heads.prepare_features(latents, standardised=self._method == "auto"))
            return (logits > 0).float()

        return float(self._map_latents(classify, target).mean() + 1 - self._map_latents(classify, source).mean()) / 2

    def __repr__(self) -> str:
        name = self.model.name if isinstance(self.model, Estimator) else type(self.model).__name__
        return f"DomainAdversarialAE({name}, feature_layer={self._layer!r}, method={self._method!r})"

    def _get_trained_heads(self, head: str, call: str) -> Heads:
        if self._heads is None or head not in self._trained_heads:
            raise ArgumentError(f"The {head} has not been trained. Call {call} first.")
        return self._heads

    def _map_latents(self, function: Callable[[Tensor, Inputs], Tensor], data: Any) -> Tensor:
        def step(inputs: Inputs) -> list[Tensor]:
            return [function(encode(self.model, self._layer, inputs, self.options.output_fn)[1], inputs)]

        return predict_batches(step, self.pipeline, data, self.binder, self.options)[0]

    def _create_aligner(self, example: Inputs) -> InputAligner:
        return InputAligner(self.model, self.binder, self.options.output_fn, example)

    def _train(
        self,
        config: TrainingConfig,
        objective: Objective,
        source: Any,
        target: Any,
        validation: Any,
        label_fn: LabelFn | None,
    ) -> Self:
        options = self.options
        with isolate_torch_state(options.seed, options.device), allow_untrained_head():
            learner = Learner(self.model, options, label_fn, validation)
            loaders = {"source": ResumableLoader(source, learner.binder, config.batch_size)}
            if target is not None:
                loaders["target"] = create_target_loader(target, self.binder, config.batch_size)
            sample = draw_sample(loaders["source"].head, learner.binder, SAMPLE_COUNT, options.seed, options.progress)
            drawn = None
            if target is not None and self._method == "auto":
                drawn = draw_sample(loaders["target"].head, self.binder, SAMPLE_COUNT, options.seed, options.progress)
            task, unlabelled = self._create_task(learner, objective, sample, drawn, config.lr)
            if target is not None:
                loaders["target"].min_rows = 1  # it shares the source's pass
                if not task.is_source_only:
                    loaders["source"].min_rows = 1
            measured = [
                replace(batch, inputs=task.prepare_source(batch.inputs))
                for batch in split_batches(sample.batches, BATCH_SIZE)
            ]
            before = learner.compute_error(learner.model, measured)
            trainer = Trainer(task, config, **loaders)
            trainer.run()
            after = learner.compute_error(task.result, measured)
        constant_error = float(compute_label_deviations(sample.batches).abs().mean())
        if target is not None and not after <= max(2 * before, constant_error / 2):
            raise DivergenceError(
                f"The fit diverged: the error on the source rose from {before:.3g} to {after:.3g}.",
                f"The earlier weights are kept. Lower lr (it is {config.lr}) or domain_weight.",
                arguments=["lr", "domain_weight"],
            )
        is_changed = bool(get_changed_weights(task.result, self.model))
        weights = get_weights(task.result)
        if task.is_translated:
            trained = self._regressor.replace_members([clone_with_weights(self.model, weights)])
            weights = correct_remainder(trained, [batch.inputs for batch in measured], unlabelled)
        set_weights(self.model, weights)
        self._image_size = find_image_size(batch.inputs for batch in sample.batches)
        self._heads, self.history = task.heads.eval(), trainer.history
        used = {"decoder": objective.reconstruction_weight > 0, "classifier": target is not None}
        self._trained_heads |= {head for head, is_used in used.items() if is_used}
        self._report = self._create_report(sample, before, after, is_changed)
        return self

    def _create_task(
        self, learner: Learner, objective: Objective, sample: Sample, target: Sample | None, lr: float
    ) -> tuple[AutoencoderTask, list[Inputs]]:
        """Return the task, and the `target` samples in the source's form."""
        regressor = self._regressor.eval()
        label_scale = LABEL_STD / (compute_rms(compute_label_deviations(sample.batches)) or LABEL_STD)
        align = self._create_aligner(sample.split_inputs()[0])
        source = [
            replace(batch, inputs=align(batch.inputs)) for batch in split_batches(sample.batches, DEFAULT_BATCH_SIZE)
        ]
        heads = build_heads(regressor, self._layer, source[0].inputs, self._heads)
        if self._method == "auto":
            input_scale = INPUT_STD / float(heads.input_moments[1])
            objective = replace(objective, label_scale=label_scale, input_scale=input_scale)
        unlabelled = [] if target is None else list(map(align, target.split_inputs()))
        teacher = build_teacher(regressor, source, unlabelled) if unlabelled else None
        name = "autoencoder-pretrain" if target is None else "autoencoder-fit"
        return AutoencoderTask(name, learner, align, self._layer, heads, objective, teacher, lr), unlabelled

    def _create_report(self, sample: Sample, error_before: float, error_after: float, is_changed: bool) -> Report:
        figures = {"source_error_before": error_before, "source_error_after": error_after}
        notes = [f"The mean absolute error on those source samples went from {error_before:.3g} to {error_after:.3g}."]
        if (accuracy := self.history[-1].get("domain_accuracy")) is not None:
            figures["domain_accuracy"] = accuracy
            notes.append(f"The domain classifier's accuracy ended at {accuracy:.2f}, where 0.5 is chance.")
        reason = "source_training" if accuracy is None else "adversarial_training"
        status: Status = "adapted"
        if accuracy is not None and self._method == "auto" and not is_changed:
            status, reason = "no_shift", "no_sensor_shift"
            notes.append("No harmful change of sensor was found, so only the decoder and the classifier were trained.")
        return Report(
            f"autoencoder-{self._method}",
            status,
            reason,
            len(sample),
            sample.population,
            1,
            notes=notes,
            figures=figures,
        )

    def _pack(self) -> tuple[Config, Tensors, str]:
        options, heads = self.options, self._heads
        config = describe_model(self.model) | {
            "needs": list_required_arguments(
                model=get_custom_model(self.model), input_fn=options.input_fn, output_fn=options.output_fn
            ),
            "feature_layer": self._layer,
            "method": self._method,
            "seed": options.seed,
            "heads": None if heads is None else {"latent": heads.latent, "shape": heads.shape},
            "trained_heads": sorted(self._trained_heads),
            "history": self.history,
            "report": self._report and self._report.to_dict(),
        }
        parts = nn.ModuleDict({"model": self.model} | ({} if heads is None else {"heads": heads}))
        return config, get_weights(parts), repr(self)

    @classmethod
    def _unpack(cls, config: Config, tensors: Tensors, model: ModelOrFactory | None, **options: Any) -> Self:
        stored = {name: config[name] for name in ("feature_layer", "method", "seed")}
        autoencoder = cls(
            restore_weights(build_template(config, model), select_by_prefix(tensors, "model."), "The saved model"),
            **stored | options,
        )
        autoencoder.history, autoencoder._trained_heads = config["history"], set(config["trained_heads"])
        autoencoder._report = Report.from_dict(config["report"]) if config.get("report") else None
        if config["heads"] is not None:
            with torch.device("meta"):  # a corrupt config may ask for any size
                heads = Heads(**config["heads"])
            if problem := diff_state_dicts(get_weights(heads), saved := select_by_prefix(tensors, "heads.")):
                raise FileFormatError(f"The saved model is corrupt ({problem}).", "Copy it again.")
            heads.to_empty(device=autoencoder._regressor.device).eval().load_state_dict(saved)
            autoencoder._heads = heads
        return autoencoder
