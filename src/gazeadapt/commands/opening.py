"""Opens the model that a command names, with a `Preprocessing` as its `input_fn`."""

import re
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Unpack

from torch import nn

from gazeadapt.adversarial import DomainAdversarialAE
from gazeadapt.calibration import Calibration
from gazeadapt.commands.factories import call_factory
from gazeadapt.commands.options import ModelOptions, list_checkpoints, reject_options, select_options
from gazeadapt.datasets.reader import FACE_SIZE
from gazeadapt.ensemble.checkpoint_ensemble import CheckpointEnsemble, check_enhancer_not_required
from gazeadapt.ensemble.stored_model import IMAGE_SIZE_KEY, PREPROCESSING_KEY
from gazeadapt.errors import ArgumentError, FileFormatError
from gazeadapt.hub.remote import HUB_ID, PathLike, fetch_model
from gazeadapt.hub.store import CONFIG, read_config
from gazeadapt.models import Estimator, Preprocessing, load_model
from gazeadapt.models.predictor import Predictor
from gazeadapt.models.preprocessing import STANDARD_ORDER
from gazeadapt.models.table import TABLE, resolve_model_name
from gazeadapt.source_free import SourceFreeAdapter

Model = CheckpointEnsemble | SourceFreeAdapter | DomainAdversarialAE
CLASSES: dict[str, Any] = {cls.__name__: cls for cls in (CheckpointEnsemble, SourceFreeAdapter, DomainAdversarialAE)}
RUNTIME_OPTIONS = ("device", "seed", "progress")


def open_model(model: PathLike, *, calibration: PathLike | None = None, **options: Unpack[ModelOptions]) -> Model:
    """Open a trained model as the commands do. Its `options.input_fn` is a `Preprocessing`.

    Args:
        model: A saved directory, a reference name, `module:function` or `file.py:function`, or a Hub id.
        calibration: A file that `calibrate` wrote for this model.
        **options: See `ModelOptions`.
    """
    opened = load_any_model(model, select_options(options, ModelOptions))
    if isinstance(opened, CheckpointEnsemble):
        check_enhancer_not_required(opened)
        if isinstance(member := opened[0], Estimator) and not member.is_trained:
            raise _create_untrained_error(model)
    if calibration is not None:
        opened = as_adapter(opened)
        opened.calibration = Calibration.load(calibration)
    return opened


def get_preprocessing(model: Predictor) -> Preprocessing:
    preprocessing = model.options.input_fn
    assert isinstance(preprocessing, Preprocessing)
    return preprocessing


def predicts_gaze(model: Predictor) -> bool:
    return model.output_kind != "converted" and not get_preprocessing(model).not_gaze


def get_source_members(model: Model) -> CheckpointEnsemble:
    """Return the checkpoints from before any source-free fit."""
    if isinstance(model, DomainAdversarialAE):
        return CheckpointEnsemble(model.model, **model.options.to_dict())
    return model.create_baseline().members if isinstance(model, SourceFreeAdapter) else model


def as_adapter(model: Model, **changes: Any) -> SourceFreeAdapter:
    """Return `model` if it is an adapter, or else an unfitted one around it, with `changes` to its options."""
    if isinstance(model, SourceFreeAdapter):
        return model
    return SourceFreeAdapter(get_source_members(model), **model.options.to_dict(**changes))


def load_any_model(
    model: PathLike, options: dict[str, Any], outputs: int | None = None, scratch: bool = False
) -> Model:
    """For training, `outputs` allows untrained weights and sizes a new head, and `scratch` downloads no weights."""
    text, path, reference = str(model), Path(model).expanduser(), None
    checkpoints = list_checkpoints(options)
    if not (path / CONFIG).is_file():
        with suppress(ValueError):
            reference = resolve_model_name(text)
    if scratch and (reference is None or checkpoints):
        raise ArgumentError("--from-scratch applies only to a reference name without --checkpoints.")
    if not checkpoints:
        reject_options(options, ["last"], "There are no --checkpoints")
    if reference is None and (path.exists() or not re.fullmatch(r".*:[\w.]*", text)):
        return _load_saved_model(text, options)
    reject_options(options, ["factory", "revision"], f"{model} is not a saved directory or Hub id")
    template: nn.Module
    if reference is None:
        template = call_factory(text, options.get("seed", 0), require_trained=not (outputs or checkpoints))
    elif len(checkpoints) == 1 and not Path(checkpoints[0]).expanduser().is_dir():  # perhaps an ImageNet classifier
        template = load_model(reference, checkpoints.pop(), outputs=outputs or 2)
    elif TABLE[reference].imagenet and not (outputs or checkpoints):
        raise _create_untrained_error(model)
    else:
        template = load_model(reference, pretrained=not (checkpoints or scratch), outputs=outputs or 2)
    settings = _create_settings(Preprocessing(), options, template.name if isinstance(template, Estimator) else None)
    if not checkpoints:
        return CheckpointEnsemble(template, **settings)
    sources = checkpoints if len(checkpoints) > 1 else checkpoints[0]
    return CheckpointEnsemble.from_checkpoints(template, sources, options.get("last"), **settings)


def _create_settings(base: Preprocessing, options: dict[str, Any], reference: str | None) -> dict[str, Any]:
    """Return the model's constructor options: `base` with what the user, and any reference model, declares."""
    declared = {field.name: options.get(field.name, False) for field in fields(base)}
    preprocessing = replace(base, **{name: value for name, value in declared.items() if value is not False})
    if reference is not None:
        if preprocessing.output_fn or preprocessing.bgr or (preprocessing.mean, preprocessing.std) != ((0,), (1,)):
            problem = f"{reference} does its own preprocessing and gives (pitch, yaw) in radians."
            raise ArgumentError(problem, "Omit --bgr, --mean, --std, --order and --degrees.")
        default_size = None if TABLE[resolve_model_name(reference)].imagenet else FACE_SIZE
        preprocessing = replace(preprocessing, size=preprocessing.size or default_size, order=STANDARD_ORDER)
    return {"input_fn": preprocessing} | {name: options[name] for name in RUNTIME_OPTIONS if name in options}


def _load_saved_model(source: str, options: dict[str, Any]) -> Model:
    if (path := Path(source).expanduser()).exists() and path.suffix != ".json" and not (path / CONFIG).is_file():
        raise FileFormatError(
            f"{source} is not a directory that gazeadapt saved. For checkpoints, give the architecture as the model: "
            f"file.py:function --checkpoints {source}. A Python file needs its :function."
        )
    if not path.exists() and not HUB_ID.fullmatch(source):
        raise FileNotFoundError(
            f"There is no model {source!r}. Give a saved directory, a Hub id (owner/name), file.py:function, "
            f"module:function, or one of: {', '.join(TABLE)}."
        )
    reject_options(options, ["checkpoints"], f"{source} is a saved model, with its own weights")
    config = read_config(path := fetch_model(source, options.get("revision")))
    if (cls := CLASSES.get(str(config.get("class")))) is None:
        raise FileFormatError(f"{source} holds a {config.get('class')!r}; expected one of {[*CLASSES]}.")
    saved = Preprocessing.from_config(config[PREPROCESSING_KEY]) if PREPROCESSING_KEY in config else None
    restorable = {"model": True, "input_fn": saved, "output_fn": saved and saved.output_fn}
    if custom := [name for name in config.get("needs", []) if not restorable.get(name)]:
        raise ArgumentError(f"{source} was saved with your own {custom[0]}, so only from_pretrained can open it.")
    base = saved or Preprocessing(size=config.get(IMAGE_SIZE_KEY))
    settings = _create_settings(base, options, (config.get("reference") or {}).get("name"))
    requested = settings["input_fn"]
    for name, value in vars(saved).items() if saved else ():
        if value not in (None, getattr(requested, name)):
            problem = f"{source} was saved with {name}={value}, and the options ask for {getattr(requested, name)}."
            raise ArgumentError(problem, "Omit the option, or start again from the checkpoints.")
    if config.get("calibration") and requested.output_fn != (saved and saved.output_fn):
        raise ArgumentError(f"{source} was calibrated on its outputs as they are.", "Omit --order and --degrees.")
    template = call_factory(options["factory"], 0) if "factory" in options else None
    loaded: Model = cls.from_pretrained(path, template, **settings)
    return loaded


def _create_untrained_error(name: object) -> ArgumentError:
    problem = f"The head of {name} is untrained, so it would predict the same for every image."
    return ArgumentError(problem, "Give trained weights with --checkpoints, or run `gazeadapt train`.")
