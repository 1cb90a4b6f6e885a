"""The HDF5 formats: ETH-XGaze, normalised MPIIFaceGaze, and the files of FAZE and ST-ED."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from gazeadapt._extras import import_extra
from gazeadapt.datasets.labels import RowValidator, check_choice, find_paths
from gazeadapt.datasets.pixels import bgr_to_rgb, check_pixel_count
from gazeadapt.datasets.reader import RawSample, Shard, WorkerLocal
from gazeadapt.errors import ArgumentError, LimitError
from gazeadapt.gaze.camera import Array
from gazeadapt.gaze.parsing import read_text, wrap_parse_errors

MAX_ROWS = 10_000_000


class ImageArchive:
    """An HDF5 file of images, which each worker opens once for all of its shards."""

    def __init__(self, path: Path, description: str, bgr: bool = True):
        self._path, self._description, self._bgr, self._handles = path, description, bgr, WorkerLocal[Any]()

    @contextmanager
    def open(self) -> Iterator[Any]:
        h5py = import_extra("h5py", "vision")
        with wrap_parse_errors(self._description, self._path), h5py.File(self._path, "r") as file:
            yield file

    def create_shard(self, person: str, images: Any, channel_axis: int = 3, **labels: tuple[Any, int]) -> Shard:
        """Each label is an array, and the column at which its (pitch, yaw) starts."""
        if len(images) > MAX_ROWS:
            raise LimitError(f"{self._path}#{images.name[1:]} exceeds the limit of {MAX_ROWS:,} images.")
        self._check_shape(images, 4, channel_axis)
        values = {}
        for key, (array, start) in labels.items():
            if array.ndim != 2 or len(array) != len(images) or array.shape[1] < start + 2:
                raise ValueError(f"{array.name} has shape {array.shape}; expected the angles of {len(images)} images")
            values[key] = RowValidator(self._path, f"#{array.name[1:]}").check_radians(array[:, start : start + 2])
        return Shard(self._path, partial(self._load_row, images.name[1:], channel_axis), [person] * len(images), values)

    def load_repacked(self, person: str, keys: list[str], row: int) -> RawSample:
        """Load from hysts' MPIIFaceGaze.h5, which has one array for each sample and field."""
        with wrap_parse_errors(self._description, self._path):
            file, _ = self._get_handles()
            image, gaze, head = (file[f"{person}/{field}/{keys[row]}"] for field in ("image", "gaze", "pose"))
            self._check_shape(image, 3, 2)
            gaze, head = RowValidator(self._path, f"#{image.name[1:]}").check_radians(np.stack([gaze[:2], head[:2]]))
            return RawSample(self._to_rgb(image[()]), f"{self._path}#{image.name[1:]}", {"gaze": gaze, "head": head})

    def _load_row(self, key: str, channel_axis: int, row: int) -> RawSample:
        with wrap_parse_errors(f"{self._description} at {key}/{row}", self._path):
            _, get_array = self._get_handles()
            pixels = get_array(key)[row]
            pixels = import_extra("cv2", "vision").merge(list(pixels)) if channel_axis == 1 else pixels
            return RawSample(self._to_rgb(pixels), f"{self._path}#{key}/{row}")

    def _get_handles(self) -> Any:
        def open_file() -> Any:
            file = import_extra("h5py", "vision").File(self._path, "r")
            return file, cache(file.__getitem__)  # looking up an array costs as much as reading an image

        return self._handles.get_or_create(open_file)

    def _check_shape(self, images: Any, ndim: int, channel_axis: int) -> None:
        if images.ndim != ndim or images.shape[channel_axis] != 3:
            raise ValueError(f"{images.name} has shape {images.shape}; expected images with 3 channels")
        check_pixel_count(f"{self._path}#{images.name[1:]}", *np.delete(images.shape, channel_axis)[-2:].tolist())

    def _to_rgb(self, pixels: Array) -> Array:
        if pixels.dtype != np.uint8:
            if not (pixels.min() >= 0 and pixels.max() <= 255) or 0 < pixels.max() < 1.5:
                raise ValueError(f"values range from {pixels.min()} to {pixels.max()}; expected 0..255")
            pixels = np.rint(pixels).astype(np.uint8)
        return bgr_to_rgb(pixels) if self._bgr else pixels


def read_eth_xgaze(path: Path, *, split: str | None = None) -> list[Shard]:
    if (split_file := path / "train_test_split.json").is_file():
        with wrap_parse_errors("ETH-XGaze's list of subsets", split_file):
            subsets = dict(json.loads(read_text(split_file)))
        check_choice("split", split, list(subsets))
        subset = "test_person_specific" if split == "test_specific" and not (path / split).is_dir() else str(split)
        return [_read_xgaze_person(path / subset / name) for name in sorted(subsets[split])]
    if split is not None:
        problem = f"{path} has no train_test_split.json that defines the split {split!r}. Give the subset's directory."
        raise ArgumentError(problem, arguments=["split"], path=path)
    return [_read_xgaze_person(file) for file in (find_paths(path, "*.h5") if path.is_dir() else [path])]


def _read_xgaze_person(path: Path) -> Shard:
    with (archive := ImageArchive(path, "ETH-XGaze")).open() as file:
        names = {"gaze": "face_gaze", "head": "face_head_pose"}
        labels = {key: (file[name], 0) for key, name in names.items() if name in file}
        return archive.create_shard(path.stem, file["face_patch"], 3, **labels)


def read_mpiifacegaze_normalised(path: Path) -> list[Shard]:
    shards = []
    for source in find_paths(path, "p[0-9][0-9].mat") if path.is_dir() else [path]:
        with (archive := ImageArchive(source, "normalised MPIIFaceGaze")).open() as file:
            if "Data" in file:
                images, labels = file["Data/data"], file["Data/label"]
                shards.append(archive.create_shard(source.stem, images, 1, gaze=(labels, 0), head=(labels, 2)))
                continue
            for person in file:
                keys = list(file[person]["image"])
                shards.append(Shard(source, partial(archive.load_repacked, person, keys), [person] * len(keys)))
    return shards


def read_faze(path: Path) -> list[Shard]:
    with (archive := ImageArchive(path, "a file of FAZE or ST-ED", bgr=False)).open() as file:
        return [
            archive.create_shard(person, group["pixels"], gaze=(group["labels"], 0), head=(group["labels"], 2))
            for person, group in file.items()
        ]


def detect_hdf5_formats(path: Path) -> list[str]:
    with ImageArchive(path, "an HDF5 file").open() as file:
        first = next(iter(file), "")
        keys = {"face_patch": "eth-xgaze", f"{first}/pixels": "faze"}
        keys |= dict.fromkeys(["Data/data", f"{first}/image"], "mpiifacegaze-normalised")
        return [name for key, name in keys.items() if key in file]
