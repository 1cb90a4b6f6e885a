"""What label files share: rows, numbers and angles, and errors that name the row."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from gazeadapt.errors import ArgumentError, FileFormatError
from gazeadapt.gaze.angles import to_angles
from gazeadapt.gaze.camera import Array
from gazeadapt.gaze.parsing import read_text

MAX_HEADER_LINES = 30
RADIAN_LIMITS = (math.pi / 2 + 0.01, math.pi + 0.01)  # the margin admits pi rounded up to two decimals


class RowValidator:
    """Validates the rows of an array from the file `path`. `key` names the array inside that file."""

    def __init__(self, path: Path, key: str = ""):
        self.path, self._key = path, key

    def locate_row(self, row: int) -> str:
        return f"{self.path}{self._key}, row {row}"

    def check(self, is_valid: Iterable[object], describe: Callable[[int], str], remedy: str = "", *names: str) -> None:
        """Raise `FileFormatError` with `describe(row)` for the first invalid row. `names` are the error's arguments."""
        for row in np.flatnonzero(~np.fromiter(is_valid, bool))[:1].tolist():
            raise FileFormatError(f"{self.locate_row(row)}: {describe(row)}", remedy, arguments=names, path=self.path)

    def check_radians(self, angles: Array, remedy: str = "", *names: str) -> Array:
        """Return (rows, 2) `angles` if they can be (pitch, yaw) in radians."""
        problem = "pitch {:.4g} and yaw {:.4g} cannot be radians; expected pitch within +-1.57 and yaw within +-3.14."
        self.check((np.abs(angles) <= RADIAN_LIMITS).all(1), lambda row: problem.format(*angles[row]), remedy, *names)
        return angles

    def compute_angles(self, directions: Array) -> Array:
        """Return (rows, 2) angles from (rows, 3) directions in camera coordinates."""
        is_valid = directions.any(1) & np.isfinite(directions).all(1)
        self.check(is_valid, lambda row: f"{directions[row].tolist()} is not a direction. Remove that sample.")
        return to_angles(torch.tensor(directions, dtype=torch.float64)).numpy()


class TextRows(RowValidator):
    """The non-empty lines of a text file as (line number, fields), split at whitespace and at `separators`."""

    def __init__(self, path: Path, separators: str = ""):
        super().__init__(path)
        lines = read_text(path).translate(dict.fromkeys(map(ord, separators), " ")).split("\n")
        self.rows = [(line_number, fields) for line_number, line in enumerate(lines, 1) if (fields := line.split())]

    def __len__(self) -> int:
        return len(self.rows)

    def locate_row(self, row: int) -> str:
        return f"{self.path}, line {self.rows[row][0]}"

    def check_field_count(self, minimum: int, maximum: float) -> None:
        counts = [len(fields) for _, fields in self.rows]
        is_valid = (minimum <= count <= maximum for count in counts)
        self.check(is_valid, lambda row: f"expected {minimum} fields, got {counts[row]}.")

    def get_column(self, index: int) -> list[str]:
        return [fields[index] for _, fields in self.rows]

    def parse_columns(self, start: int, stop: int) -> Array:
        return self.parse_numbers([fields[start:stop] for _, fields in self.rows], stop - start)

    def parse_vectors(self, index: int, length: int) -> Array:
        """Parse a column in which each field holds `length` comma-separated numbers."""
        return self.parse_numbers([field.split(",") for field in self.get_column(index)], length)

    def parse_numbers(self, cells: Sequence[list[str]], count: int) -> Array:
        """Return (rows, count) numbers that are finite in float32."""
        numbers = np.full((len(cells), count), np.nan)
        for row, texts in enumerate(cells):
            if len(texts) == count and "_" not in "".join(texts):  # float() parses 1_0 as 10
                with suppress(ValueError):
                    numbers[row] = [float(text.replace("\N{MINUS SIGN}", "-")) for text in texts]
        is_finite = (np.abs(numbers) <= np.finfo(np.float32).max).all(1)
        self.check(is_finite, lambda row: f"expected {count} finite number(s), got {str(cells[row])[:200]}.")
        return numbers


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ArgumentError(f"{name} must be given as one of {list(choices)}, got {value!r}.", arguments=[name])


def get_natural_key(name: object) -> list[tuple[int, str]]:
    """Return a sort key that puts frame2 before frame10."""
    return [(int(part) if index % 2 else 0, part) for index, part in enumerate(re.split(r"([0-9]+)", str(name)))]


def find_paths(directory: Path, pattern: str) -> list[Path]:
    """Return the matches of a glob pattern in natural order, without hidden files such as macOS's ._ files."""
    return sorted((path for path in directory.glob(pattern) if not path.name.startswith(".")), key=get_natural_key)
