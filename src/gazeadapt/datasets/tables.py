"""CSV files as spreadsheets save them, and the meaning of their column names."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from gazeadapt.datasets.labels import MAX_HEADER_LINES, TextRows
from gazeadapt.errors import FileFormatError
from gazeadapt.gaze.camera import Array
from gazeadapt.gaze.parsing import read_text

# These patterns match the output of `normalise_name`.
FILE = r"(image|img)?(file(name|path)?|path)|(image|img)(name)?"
PERSON = r"(person|subject|participant)(id)?"
ANGLE_PREFIXES = {"gaze": "(gaze)?", "head": "(head|headpose|pose)"}
UNIT = r"(in)?(deg(rees?|s)?|rad(ians?|s)?)?"
KNOWN = re.compile(f"{FILE}|{PERSON}|({'|'.join(ANGLE_PREFIXES.values())})(pitch|yaw){UNIT}")
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")


def normalise_name(name: str) -> str:
    """Remove case, whitespace and punctuation from a column name: 'Pitch (°)' becomes 'pitchdeg'."""
    return re.sub(r"[\W_]", "", name.casefold().replace("°", "deg"))


def find_header(text: str, is_known: Callable[[str], object]) -> tuple[int, str, list[str]]:
    """Return the line number, separator and cells of the leading line with the most known column names."""
    candidates = [(False, 0, 1, ",", [""])]
    for line_number, line in enumerate(islice(io.StringIO(text), MAX_HEADER_LINES), 1):
        for separator in ",;\t|":
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                names = [normalise_name(cell) for cell in cells]
                candidates.append(
                    (any(names), sum(bool(is_known(name)) for name in names), line_number, separator, cells)
                )
    return max(candidates, key=lambda candidate: candidate[:2])[2:]


class Table(TextRows):
    """The rows below a CSV's header. Standard column names and `extra_names` distinguish the header from a title."""

    def __init__(self, path: Path, extra_names: Sequence[str]):
        self.path, self.rows, text, extra = path, [], read_text(path), {*map(normalise_name, extra_names)}
        self._header_line, self._separator, cells = find_header(
            text, lambda name: name in extra or KNOWN.fullmatch(name)
        )
        self.header, line = _trim_cells(cells), self._header_line + 1
        body = islice(io.StringIO(text), self._header_line, None)
        reader = csv.reader(body, delimiter=self._separator, skipinitialspace=True, strict=True)
        try:
            for cells in map(_trim_cells, reader):
                if cells:
                    self.rows.append((line, cells + [""] * (len(self.header) - len(cells))))
                line = self._header_line + reader.line_num + 1
        except csv.Error as error:
            raise FileFormatError(f"{path}, line {line}: {error}. Check its quotes.", path=path) from error

    def create_header_error(self, problem: str, remedy: str = "", *names: str) -> FileFormatError:
        context = f"{self.path}, line {self._header_line}: the header is {str(self.header)[:300]}."
        return FileFormatError(f"{context} {problem}", remedy, arguments=names, path=self.path)

    def find_column(self, pattern: str) -> int | None:
        indices = [index for index, name in enumerate(self.header) if re.fullmatch(pattern, normalise_name(name))]
        if len(indices) > 1:
            names = [self.header[index] for index in indices]
            raise self.create_header_error(f"The columns {names} are synonyms: rename all but one.")
        return indices[0] if indices else None

    def get_column_index(self, name: str) -> int:
        if (index := self.find_column(re.escape(normalise_name(name)))) is None:
            raise self.create_header_error(f"It has no column {name!r}.")
        return index

    def get_column(self, index: int) -> list[str]:
        self.check(
            (len(cells) == len(self.header) for _, cells in self.rows),
            lambda row: (
                f"{len(self.rows[row][1])} cells are under a header of {len(self.header)}. "
                "Quote any cell that contains the separator, such as a number with a decimal comma."
            ),
        )
        cells = super().get_column(index)
        self.check(map(bool, cells), lambda _: f"{self.header[index]!r} is empty. Fill it or remove the row.")
        return cells

    def parse_decimals(self, index: int) -> Array:
        """Parse a column in which a comma can only be a decimal separator."""
        return self.parse_numbers([[cell.replace(",", ".")] for cell in self.get_column(index)], 1)[:, 0]

    def parse_quantities(self, names: Sequence[str]) -> Array:
        """Return (rows, len(names)) numbers of any magnitude, in which a comma could also separate thousands."""
        return np.stack([self._parse_quantity(self.get_column_index(name)) for name in names], 1)

    def _parse_quantity(self, index: int) -> Array:
        cells = self.get_column(index)
        # Locales that separate cells with semicolons separate thousands with points.
        mark = "." if self._separator == ";" and not any("," in cell for cell in cells) else ","
        is_mixed = mark == "," and any("." in cell for cell in cells)
        if is_mixed or all(THOUSANDS.fullmatch(cell) for cell in cells if mark in cell):
            self.check(
                (mark not in cell for cell in cells),
                lambda row: (
                    f"in the column of {cells[row]!r}, a comma or a point may separate decimals or thousands. "
                    "Save it with commas between cells, decimal points and no thousands separator."
                ),
            )
        return self.parse_decimals(index)

    def parse_angles(self, unit: str | None, label_columns: Sequence[str]) -> dict[str, Array]:
        """Return `gaze` and `head`, if the table has them, as (rows, 2) radians.

        `label_columns` replace the gaze. They also replace the head pose if they overlap it, as it is a model input.
        """
        pairs, labels = {}, {None, *map(self.get_column_index, label_columns)}
        for key in ["head"] if label_columns else ANGLE_PREFIXES:
            pair = [self.find_column(ANGLE_PREFIXES[key] + axis + UNIT) for axis in ("pitch", "yaw")]
            if pair.count(None) == 1 and not label_columns:
                raise self.create_header_error(f"The {key} needs both a pitch and a yaw column.")
            if labels.isdisjoint(pair):
                pairs[key] = [index for index in pair if index is not None]
        names = {index: normalise_name(self.header[index]) for pair in pairs.values() for index in pair}
        units = {index: "".join(re.findall("deg|rad", name)) or (unit or "")[:3] for index, name in names.items()}
        if unit is not None and {*units.values()} - {unit[:3]}:
            raise self.create_header_error(f"That contradicts the unit {unit!r}.", "", "unit")
        if {"deg", ""} <= {*units.values()}:
            raise self.create_header_error("Some angles are marked as degrees and others are not. Add _deg or _rad.")
        remedy = ["If they are degrees, name the columns pitch_deg and yaw_deg, or pass unit='degrees'.", "unit"]
        if "deg" in units.values():
            remedy = ["They were converted from degrees, which must be within +-90 and +-180."]
        radians = {index: self.parse_decimals(index) * (np.pi / 180 if units[index] == "deg" else 1) for index in units}
        angles = {key: np.stack([radians[index] for index in pair], 1) for key, pair in pairs.items()}
        return {key: self.check_radians(values, *remedy) for key, values in angles.items()}


def _trim_cells(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells
