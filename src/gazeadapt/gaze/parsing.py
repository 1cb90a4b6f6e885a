"""File parsing that camera files and label files share. Every error names the file."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

from gazeadapt._extras import import_extra
from gazeadapt.errors import FileFormatError, LimitError

MAX_TEXT_BYTES = 2**30


@contextmanager
def wrap_parse_errors(description: str, path: Path) -> Iterator[None]:
    """Raise `FileFormatError` if a library cannot parse `path`, or a field is missing or has the wrong shape."""
    try:
        yield
    except (FileFormatError, LimitError, ImportError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # SciPy, h5py, PyYAML and NumPy share no narrower base class
        cause = f"{type(error).__name__}: {str(error)[:400]}"
        raise FileFormatError(f"{path} is corrupt or is not {description} ({cause}).", path=path) from error


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise LimitError(f"{path} exceeds the limit of {MAX_TEXT_BYTES:,} bytes for a text file. Split it.", path=path)
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise FileFormatError(f"{path}, line {line}: invalid UTF-8. Save the file as UTF-8.", path=path) from error


def read_matlab(path: Path, **options: bool) -> dict[str, Any]:
    with path.open("rb") as file:
        entries = import_extra("scipy.io", "vision").loadmat(file, **options)
    return {key: value for key, value in entries.items() if not key.startswith("__")}


def read_camera_entries(path: Path) -> Any:
    """Return a camera file as nested dicts and lists. Numbers may still be strings."""
    suffix = path.suffix.lower()
    if suffix == ".mat":
        return {key: value.squeeze().tolist() for key, value in read_matlab(path).items()}
    text = read_text(path)
    if suffix == ".txt":  # EyeDiap: each block of numbers follows a [title], and there is no distortion
        blocks = re.findall(r"\[(\w+)\]([^\[]*)", text)
        return {"distortion": [0] * 5} | {title.lower(): re.findall(r"[^;,\s]+", body) for title, body in blocks}
    if suffix == ".xml":
        nodes = ElementTree.fromstring(text.lstrip())
        return {node.tag: node.findtext("data", node.text or "").strip() for node in nodes}
    if suffix == ".json":
        return json.loads(re.sub(r"(?m)^\s*//.*", "", text))  # OpenCV writes comments
    # OpenCV's directive is invalid YAML. BaseLoader ignores tags such as !!opencv-matrix, and constructs no object.
    return yaml.load(text.replace("%YAML:", "#"), yaml.BaseLoader) or {}
