"""The three Hub methods that every public class has."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from torch import nn

from gazeadapt._torch.modules import ModelOrFactory, clone_with_weights, diff_state_dicts, get_weights
from gazeadapt._torch.tensors import Tensors
from gazeadapt.errors import ArgumentError, FileFormatError
from gazeadapt.hub.card import render_model_card
from gazeadapt.hub.remote import PathLike, fetch_model, upload_model
from gazeadapt.hub.store import Config, hash_config, read_model, write_model


class HubMixin(ABC):
    """Saving, loading and sharing."""

    _own_configs: frozenset[str] = frozenset()  # the hashes of the configs that this object wrote or was loaded from

    @abstractmethod
    def _pack(self) -> tuple[Config, Tensors, str]:
        """Return the config, whose "needs" lists the arguments to pass again; the tensors; and the card's summary."""

    @classmethod
    @abstractmethod
    def _unpack(cls, config: Config, tensors: Tensors, model: ModelOrFactory | None, **options: Any) -> Self:
        """Rebuild the object from what `_pack` returned."""

    @classmethod
    def _complete_options(cls, config: Config, options: dict[str, Any]) -> dict[str, Any]:
        """Return the options for `_unpack`. An override adds those that `config` supplies, such as `input_fn`."""
        return options

    def save_pretrained(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Write `config.json`, the weights and a model card. An interrupted save leaves the previous one intact.

        Args:
            folder: The output directory. A model there that this object saved or was loaded from is replaced. Another
                model of the same class and architecture is kept beside the new one.
            overwrite: Delete the model that `folder`'s `config.json` describes, whichever it is.

        Raises:
            FileExistsError: If `folder` holds another class or architecture, or another library's `config.json`.
        """
        config = write_model(Path(folder).expanduser(), *self._serialize(), overwrite, self._own_configs)
        self._own_configs |= {hash_config(config)}

    def push_to_hub(
        self, repo: str, private: bool = True, *, overwrite: bool = False, token: str | bool | None = None
    ) -> str:
        """Upload what `save_pretrained` writes, in one commit that deletes the previous weights.

        Args:
            repo: The Hub id, `owner/name`. The repository is created if it does not exist.
            private: Whether a newly created repository is private.
            overwrite: Also replace a model of another class or architecture.
            token: A Hub access token. The default is that of `hf auth login`.

        Returns:
            The commit id, which `from_pretrained` takes as `revision`.
        """
        return upload_model(repo, *self._serialize(), private, overwrite, token)

    @classmethod
    def from_pretrained(
        cls,
        folder_or_repo: PathLike,
        model: ModelOrFactory | None = None,
        revision: str | None = None,
        *,
        token: str | bool | None = None,
        cache_dir: PathLike | None = None,
        local_files_only: bool = False,
        force_download: bool = False,
        **options: Any,
    ) -> Self:
        """Load a saved model, strictly, into copies of `model`.

        Args:
            folder_or_repo: A directory, or a Hub id of the form `owner/name`.
            model: A module of the saved architecture, or a function that builds one. A reference model needs none.
            revision: A branch, tag or commit on the Hub.
            token: A Hub access token, or False to send none. The default is that of `hf auth login`.
            cache_dir: The directory for downloads. The default is the Hub's cache.
            local_files_only: Use the cache, and make no request.
            force_download: Download files that are already cached.
            **options: The `input_fn`, `output_fn` and own `enhancer` or `network` that were in use; and other options
                of the constructor, such as `device`. `image_size=None` lets a predictor take images of another size
                than it was fitted to.
        """

        def resolve_options(config: Config) -> dict[str, Any]:
            completed = cls._complete_options(config, options)
            _check_arguments(folder_or_repo, config, cls._get_saved_name(), completed | {"model": model})
            return completed

        download_options: dict[str, Any] = {"token": token, "cache_dir": cache_dir}
        download_options |= {"local_files_only": local_files_only, "force_download": force_download}
        with _report_corrupt_config(folder_or_repo):
            config, tensors = read_model(fetch_model(folder_or_repo, revision, resolve_options, **download_options))
            own_configs = frozenset([hash_config(config)])
            loaded = cls._unpack(config, tensors, model, **resolve_options(config))
        loaded._own_configs = own_configs
        return loaded

    def _serialize(self) -> tuple[Config, Tensors, str]:
        config, tensors, summary = self._pack()
        config = {"class": self._get_saved_name()} | config
        return config, tensors, render_model_card(config, summary)

    @classmethod
    def _get_saved_name(cls) -> str:
        """Return the name of the public class, so that a user's subclass and its base open each other's files."""
        return next(base.__name__ for base in cls.__mro__ if base.__module__.startswith("gazeadapt."))


def _check_arguments(source: PathLike, config: Config, class_name: str, arguments: dict[str, Any]) -> None:
    if config["class"] != class_name:
        raise FileFormatError(
            f"{source} holds a {config['class']}, not a {class_name}.", "Use that class's from_pretrained.", path=source
        )
    if missing := [name for name in config["needs"] if arguments.get(name) is None]:
        raise ArgumentError(
            f"{source} holds a {config['architecture']} and was saved with {', '.join(missing)}. No code is stored.",
            f"Pass it again: from_pretrained(..., {'=..., '.join(missing)}=...).",
            arguments=missing,
        )


@contextmanager
def _report_corrupt_config(source: PathLike) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        problem = f"The config of {source} is corrupt: it lacks {error}."
        raise FileFormatError(problem, "Copy it again.", path=source) from error
    except TypeError as error:
        raise TypeError(
            f"{source} cannot be opened: {str(error).rstrip('.')}. If the arguments are correct, its config is corrupt."
        ) from error


def list_required_arguments(**code: object) -> list[str]:
    """Return the names of the arguments that are in use, and which `from_pretrained` therefore requires."""
    return [name for name, value in code.items() if value is not None and not getattr(value, "is_optional", False)]


def restore_weights(model: nn.Module, saved: Tensors, origin: str) -> nn.Module:
    """Return a copy of `model` with the saved weights. `origin` names them in errors."""
    if problem := diff_state_dicts(get_weights(model), saved):
        raise FileFormatError(
            f"{origin} does not fit {type(model).__name__} ({problem}).", "Pass the saved architecture."
        )
    return clone_with_weights(model, saved)
