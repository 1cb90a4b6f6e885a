"""CheckpointEnsemble."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, Self, overload

import torch
from torch import Tensor, nn

from gazeadapt._checks import check_count
from gazeadapt._data.batches import Inputs
from gazeadapt._data.binder import Binder, InputFn
from gazeadapt._data.sampling import draw_sample
from gazeadapt._torch.averaging import average_weights, create_merge_error, find_merge_obstacle
from gazeadapt._torch.modules import (
    Device,
    ModelOrFactory,
    build_module,
    check_batch_independent,
    clone_module,
    clone_with_weights,
    diff_state_dicts,
    get_device_and_dtype,
    get_weights,
)
from gazeadapt._torch.options import RuntimeOptions
from gazeadapt._torch.outputs import OutputFn, call_members, compute_std, reduce_members
from gazeadapt._torch.prediction import predict_batches
from gazeadapt._torch.rng import seed_rngs
from gazeadapt._torch.tensors import Tensors, add_prefix, select_by_prefix
from gazeadapt.ensemble.profile import Profile, check_profile
from gazeadapt.ensemble.stored_model import PredictorMixin, build_template, describe_model, get_custom_model
from gazeadapt.errors import ArgumentError, FileFormatError, ModelError
from gazeadapt.hub.directories import Checkpoint, load_checkpoints
from gazeadapt.hub.mixin import list_required_arguments, restore_weights
from gazeadapt.hub.store import EXTENDED_FORMAT, Config
from gazeadapt.models import Estimator, load_model
from gazeadapt.models.predictor import OutputKind

MERGE_CHECK_SAMPLES = 100


class CheckpointEnsemble(nn.Module, PredictorMixin):
    """Copies of several checkpoints of one architecture. Calling it gives their mean prediction.

    It has a length, and indexing or iterating gives the members, oldest first. They always run in eval mode.

    Args:
        models: The first members, which are cloned: a module, several, or a reference model's name. Another ensemble
            also passes on its profile, `input_fn`, `output_fn`, device and need for an enhancer.
        keep: How many members to hold; the oldest are dropped.
        profile: What `profile_source` recorded. It is saved with the ensemble, and an adapter takes it from there.
        input_fn: Converts a batch to the model's input: a tensor, a tuple of arguments or a mapping.
        output_fn: Converts the model's output to the prediction tensor.
        device: Where the members run. The default is CUDA where it is available.
        seed: Seeds whatever a loader draws at random.
        progress: Whether long calls show a progress bar.

    Attributes:
        history: From `train_source`: the step, loss and validation error of each epoch.
        expects_enhancer: Whether `train_source` trained the members through an enhancer.
    """

    profile: Profile | None
    expects_enhancer: bool

    def __init__(
        self,
        models: nn.Module | Iterable[nn.Module] | str = (),
        keep: int | None = None,
        *,
        profile: Profile | None = None,
        input_fn: InputFn | None = None,
        output_fn: OutputFn | None = None,
        device: Device = None,
        seed: int = 0,
        progress: bool = True,
    ):
        super().__init__()
        if keep is not None:
            check_count("keep", keep)
        parent = models if isinstance(models, CheckpointEnsemble) else None
        self._options = RuntimeOptions.create(parent, input_fn, output_fn, device, seed, progress)
        self.keep = None if keep is None else int(keep)
        self.profile = parent.profile if profile is None and parent is not None else profile
        self.expects_enhancer = parent is not None and parent.expects_enhancer
        self.history: list[dict[str, float]] = []
        self.members = nn.ModuleList()
        for model in _list_modules(models):
            self.add(model)
        self.eval()

    @classmethod
    def from_checkpoints(
        cls,
        model: ModelOrFactory | str,
        checkpoints: Checkpoint | Iterable[Checkpoint],
        last: int | None = None,
        **options: Any,
    ) -> Self:
        """Load checkpoints, strictly, into copies of `model`. No code in a file is run.

        Args:
            model: A module of the checkpoints' architecture, a function that builds one, or a reference model's name.
            checkpoints: A directory, read in natural order (epoch 9 before epoch 10); or files or state dicts, in the
                order given.
            last: Load only this many, from the end.
            **options: As for the constructor.
        """
        if last is not None:
            check_count("last", last)
        template = load_model(model, pretrained=False) if isinstance(model, str) else build_module(model)
        ensemble = cls(**options)
        for state in load_checkpoints(template, checkpoints, last):
            ensemble.add(clone_with_weights(template, state))
        return ensemble

    @property
    def device(self) -> torch.device:
        """Where the members are."""
        return get_device_and_dtype(self[0])[0] if self.members else self._options.device

    @property
    def options(self) -> RuntimeOptions:
        return replace(self._options, device=self.device)

    @property
    def binder(self) -> Binder:
        check_member_count(self, 1, "A prediction")
        return self._options.create_binder(self[0])

    @property
    def pipeline(self) -> nn.Module:
        return self

    @property
    def output_kind(self) -> OutputKind:
        is_declared = is_reference_gaze_model(next(iter(self), None))
        return "gaze" if is_declared and self._options.output_fn is None else "unknown"

    def add(self, model: nn.Module) -> Self:
        """Take a snapshot of `model`, as at the end of an epoch. It does not affect training."""
        if isinstance(model, nn.Module) and any(layer is self for layer in model.modules()):
            raise ModelError(
                f"This {type(model).__name__} holds the ensemble, so each snapshot would hold all earlier ones. "
                "Keep the ensemble outside the model, as in a callback."
            )
        check_batch_independent(member := clone_module(model, self.device))
        if self.members and (
            problem := diff_state_dicts(get_weights(self[0]), get_weights(member)) or _diff_layer_types(self[0], member)
        ):
            raise ModelError(
                f"This {type(member).__name__} differs in architecture from the ensemble's first member ({problem}). "
                "Members must be checkpoints of one model."
            )
        self.members.append(member)
        if self.keep is not None and len(self) > self.keep:
            del self.members[0]
        return self

    def replace_members(self, members: list[nn.Module]) -> "CheckpointEnsemble":
        """Return an ensemble with the same settings that holds `members` themselves, not clones."""
        ensemble = CheckpointEnsemble(profile=self.profile, **self.options.to_dict())
        ensemble.members.extend(members)
        ensemble.expects_enhancer = self.expects_enhancer
        return ensemble

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return the mean prediction, from the arguments that a member takes."""
        return reduce_members(self.outputs(Inputs(args, kwargs)))[0]

    def outputs(self, inputs: Inputs) -> Tensor:
        """Return every member's prediction, stacked along a new first dimension."""
        check_member_count(self, 1, "A prediction")
        return call_members(self, inputs, self._options.output_fn)

    @overload
    def predict(self, data: Any, return_std: Literal[False] = False) -> Tensor: ...
    @overload
    def predict(self, data: Any, return_std: Literal[True]) -> tuple[Tensor, Tensor]: ...
    def predict(self, data: Any, return_std: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """Return the mean prediction for a loader or a batch, on the CPU.

        Args:
            data: A loader, a data set or one batch.
            return_std: Also return the members' standard deviation (divisor K - 1), in the same shape and units.
        """
        if return_std:
            check_member_count(self, 2, "return_std")

        def step(inputs: Inputs) -> list[Tensor]:
            mean, deviations = reduce_members(self.outputs(inputs))
            return [mean, compute_std(deviations)] if return_std else [mean]

        mean, *std = predict_batches(step, self, data, self.binder, self._options)
        return (mean, std[0]) if return_std else mean

    def merge(self, data: Any = None) -> nn.Module:
        """Return one module of the members' own class that holds their mean weights.

        Args:
            data: Unlabelled samples. With them, the average is judged by its predictions as well as its weights.

        Raises:
            MergeError: If the average would be a broken model, as it is for models trained from different seeds.
        """
        check_member_count(self, 1, "A merge")
        batches, options = [], self._options
        if data is not None:
            with seed_rngs(options.seed):
                batches = draw_sample(
                    data, self.binder, MERGE_CHECK_SAMPLES, options.seed, options.progress
                ).split_inputs()
        merged = average_weights(list(self))
        if obstacle := find_merge_obstacle(list(self), merged, batches, options.output_fn):
            raise create_merge_error(obstacle)
        return merged

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, so that a sample's prediction never depends on its batch."""
        return super().train(False)

    def __len__(self) -> int:
        return len(self.members)

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self.members)

    def __getitem__(self, index: int) -> nn.Module:
        return self.members[index]

    def __repr__(self) -> str:
        return f"CheckpointEnsemble({len(self)} x {type(self[0]).__name__})" if self.members else "CheckpointEnsemble()"

    def _pack(self) -> tuple[Config, Tensors, str]:
        check_member_count(self, 1, "Saving")
        config = describe_model(self[0]) | {
            "needs": list_required_arguments(
                model=get_custom_model(self[0]), input_fn=self._options.input_fn, output_fn=self._options.output_fn
            ),
            "members": len(self),
            "keep": self.keep,
            "seed": self._options.seed,
            "history": self.history,
            "expects_enhancer": self.expects_enhancer,
        }
        if self.profile is not None and self.profile.factors:
            config["format_version"] = EXTENDED_FORMAT
        return config, add_prefix(get_weights(self.members), "members.") | pack_profile(self), repr(self)

    @classmethod
    def _unpack(cls, config: Config, tensors: Tensors, model: ModelOrFactory | None, **options: Any) -> Self:
        template = build_template(config, model)
        members = (restore_weights(template, state, "The saved model") for state in get_member_states(config, tensors))
        stored = {"keep": config["keep"], "seed": config["seed"], "profile": unpack_profile(tensors)}
        ensemble = cls(members, **stored | options)
        ensemble.history, ensemble.expects_enhancer = config["history"], config["expects_enhancer"]
        return ensemble


def _list_modules(models: Any) -> Iterable[Any]:
    if isinstance(models, str):
        return [load_model(models)]
    if isinstance(models, nn.ModuleList | CheckpointEnsemble):
        return models
    # A Sequential is iterable too, but its layers are not members.
    return models if isinstance(models, Iterable) and not isinstance(models, nn.Module | Mapping) else [models]


def is_reference_gaze_model(model: nn.Module | None) -> bool:
    """Return True if `model` is known to map images to radians."""
    return isinstance(model, Estimator) and model.spec["convention"] is not None


def check_member_count(ensemble: CheckpointEnsemble, minimum: int, purpose: str) -> None:
    if len(ensemble) < minimum:
        raise ArgumentError(
            f"{purpose} needs {minimum} or more checkpoints; got {len(ensemble)}.",
            "Collect them with CheckpointEnsemble.from_checkpoints or ensemble.add.",
            arguments=["checkpoints"],
        )


def check_enhancer_not_required(model: object) -> None:
    if isinstance(model, CheckpointEnsemble) and model.expects_enhancer:
        raise ArgumentError(
            "These checkpoints were trained through an enhancer, and expect its output.",
            "Use them as SourceFreeAdapter(ensemble, enhancer=enhancer), with torch.nn.Identity() if your images are "
            "enhanced.",
            arguments=["enhancer"],
        )


def get_member_states(config: Config, tensors: Tensors) -> list[Tensors]:
    """Return each member's saved weights."""
    indices = {name.split(".")[0] for name in select_by_prefix(tensors, "members.")}
    count = len(indices) or 1  # a model may have no weights
    if config["members"] != count:
        raise FileFormatError(
            f"The saved model is corrupt: it lists {config['members']!r} members and holds {count}. Copy it again."
        )
    return [select_by_prefix(tensors, f"members.{index}.") for index in range(count)]


def pack_profile(ensemble: CheckpointEnsemble) -> Tensors:
    if ensemble.profile is None:
        return {}
    check_profile(ensemble.profile, ensemble)
    return add_prefix(ensemble.profile.tensors(), "profile.")


def unpack_profile(tensors: Tensors) -> Profile | None:
    stored = select_by_prefix(tensors, "profile.")
    return Profile.from_tensors(stored) if stored else None


def _diff_layer_types(first: nn.Module, member: nn.Module) -> str:
    """Describe a layer whose type differs, which the weights do not show for ReLU and Tanh; or return no text."""
    type_names = {name: type(layer).__name__ for name, layer in first.named_modules() if name}
    for name, layer in member.named_modules():
        if name in type_names and type(layer).__name__ != type_names[name]:
            return f"layer {name} is {type(layer).__name__}, not {type_names[name]}"
    return ""
