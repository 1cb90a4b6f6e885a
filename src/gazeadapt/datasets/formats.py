"""`read`, and the detection of a path's format."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gazeadapt._checks import Size, parse_size
from gazeadapt.datasets import face_crops, hdf5, image_files, label_files, normalised, video
from gazeadapt.datasets.labels import check_choice
from gazeadapt.datasets.pixels import MAX_PIXELS, FilePath
from gazeadapt.datasets.reader import FACE_SIZE, Reader, Shard
from gazeadapt.errors import ArgumentError, BatchError, FileFormatError


class Format(NamedTuple):
    """A format's reader, the glob patterns that identify its directory, its image size, and its file suffixes."""

    read_shards: Callable[..., list[Shard]]
    patterns: tuple[str, ...] = ()
    size: Size | None = None
    suffixes: tuple[str, ...] = ()


_FORMATS = {
    "images": Format(image_files.read_images, suffixes=image_files.IMAGE_SUFFIXES),
    "csv": Format(image_files.read_labelled_images, suffixes=image_files.TABLE_SUFFIXES),
    "video": Format(video.read_video, suffixes=video.VIDEO_SUFFIXES),
    "label": Format(label_files.read_label_files, ("*.label", "Label/*.label", "Label/*/*.label"), None, (".label",)),
    "eth-xgaze": Format(hdf5.read_eth_xgaze, ("train_test_split.json", "subject[0-9]*.h5")),
    "gaze360": Format(face_crops.read_gaze360, ("imgs/rec_*/head",), FACE_SIZE),
    "mpiifacegaze": Format(normalised.read_mpiifacegaze, ("p[0-9][0-9]/p[0-9][0-9].txt",), FACE_SIZE),
    "mpiifacegaze-normalised": Format(hdf5.read_mpiifacegaze_normalised, ("p[0-9][0-9].mat",)),
    "mpiigaze": Format(normalised.read_mpiigaze, ("Data/Normalized/p[0-9][0-9]",)),
    "gazecapture": Format(face_crops.read_gazecapture, ("[0-9]*/dotInfo.json",), FACE_SIZE),
    "faze": Format(hdf5.read_faze),
    "eyediap": Format(normalised.read_eyediap, ("Data/*/rgb_vga.mov",), FACE_SIZE),
    "rt-gene": Format(face_crops.read_rt_gene, ("s[0-9]*_glasses/label_combined.txt",), FACE_SIZE),
    "columbia": Format(face_crops.read_columbia, ("[0-9]*_2m_*P_*V_*H*", "*/[0-9]*_2m_*P_*V_*H*")),
    "rgbdgaze": Format(face_crops.read_rgbdgaze, ("*/decoded/*/label.csv",), FACE_SIZE),
}
FORMATS = tuple(_FORMATS)


def read(
    path: FilePath,
    format: str | None = None,
    *,
    size: int | Sequence[int] | None = None,
    grey: bool = False,
    bit_depth: int | None = None,
    **options: Any,
) -> Reader:
    """Open images, a video, a label file or a gaze data set, in the standard convention. Needs the `vision` extra.

    Args:
        path: A file, or a data set's directory.
        format: One of `FORMATS`. By default it is detected from the layout, and an ambiguous layout is an error.
        size: The (height, width) to resize the images to, or the side of a square. The default is 224 for formats
            that crop faces, and otherwise the median size of the images.
        grey: Return one channel instead of three.
        bit_depth: The number of bits that 16-bit image files use, such as 10. Required if they use fewer than 15.
        **options: Options of the format, such as `split` or `unit`.
    """
    path, size = Path(path).expanduser().absolute(), None if size is None else parse_size(size, MAX_PIXELS)
    name = resolve_format(path, format)
    read_shards, patterns, default_size, _ = _FORMATS[name]
    accepted = ["size", "grey", "bit_depth", *list(inspect.signature(read_shards).parameters)[1:]]
    if unknown := sorted(set(options) - set(accepted)):
        raise ArgumentError(f"{path} is read as {name!r}, which takes {accepted}, not {unknown}.", arguments=unknown)
    all_shards = read_shards(path, **options)
    if not (shards := [shard for shard in all_shards if shard.people]):
        expected = f" Expected {' or '.join(patterns)} in it." if patterns and not all_shards else ""
        raise BatchError(f"Found no samples in {path}, read as {name!r}. Check the path and the options.{expected}")
    if empty := [str(shard.source) for shard in all_shards if not shard.people]:
        warnings.warn(f"Found no usable sample in {empty}. The rest of {path} is read.", stacklevel=2)
    if len(key_sets := {tuple(shard.values) for shard in shards}) > 1:
        raise FileFormatError(f"The files in {path} have different labels: {sorted(key_sets)}. Read them separately.")
    reader = Reader(shards, size or default_size, grey, bit_depth)
    if name == "columbia" and not size and max(reader.size) > max(FACE_SIZE):  # small crops are not enlarged
        reader.size = FACE_SIZE
    return reader


def resolve_format(path: Path, format: str | None, tables: bool = True) -> str:
    """Return `format` in canonical spelling, or detect it. With `tables=False`, a directory's CSV files are ignored."""
    if not path.exists():
        raise FileNotFoundError(f"There is no file or directory at {path}.")
    names = _detect_formats(path, tables) if format is None else [format.lower().replace("_", "-")]
    if len(names) != 1:
        problem = f"Cannot detect the format of {path}. Specify one of {names or list(FORMATS)}."
        raise ArgumentError(problem, "Pass it as format=.", arguments=["format"], path=path)
    check_choice("format", names[0], FORMATS)
    return names[0]


def _detect_formats(path: Path, tables: bool) -> list[str]:
    if not path.is_dir():
        if path.suffix.lower() in (".h5", ".hdf5", ".mat"):
            return hdf5.detect_hdf5_formats(path)
        return [name for name, format in _FORMATS.items() if path.suffix.lower() in format.suffixes]
    names = [name for name, format in _FORMATS.items() if any(any(path.glob(glob)) for glob in format.patterns)]
    if (tables or "columbia" in names) and image_files.find_label_tables(path):
        # Columbia is detected by file names alone, which crops keep even if their labels have changed.
        names = [name for name in names if name != "columbia"] + ["csv"] * tables
    if tables and not names and (ignored := [table.name for table in image_files.find_tables(path)]):
        message = f"{ignored} in {path}: no column is named file, so the images are read without labels."
        warnings.warn(f"{message} Specify the format 'images' if that is intended.", stacklevel=4)
    return names or ["images"]
