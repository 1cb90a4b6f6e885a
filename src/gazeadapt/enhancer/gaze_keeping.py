"""GazeKeepingEnhancer."""

from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self, Unpack

from torch import Tensor, nn

from gazeadapt._checks import check_count, check_non_negative
from gazeadapt._data.batches import Inputs
from gazeadapt._data.binder import Binder, InputFn
from gazeadapt._data.labels import LabelFn
from gazeadapt._data.loaders import peek_batches
from gazeadapt._data.sampling import draw_sample
from gazeadapt._torch.cuda_graphs import is_recording_graph
from gazeadapt._torch.enhancing import call_enhancer, find_image
from gazeadapt._torch.modules import (
    Device,
    ModelOrFactory,
    build_module,
    clone_frozen,
    clone_module,
    enable_rnn_gradients,
    get_weights,
    set_weights,
)
from gazeadapt._torch.options import RuntimeOptions
from gazeadapt._torch.outputs import OutputFn, check_finite
from gazeadapt._torch.rng import isolate_torch_state, seed_rngs
from gazeadapt._torch.tensors import Tensors, add_prefix, select_by_prefix
from gazeadapt._training.loader import ResumableLoader
from gazeadapt._training.task import History, TrainingConfig, TrainingOptions
from gazeadapt._training.trainer import Trainer
from gazeadapt.enhancer.compact import CompactNet
from gazeadapt.enhancer.degradations import degrade
from gazeadapt.enhancer.loss_networks import UNetDiscriminator, load_vgg19
from gazeadapt.enhancer.networks import Network, build_network, describe_network, rebuild_network
from gazeadapt.enhancer.normalization import Normalization, PerChannel, create_image_binder
from gazeadapt.enhancer.quality import Camera, Quality, measure_quality
from gazeadapt.enhancer.training import EnhancerTask, GazeLosses
from gazeadapt.ensemble.resolving import resolve_module
from gazeadapt.ensemble.stored_model import build_template, describe_model
from gazeadapt.errors import ArgumentError, BatchError, ModelError
from gazeadapt.hub.mixin import HubMixin, list_required_arguments, restore_weights
from gazeadapt.hub.store import Config

STEPS, BATCH_SIZE, LR = 20_000, 16, 1e-4
COMPACT_LR = 5e-4  # it is not pretrained
SAMPLE_COUNT, SAMPLE_BATCH_SIZE = 96, 8  # small batches, since a batch shares its kinds of degradation


@dataclass
class _TrainingParts:
    """What only training needs. Not an nn.Module, so that none of it is in the enhancer's state dict."""

    estimator: nn.Module | None
    perceptual: nn.Module | str | None
    discriminator: nn.Module | str | None
    # The config and weights of an estimator that was loaded without its class, to be saved again.
    stored_estimator: tuple[Config | None, Tensors] = field(default_factory=lambda: (None, {}))


class GazeKeepingEnhancer(nn.Module, HubMixin):
    """Restores degraded images without moving the gaze that an estimator reads from them. Call it on a batch of images.

    Args:
        estimator: The trained model whose predictions are to be kept: a module, checkpoints, which are merged, or a
            reference model's name. It is cloned and frozen. Only `fit` needs one.
        network: `"compact"`; `"realesrgan"`, with weights from the Hub; the path of an official Real-ESRGAN x4 or x2
            file; or a module of your own that maps images in 0..1 to the same shape.
        mean: What your loaders subtract from images in 0..1: one number, or one for each channel.
        std: What they then divide by. The enhancer's output is normalised as its input is.
        perceptual: `"vgg19"`, with weights from the Hub; a module from RGB in 0..1 to one or more feature maps; or
            None to leave that loss out.
        discriminator: `"unet"`; a module from RGB in 0..1 to logits; or None to leave the adversarial loss out.
        input_fn: Converts a batch of any loader to the estimator's input.
        output_fn: Converts the estimator's output to the prediction tensor.
        device: Where the work runs. The default is CUDA where it is available.
        seed: Seeds the initial weights, the order of the samples and their degradations.
        progress: Whether long calls show a progress bar.

    Attributes:
        history: The step, loss terms and validation metrics of each epoch of the last training call.
    """

    def __init__(
        self,
        estimator: Any = None,
        network: Network = "compact",
        *,
        mean: PerChannel = 0.0,
        std: PerChannel = 1.0,
        perceptual: nn.Module | Literal["vgg19"] | None = "vgg19",
        discriminator: nn.Module | Literal["unet"] | None = "unet",
        input_fn: InputFn | None = None,
        output_fn: OutputFn | None = None,
        device: Device = None,
        seed: int = 0,
        progress: bool = True,
    ):
        super().__init__()
        for name, value, default in (("perceptual", perceptual, "vgg19"), ("discriminator", discriminator, "unet")):
            if not isinstance(value, nn.Module | None) and value != default:
                raise ArgumentError(f"{name} must be {default!r}, a module or None; got {value!r}.", arguments=[name])
        self._options = RuntimeOptions.create(estimator, input_fn, output_fn, device, seed, progress)
        parts = [clone_module(part) if isinstance(part, nn.Module) else part for part in (perceptual, discriminator)]
        module = None if estimator is None else resolve_module(estimator, self._options)
        self._parts = _TrainingParts(module, perceptual=parts[0], discriminator=parts[1])
        self.pixels = Normalization(mean, std)
        with seed_rngs(seed):
            self.network = build_network(network)
        self.history: History = []
        self._report: Quality | None = None
        self.to(self._options.device).eval()

    @property
    def options(self) -> RuntimeOptions:
        return replace(self._options, device=self.pixels.mean.device)

    def forward(self, images: Tensor) -> Tensor:
        """Enhance RGB or grey images, (N, C, H, W), with sides of at least 8. Shape, range and type stay the same."""
        unit = self.pixels.to_unit(images)
        restored = (
            self.network(unit)
            if is_recording_graph()
            else check_finite(call_enhancer(self.network, unit), Inputs((unit,), {}))
        )
        return self.pixels.from_unit(restored).to(images)

    def pretrain(
        self,
        high_quality: Any,
        epochs: int | None = None,
        *,
        steps: int | None = None,
        lr: float | None = None,
        batch_size: int = BATCH_SIZE,
        validation: Any = None,
        label_fn: LabelFn | None = None,
        **options: Unpack[TrainingOptions],
    ) -> Self:
        """Learn to restore `high_quality` images from degraded versions of them, as Real-ESRGAN does.

        Args:
            high_quality: A loader, a data set or a tensor of high-quality images. Anything else in a batch is ignored.
            epochs: Passes over them.
            steps: The number of steps, in place of `epochs`. With neither, it is 20,000.
            lr: Adam's learning rate: by default 5e-4 for the compact network, and Real-ESRGAN's 1e-4 for any other.
                The first 70% of the run uses the pixel loss alone, at twice this rate.
            batch_size: For data that is not a loader; a loader keeps its own.
            validation: Other images, on which `history` and `report` are measured.
            label_fn: Accepted as by every training call, and unused: no label is read.
            **options: `folder`, `save_every`, `force_resume` and `mixed_precision`.
        """
        if lr is None:
            lr = COMPACT_LR if type(self.network) is CompactNet else LR
        config = TrainingConfig(self.options, epochs, _resolve_steps(epochs, steps), lr, batch_size, **options)
        return self._train(config, None, validation, high_quality=(high_quality, self._create_binder(None)))

    def fit(
        self,
        source: Any,
        epochs: int | None = None,
        *,
        high_quality: Any = None,
        steps: int | None = None,
        lr: float = LR,
        batch_size: int = BATCH_SIZE,
        gaze_weight: float = 1.0,
        consistency_weight: float = 1.0,
        validation: Any = None,
        label_fn: LabelFn | None = None,
        **options: Unpack[TrainingOptions],
    ) -> Self:
        """Continue training, now also so that the frozen estimator reads the right gaze from enhanced images.

        Args:
            source: The estimator's labelled training data.
            epochs: Passes over it.
            high_quality: As for `pretrain`, and of a size that the estimator takes. The default is the source's images.
            steps: The number of steps, in place of `epochs`. With neither, it is 20,000.
            lr: Adam's learning rate.
            batch_size: For data that is not a loader; a loader keeps its own.
            gaze_weight: Of the error on enhanced source images (eq. 2). 1 suits outputs in radians.
            consistency_weight: Of the drift on restored high-quality images (eq. 3). 1 suits outputs in radians.
            validation: Other inputs of the estimator, on which `history` and `report` are measured.
            label_fn: Converts a source batch to its label.
            **options: `folder`, `save_every`, `force_resume` and `mixed_precision`.
        """
        check_non_negative("gaze_weight", gaze_weight)
        check_non_negative("consistency_weight", consistency_weight)
        config = TrainingConfig(self.options, epochs, _resolve_steps(epochs, steps), lr, batch_size, **options)
        if (estimator := self._clone_estimator()) is None:
            remedy = "Pass one to GazeKeepingEnhancer, or as model= to from_pretrained."
            raise ArgumentError("fit needs an estimator.", remedy, arguments=["estimator"])
        gaze = GazeLosses(enable_rnn_gradients(estimator), self._options.output_fn, gaze_weight, consistency_weight)
        data = {"source": (source, self._create_binder(estimator).with_labels(label_fn))}
        if high_quality is not None:
            data["high_quality"] = high_quality, self._create_binder(None)
        return self._train(config, gaze, validation, **data)

    def measure(self, data: Any, camera: Camera = degrade, samples: int = SAMPLE_COUNT) -> Quality:
        """Degrade some high-quality images, enhance them, and compare their pixels and their gaze with the originals'.

        Args:
            data: The estimator's inputs; or if there is no estimator, images. No label is read.
            camera: Degrades a batch of images in 0..1. The default is the training's own, in a draw that `seed` fixes.
            samples: How many to draw from `data`.
        """
        check_count("samples", samples)
        with self._isolate_state():
            estimator = self._clone_estimator()
            return self._measure(self.network, self._draw_inputs(data, estimator, samples), estimator, camera)

    @property
    def report(self) -> Quality:
        """What `measure` gave after the last training: on the validation data, or else on the training data."""
        if self._report is None:
            raise ArgumentError("There is no report before training. Call pretrain or fit first, or measure.")
        return self._report

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, so that an image's result never depends on its batch."""
        return super().train(False)

    def __repr__(self) -> str:
        return f"GazeKeepingEnhancer({type(self.network).__name__}, trained={self._report is not None})"

    def _train(
        self, config: TrainingConfig, gaze: GazeLosses | None, validation: Any, **data: tuple[Any, Binder]
    ) -> Self:
        parts, estimator = self._parts, self._clone_estimator()
        with self._isolate_state():
            loaders = {name: ResumableLoader(*pair, config.batch_size) for name, pair in data.items()}
            for name, loader in loaders.items():  # so that a wrong pixel range fails before training
                self._draw_inputs(loader.head, estimator if name == "source" else None, SAMPLE_BATCH_SIZE)
            measured = next(iter(loaders.values())).head if validation is None else peek_batches(validation)[0]
            try:
                batches = self._draw_inputs(measured, estimator, SAMPLE_COUNT)
                self._measure(self.network, batches[:1], estimator)
            except (BatchError, ModelError):
                if gaze is not None:
                    raise
                # Images for pretraining need not have the size, or the other inputs, that the estimator takes.
                batches, estimator = self._draw_inputs(measured, None, SAMPLE_COUNT), None

            def validate(network: nn.Module) -> dict[str, float]:
                metrics = {} if validation is None else asdict(self._measure(network, batches, estimator))
                return {name: value for name, value in metrics.items() if isinstance(value, float)}

            features = load_vgg19() if isinstance(parts.perceptual, str) else parts.perceptual
            discriminator = UNetDiscriminator() if isinstance(parts.discriminator, str) else parts.discriminator
            task = EnhancerTask(self.network, self.pixels, features, discriminator, gaze, config.lr, validate)
            trainer = Trainer(task, config, **loaders)
            trainer.run()
            self._report = self._measure(task.average, batches, estimator)
        set_weights(self.network, get_weights(task.average))
        self.history, parts.discriminator = trainer.history, task.discriminator
        return self

    def _isolate_state(self) -> AbstractContextManager[None]:
        return isolate_torch_state(self._options.seed, self.options.device)

    def _clone_estimator(self) -> nn.Module | None:
        return clone_frozen(self._parts.estimator, self.options.device)

    def _create_binder(self, estimator: nn.Module | None) -> Binder:
        options = self._options
        return create_image_binder(options.input_fn) if estimator is None else options.create_binder(estimator)

    def _draw_inputs(self, data: Any, estimator: nn.Module | None, count: int) -> list[Inputs]:
        sample = draw_sample(data, self._create_binder(estimator), count, self._options.seed, self._options.progress)
        batches = sample.split_inputs(SAMPLE_BATCH_SIZE)
        self.pixels.check_sample([find_image(batch) for batch in batches])
        return batches

    def _measure(
        self, network: nn.Module, batches: list[Inputs], estimator: nn.Module | None, camera: Camera = degrade
    ) -> Quality:
        with self._isolate_state():
            return measure_quality(network, self.pixels, batches, camera, estimator, self._options.output_fn)

    def _pack(self) -> tuple[Config, Tensors, str]:
        options, estimator = self._options, self._parts.estimator
        description, state = self._parts.stored_estimator
        if estimator is not None:
            description, state = describe_model(estimator), get_weights(estimator)
        custom_network = None if get_enhancer_spec(self) else self.network
        config = {
            "needs": list_required_arguments(
                input_fn=options.input_fn, output_fn=options.output_fn, network=custom_network
            ),
            "architecture": type(self.network).__name__,
            "network": describe_network(self.network),
            "estimator": description,
            "seed": options.seed,
            "report": self._report and asdict(self._report),
            "history": self.history,
        }
        return config, get_weights(self) | add_prefix(state, "estimator."), f"{self!r}\n{self._report or ''}"

    @classmethod
    def _unpack(cls, config: Config, tensors: Tensors, model: ModelOrFactory | None, **options: Any) -> Self:
        description, network = config["estimator"], options.pop("network", None)
        if description and (model is not None or description["reference"]):
            model = restore_weights(
                build_template(description, model), select_by_prefix(tensors, "estimator."), "The saved estimator"
            )
        network = build_module(partial(rebuild_network, config["network"]) if network is None else network)
        stored = {"seed": config["seed"], **select_by_prefix(tensors, "pixels.")}
        enhancer = cls(
            model,
            restore_weights(network, select_by_prefix(tensors, "network."), "The saved network"),
            **stored | options,
        )
        enhancer.history, enhancer._report = config["history"], config["report"] and Quality(**config["report"])
        if model is None:
            enhancer._parts.stored_estimator = description, select_by_prefix(tensors, "estimator.")
        return enhancer


def _resolve_steps(epochs: int | None, steps: int | None) -> int | None:
    return STEPS if epochs is None and steps is None else steps


def get_enhancer_spec(enhancer: nn.Module | None) -> Config | None:
    """Return what `rebuild_enhancer` needs; None for a user's own module or network."""
    return describe_network(enhancer.network) if type(enhancer) is GazeKeepingEnhancer else None


def rebuild_enhancer(spec: Config, tensors: Tensors) -> GazeKeepingEnhancer:
    """Return a module to load an enhancer's state dict into."""
    mean, std = tensors["pixels.mean"], tensors["pixels.std"]
    return GazeKeepingEnhancer(None, build_module(partial(rebuild_network, spec)), mean=mean, std=std, device="cpu")
