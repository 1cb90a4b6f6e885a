"""Downloads from the Hugging Face Hub and uploads to it. Its client is slow to import, so that is done on first use."""

import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gazeadapt._torch.tensors import Tensors
from gazeadapt.errors import ArgumentError, OutputExistsError
from gazeadapt.hub.card import is_card_replaceable
from gazeadapt.hub.store import CARD, CONFIG, Config, read_config, read_previous_config, write_model

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def fetch_model(
    source: PathLike, revision: str | None = None, check: Callable[[Config], object] | None = None, **options: Any
) -> Path:
    """Return the path of a saved model's config, with its weights beside it.

    Args:
        source: A directory, a config in one, or a Hub id.
        revision: A branch, tag or commit on the Hub.
        check: Called with the config before the weights are downloaded.
        **options: `token`, `cache_dir`, `local_files_only` and `force_download`, as for `hf_hub_download`.
    """
    path = Path(source).expanduser()
    if not path.exists() and isinstance(source, str) and HUB_ID.fullmatch(source):
        return _download_model(source, revision, check, options)
    if path.suffix != ".json" or path.is_dir():
        if not path.is_dir():
            raise FileNotFoundError(f"{source} is neither a directory nor a Hub id of the form 'owner/name'.")
        path /= CONFIG
    if revision is not None:
        raise ArgumentError(f"A revision applies to a Hub id, but {source} is a local path.", arguments=["revision"])
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}. Pass the directory that save_pretrained wrote.")
    return path


def _download_model(repo: str, revision: str | None, check: Callable[[Config], object] | None, options: Any) -> Path:
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        path = download_file(repo, CONFIG, revision, **options)
        config = read_config(path)
        if check:
            check(config)
        download_file(repo, config["weights"], path.parent.name, **options)  # a snapshot is named after its commit
        return path
    except ConnectionError as error:
        is_unreachable = isinstance(error.__cause__, LocalEntryNotFoundError)
        cached = _find_cached_models(repo, options.get("cache_dir"))
        if not (is_unreachable and cached and revision in (None, "main")):
            raise
    path = max(cached, key=lambda path: path.lstat().st_mtime_ns)
    logger.warning("The Hub is unreachable, so %s is loaded from its cached commit %s", repo, path.parent.name)
    return path


def _find_cached_models(repo: str, cache_dir: PathLike | None) -> list[Path]:
    """Return the configs of the complete snapshots, except those of other branches and tags than main."""
    from huggingface_hub import constants

    root = Path(cache_dir or constants.HF_HUB_CACHE).expanduser() / f"models--{repo.replace('/', '--')}"
    other_commits = {ref.read_text() for ref in root.glob("refs/**/*") if ref.is_file() and ref.name != "main"}
    configs = (path for path in root.glob(f"snapshots/*/{CONFIG}") if path.parent.name not in other_commits)
    return [path for path in configs if any(path.parent.glob("weights-*.safetensors"))]


def download_file(repo: str, name: str, revision: str | None = None, **options: Any) -> Path:
    """Return the file's path in the Hub cache. Without a connection, the cached copy is used."""
    from huggingface_hub import hf_hub_download

    with _translate_errors(repo, name, revision):
        return Path(hf_hub_download(repo, name, revision=revision, library_name="gazeadapt", **options))


def fetch_published_weights(repo: str, name: str, option: str, local_copy: PathLike | None = None) -> Path:
    """Return `local_copy`, or else download third-party weights. `option` names the argument that takes a copy."""
    if local_copy is not None:
        return Path(local_copy).expanduser()
    try:
        return download_file(repo, name)
    except OSError as error:
        url = f"https://huggingface.co/{repo}/resolve/main/{name}"
        raise type(error)(f"{error} Or get {url} another way and pass it as {option}.") from error


def upload_model(
    repo: str, config: Config, tensors: Tensors, card: str, private: bool, overwrite: bool, token: str | bool | None
) -> str:
    """Commit a saved model that replaces its predecessor, and return the commit id."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api = HfApi(token=token, library_name="gazeadapt")
    with _translate_errors(repo):
        repo = api.create_repo(repo, private=private, exist_ok=True).repo_id
        parent = api.model_info(repo)
    existing = {file.rfilename for file in parent.siblings or ()}
    with TemporaryDirectory() as temporary:
        directory = Path(temporary)
        for name in existing & {CONFIG, CARD}:  # an empty cache has no stale copy to fall back on
            path = download_file(repo, name, parent.sha, token=token, cache_dir=directory / "cache")
            shutil.copyfile(path, directory / name)
        try:
            previous = read_previous_config(directory, None if overwrite else config)
        except OutputExistsError as error:
            remedy = "Push to another repository" + ", or pass overwrite=True" * bool(error.arguments)
            problem = f"{repo} holds the {CONFIG} of another library, class or architecture."
            raise OutputExistsError(problem, f"{remedy}.", arguments=error.arguments) from error
        added = [CONFIG, CARD] if is_card_replaceable(directory / CARD) else [CONFIG]
        added.append(write_model(directory, config, tensors, card, overwrite=True)["weights"])
        operations: list[Any] = [CommitOperationAdd(name, directory / name) for name in added]
        if previous and previous["weights"] in existing - set(added):
            operations.append(CommitOperationDelete(previous["weights"]))
        with _translate_errors(repo):
            message = "Upload with gazeadapt"
            return api.create_commit(repo, operations, commit_message=message, parent_commit=parent.sha).oid


@contextmanager
def _translate_errors(repo: str, name: str = "such file", revision: str | None = None) -> Iterator[None]:
    """Turn the client's errors into built-in ones that name the repository and a remedy."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"{repo} is a gated repository. Request access at https://huggingface.co/{repo}, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise FileNotFoundError(f"{repo} has no revision {revision!r}. Pass a branch, tag or commit.") from error
    except errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{repo} is neither a directory nor a Hub repository that you can read. Check the name, and for a private "
            "repository run `hf auth login`."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        raise ConnectionError(
            f"{repo} is not a local directory, its {name} is not in the cache, and the Hub is unreachable or disabled "
            f"({_describe_cause(error)}). Connect once to download it."
        ) from error
    except errors.EntryNotFoundError as error:
        raise FileNotFoundError(f"{repo} has no {name}.") from error
    # HTTPError is that of the client's HTTP library, which differs between releases. Xet raises RuntimeError.
    except (errors.HTTPError, ConnectionError, RuntimeError) as error:  # type: ignore[attr-defined]
        raise ConnectionError(
            f"The transfer of {repo} failed ({_describe_cause(error)}). Check your connection and `hf auth login`, "
            "and try again."
        ) from error


def _describe_cause(error: BaseException) -> str:
    """Return the HTTP status or the root cause. The client reports even an HTTP error as a lost connection."""
    if (response := getattr(error, "response", None)) is not None:
        return "HTTP 412: another commit came first" if response.status_code == 412 else f"HTTP {response.status_code}"
    return _describe_cause(error.__cause__) if error.__cause__ else f"{type(error).__name__}: {error}"
