"""What a saved model records about its architecture and preprocessing, and how both are rebuilt."""

import sys
from abc import abstractmethod
from dataclasses import replace
from typing import Any, Self

from torch import nn

from gazeadapt._checks import Size, parse_size
from gazeadapt._torch.modules import ModelOrFactory, build_module, check_tensor_state
from gazeadapt._torch.options import RuntimeOptions
from gazeadapt._torch.tensors import Tensors
from gazeadapt.errors import FileFormatError
from gazeadapt.hub.card import render_model_card
from gazeadapt.hub.mixin import HubMixin
from gazeadapt.hub.store import Config
from gazeadapt.models import Estimator, Preprocessing, rebuild
from gazeadapt.models.estimator import is_resized
from gazeadapt.models.image_size import ImageSizeCheck

PREPROCESSING_KEY, IMAGE_SIZE_KEY = "images", "image_size"


class PredictorMixin(HubMixin):
    """The Hub methods of a predictor. They save and restore an `input_fn` that is a `Preprocessing`."""

    _image_size: Size | None = None  # of the samples that it was fitted to

    @property
    @abstractmethod
    def options(self) -> RuntimeOptions: ...

    @property
    def predictor(self) -> Self:
        """This object."""
        return self

    def _serialize(self) -> tuple[Config, Tensors, str]:
        config, tensors, summary = self._pack()
        config, preprocessing = {"class": self._get_saved_name()} | config, self.options.input_fn
        size = preprocessing.size if isinstance(preprocessing, Preprocessing | ImageSizeCheck) else None
        size = size or (None if config["reference"] and is_resized(config["reference"]) else self._image_size)
        if not isinstance(preprocessing, Preprocessing):
            return config | {IMAGE_SIZE_KEY: size}, tensors, render_model_card(config, summary)
        preprocessing = replace(preprocessing, size=size)
        if self.options.output_fn != preprocessing.output_fn:  # loading must then ask for the user's function
            preprocessing = replace(preprocessing, order=None, degrees=False)
        config[PREPROCESSING_KEY] = preprocessing.to_config()
        # The config's own list keeps these names, so that a release that would not restore them asks for them.
        restored = self._complete_options(config, {})
        needs = [name for name in config["needs"] if restored.get(name) is None]
        return config, tensors, render_model_card(config | {"needs": needs}, f"{summary}\n\n{preprocessing}")

    @classmethod
    def _complete_options(cls, config: Config, options: dict[str, Any]) -> dict[str, Any]:
        options = dict(options)
        size = options.pop(IMAGE_SIZE_KEY, config.get(IMAGE_SIZE_KEY))
        if PREPROCESSING_KEY not in config:
            if size is not None and options.get("input_fn") is None and "input_fn" not in config["needs"]:
                options["input_fn"] = ImageSizeCheck(parse_size(size, sys.maxsize))
            return options
        if not isinstance(preprocessing := options.get("input_fn"), Preprocessing):
            preprocessing = Preprocessing.from_config(config[PREPROCESSING_KEY])
        restored = {"input_fn": preprocessing, "output_fn": preprocessing.output_fn}
        return options | {name: value for name, value in restored.items() if options.get(name) is None}


def describe_model(model: nn.Module) -> Config:
    check_tensor_state(model)
    reference = model.spec if type(model) is Estimator else None
    return {"architecture": type(model).__name__, "reference": reference, "activations": _list_activations(model)}


def get_custom_model(model: nn.Module) -> nn.Module | None:
    """Return the model, unless a config can rebuild it."""
    return None if type(model) is Estimator else model


def build_template(config: Config, model: ModelOrFactory | None) -> nn.Module:
    """Return a clone of the user's model, or else the reference model that the config names."""
    template = rebuild(config["reference"]) if model is None else build_module(model)
    if type(template) is Estimator and not is_resized(config["reference"] or {}):
        template.resize = None
    expected = dict(config["activations"])
    for name, actual in _list_activations(template).items():
        if expected.get(name, actual) != actual:
            raise FileFormatError(
                f"The saved model does not fit {type(template).__name__} (layer {name} is {actual}, not "
                f"{expected[name]}). Pass the saved architecture."
            )
    return template


def _list_activations(model: nn.Module) -> dict[str, str]:
    """The weights do not identify them. Only torch's own are listed, because other libraries rename their classes."""
    classes = {name: type(layer) for name, layer in model.named_modules() if type(model) is not Estimator}
    return {name: cls.__name__ for name, cls in classes.items() if cls.__module__ == nn.ReLU.__module__}
