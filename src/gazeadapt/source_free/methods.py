"""The built-in methods by name, and their settings in a saved model."""

from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from typing import Any

from gazeadapt.errors import ArgumentError
from gazeadapt.hub.store import Config
from gazeadapt.source_free.adabn import AdaBN
from gazeadapt.source_free.auto import Auto
from gazeadapt.source_free.method import AdaptationInput, AdaptationResult, Method
from gazeadapt.source_free.shrinkage import Shrinkage
from gazeadapt.source_free.unrega import PRESETS, UnReGA

METHODS: dict[str, Method] = {"auto": Auto(), "adabn": AdaBN(), **PRESETS}
# For an instance, the name under which it is reported and saved.
_CLASS_NAMES: dict[type, str] = {Auto: "auto", AdaBN: "adabn", UnReGA: "UnReGA", Shrinkage: "shrinkage"}


def resolve_method(method: str | Method, **overrides: Any) -> tuple[str, Method]:
    """Return the method's name, and the method with those `overrides` that are not None and name one of its fields."""
    overrides = {name: value for name, value in overrides.items() if value is not None}
    replace(UnReGA(), **overrides)  # an invalid value is an error under every method
    if isinstance(method, str) and method in METHODS:
        name, method = method, METHODS[method]
    elif isinstance(method, Method) and not isinstance(method, type):
        name = _CLASS_NAMES.get(type(method), type(method).__name__)
    else:
        raise ArgumentError(
            f"method must be one of {list(METHODS)}; got {method!r}.",
            "Or pass an instance of UnReGA, Auto, Shrinkage, or a class of your own with an adapt method.",
            arguments=["method"],
        )
    if is_dataclass(method) and not isinstance(method, type):
        method = replace(
            method, **{field.name: overrides[field.name] for field in fields(method) if field.name in overrides}
        )
    return name, method


def get_settings(method: Any) -> Config | None:
    """Return a built-in method's settings as JSON values, or None for a user's method."""
    return asdict(method) if type(method) in _CLASS_NAMES else None


def restore_method(name: str, settings: Config | None) -> Method:
    if settings is None:
        return _UnsavedMethod(name)
    method: Method = {value: key for key, value in _CLASS_NAMES.items()}.get(name, UnReGA)(**settings)
    return method


@dataclass(frozen=True)
class _UnsavedMethod:
    """Stands for a user's method in a loaded adapter, which can predict without it."""

    name: str

    def adapt(self, data: AdaptationInput) -> AdaptationResult:
        raise ArgumentError(
            f"The adapter was fitted with the method {self.name}, whose code is not saved.",
            "To fit it again, pass method= to from_pretrained.",
            arguments=["method"],
        )
