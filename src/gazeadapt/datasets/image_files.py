"""A directory of images, with or without a CSV of labels."""

import os
import re
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from gazeadapt.datasets.labels import MAX_HEADER_LINES, check_choice, find_paths, get_natural_key
from gazeadapt.datasets.reader import Shard, load_image
from gazeadapt.datasets.tables import FILE, KNOWN, PERSON, Table, find_header, normalise_name
from gazeadapt.errors import ArgumentError

TABLE_SUFFIXES = (".csv", ".tsv")
HIDDEN_PREFIXES = (".", "__MACOSX", "@eaDir")
# These cannot be decoded, but an error is better than a silently smaller data set.
UNSUPPORTED = (".heic", ".heif", ".avif")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm", *UNSUPPORTED)


def list_images(directory: Path) -> list[str]:
    """Return the images at any depth, relative to `directory`, in natural order."""
    names, visited, pending = [], set(), [""]
    while pending:
        prefix = pending.pop()
        if (resolved := (directory / prefix).resolve()) not in visited:  # a symlink may form a cycle
            visited.add(resolved)
            entries = [entry for entry in os.scandir(resolved) if not entry.name.startswith(HIDDEN_PREFIXES)]
            pending += sorted((f"{prefix}{entry.name}/" for entry in entries if entry.is_dir()), reverse=True)
            names += [prefix + entry.name for entry in entries if not entry.is_dir()]
    return sorted((name for name in names if name.lower().endswith(IMAGE_SUFFIXES)), key=get_natural_key)


def infer_people(directory: Path, names: list[str]) -> list[str]:
    """Return, for each file, the first directory at which the paths differ, or else their common parent."""
    root = directory.resolve()
    parts = {parent: (root / parent).parts for parent in {name.rpartition("/")[0] for name in names}}
    depth = len(os.path.commonprefix(list(parts.values())))  # noqa: RUF071 (compares whole components)
    return [parts[name.rpartition("/")[0]][: depth + 1][-1] for name in names]


def read_images(path: Path) -> list[Shard]:
    directory, names = (path, list_images(path)) if path.is_dir() else (path.parent, [path.name])
    return [Shard(path, partial(load_image, directory, names), infer_people(directory, names))]


def find_tables(directory: Path) -> list[Path]:
    return [path for path in find_paths(directory, "*") if path.suffix.lower() in TABLE_SUFFIXES and path.is_file()]


def find_label_tables(directory: Path) -> list[Path]:
    """Return labels.csv, or else each table that has a file column."""

    def has_file_column(path: Path) -> bool:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            header = find_header(file.read(MAX_HEADER_LINES * 4096), KNOWN.fullmatch)[2]
        return any(re.fullmatch(FILE, normalise_name(name)) for name in header)

    tables = find_tables(directory)
    return [path for path in tables if path.stem.lower() == "labels"] or [*filter(has_file_column, tables)]


def read_labelled_images(path: Path, *, unit: str | None = None, columns: Sequence[str] | str = ()) -> list[Shard]:
    if unit is not None:
        check_choice("unit", unit, ("radians", "degrees"))
    columns = [columns] if isinstance(columns, str) else columns
    table = Table(_select_table(path) if path.is_dir() else path, columns)
    names = _parse_file_column(table)
    values = table.parse_angles(unit, columns) | ({"label": table.parse_quantities(columns)} if columns else {})
    has_unknown_columns = any(name and not KNOWN.fullmatch(normalise_name(name)) for name in table.header)
    if has_unknown_columns and not {"label", "gaze"} & set(values):
        remedy = "Select other labels with columns=[...], or read no labels with format='images'."
        raise table.create_header_error("Name the gaze columns pitch and yaw.", remedy, "columns", "format")
    if path.is_dir() and (unlisted_count := len(list_images(path)) - len(names)) > 0:
        message = f"{table.path} lists {len(names)} images, so {unlisted_count} others in its directory are omitted."
        warnings.warn(f"{message} Specify the format 'images' to read all of them without labels.", stacklevel=3)
    person_column = table.find_column(PERSON)
    people = infer_people(table.path.parent, names) if person_column is None else table.get_column(person_column)
    return [Shard(table.path, partial(load_image, table.path.parent, names), people, values)]


def _select_table(directory: Path) -> Path:
    tables = find_label_tables(directory) or find_tables(directory)
    if len(tables) != 1:
        problem = f"Expected one label table in {directory}, got {[path.name for path in tables]}. Give its path."
        raise ArgumentError(problem, "Pass format='images' to read no labels.", arguments=["format"], path=directory)
    return tables[0]


def _parse_file_column(table: Table) -> list[str]:
    if (index := table.find_column(FILE)) is None:
        raise table.create_header_error(
            "Expected columns such as file, pitch, yaw; none of these names the image files."
        )
    names = [Path(cell.replace("\\", "/")).as_posix() for cell in table.get_column(index)]
    table.check(
        (os.path.isfile(table.path.parent / name) for name in names),  # noqa: PTH113 (Path.is_file raises on long names)
        lambda row: f"there is no file {names[row][:300]!r}. Paths are relative to the table, with the extension.",
    )
    first_rows: dict[str, int] = {}
    table.check(
        (first_rows.setdefault(name, row) == row for row, name in enumerate(names)),
        lambda row: f"{names[row]!r} is also on line {table.rows[first_rows[names[row]]][0]}. Keep one.",
    )
    return names
