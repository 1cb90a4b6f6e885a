"""Optional dependencies."""

from importlib import import_module
from types import ModuleType

from gazeadapt.errors import MissingExtraError


def import_extra(module_name: str, extra: str) -> ModuleType:
    """Import `module_name`, or raise an error that names the extra that installs it."""
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {module_name}, which comes with gazeadapt's '{extra}' extra. "
            f"In gazeadapt's source directory, run: pip install '.[{extra}]'"
        ) from error
