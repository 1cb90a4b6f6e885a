"""What both recipes share: their options, the directory that lets a run resume, and the printed tables."""

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from gazeadapt import evaluate
from gazeadapt._files import write_bytes_atomically
from gazeadapt.datasets import Reader, read

PAPER_SCALE = {"size": 224, "steps": None, "no_pretrained": False, "trials": 100}
SCORING_BATCH = 64
MAX_FACE_ASPECT_RATIO = 1.5  # MPIIGaze's eyes are 36 x 60, and FAZE's strips 64 x 256


def resolve_path(text: str) -> Path:
    return Path(text).expanduser().resolve()


def create_count_parser(minimum: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be {minimum} or more; got {text}")
        return int(text)

    return count


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("work", type=resolve_path, help="keeps the trained stages and the figures; run again to resume")
    parser.add_argument(
        "--workers", type=create_count_parser(0), default=8, help="processes that read images (default: 8)"
    )
    shrink = parser.add_argument_group("to shrink the run")
    shrink.add_argument("--size", type=create_count_parser(32), help="the images' side (default: 224)")
    shrink.add_argument(
        "--steps", type=create_count_parser(2), help="of every training and adaptation, in place of the paper's"
    )
    shrink.add_argument(
        "--trials", type=create_count_parser(1), help="draws of target or calibration samples (default: 100)"
    )
    shrink.add_argument("--no-pretrained", action="store_true", help="start the estimators without ImageNet weights")
    parser.set_defaults(**PAPER_SCALE)
    return parser


def read_angles(source: Path, size: int, **options: Any) -> Reader:
    reader = read(source, size=size, **options)
    if "gaze" not in reader[0]:
        raise ValueError(
            f"{source} gives images without gaze angles. docs/rerunning-the-papers.md says which path to give."
        )
    # Resizing would hide it. One face alone may be cut short by its frame's edge.
    shapes = [reader.picture(index).pixels.shape for index in (0, len(reader) // 2, -1)]
    if all(width > MAX_FACE_ASPECT_RATIO * height for height, width, _ in shapes):
        raise ValueError(
            f"{source} gives eyes, and the recipes need faces. docs/rerunning-the-papers.md says which path to give."
        )
    return reader


@dataclass(frozen=True)
class Measurement:
    """The mean error of each trial, and notes to print under the table."""

    errors: list[float]
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        spread = f" ± {statistics.stdev(self.errors):.2f}" if len(self.errors) > 1 else ""
        return f"{statistics.fmean(self.errors):.2f}{spread}"


class Workspace:
    """One recipe's directory. It rejects other settings or data than it was created with.

    Args:
        recipe: The name of the subdirectory.
        options: As parsed.
        settings: Those of the recipe's own options that its results depend on. One that is not given yet is skipped.
        data: What the run reads, by name.
    """

    def __init__(self, recipe: str, options: argparse.Namespace, settings: Iterable[str], data: Mapping[str, Sized]):
        self.directory, self._options = options.work / recipe, options
        self._counts = {name: len(item) for name, item in data.items()}
        self._notes: list[str] = []
        names = ["size", "steps", "no_pretrained", *(name for name in settings if getattr(options, name) is not None)]
        actual = json.loads(json.dumps({name: getattr(options, name) for name in names}, default=str))
        file = self.directory / "settings.json"
        saved = json.loads(file.read_bytes()) if file.exists() else {}
        if changed := [name for name in actual if name in saved and saved[name] != actual[name]]:
            saved_flags, actual_flags = (
                _format_flags({name: item[name] for name in changed}) for item in (saved, actual)
            )
            raise ValueError(
                f"{self.directory} holds a run with {saved_flags}, and this one has {actual_flags}. Use the same "
                f"options, or another work directory. If a data set has only moved, correct its path in {file.name}."
            )
        # More people would move the split, and a model would be scored on some that it was trained on.
        saved_counts = saved.get("images", {})
        for name, count in self._counts.items():
            if saved_counts.get(name, count) != count:
                raise ValueError(
                    f"{self.directory} holds a run on {saved_counts[name]:,} images of '{name}', and there are now "
                    f"{count:,}. Use the same files, or another work directory."
                )
        _write_json(file, saved | actual | {"images": saved_counts | self._counts})

    def get_measurement(self, name: str, measure: Callable[[], Measurement]) -> Measurement:
        """Call `measure` once, and read its result from the directory after that."""
        file = self.directory / "figures" / f"{name}.json"
        if not file.exists():
            _write_json(file, asdict(measure()))
        measurement = Measurement(**json.loads(file.read_bytes()))
        self._notes += [f"- {name}: {note}" for note in measurement.notes]
        print(f"{name}: {measurement}", file=sys.stderr)
        return measurement

    def create_loader(
        self, data: Dataset[Any], batch_size: int = SCORING_BATCH, shuffle: bool = False
    ) -> DataLoader[Any]:
        workers = self._options.workers
        return DataLoader(data, batch_size, shuffle, num_workers=workers, pin_memory=torch.cuda.is_available())

    def score(self, model: Any, data: Reader) -> Measurement:
        result = evaluate(model, self.create_loader(data))
        return Measurement([result.error], result.notes)

    def print_table(self, title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """In Markdown, with the notes of the figures that were asked for since the last table."""
        lines = [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]]
        print(f"## {title}\n", *lines, *(["", *self._notes] if self._notes else []), "", sep="\n", flush=True)
        self._notes = []

    def print_preface(self, scale: dict[str, Any]) -> None:
        print("The paper's figures are in brackets. ± is the standard deviation over the trials.\n")
        if reduced := {
            name: actual for name, full in scale.items() if (actual := getattr(self._options, name)) != full
        }:
            print(f"This run has {_format_flags(reduced)}, so it does not repeat the paper's.\n")
        print(*(f"- {name}: {count:,} images" for name, count in self._counts.items()), "", sep="\n", flush=True)


def format_with_published(measurement: Measurement, published: float | None, decimals: int = 2) -> str:
    return str(measurement) if published is None else f"{measurement} (paper: {published:.{decimals}f})"


def exit_on_error(main: Callable[[], None]) -> None:
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


def _format_flags(options: dict[str, Any]) -> str:
    def format_flag(name: str, value: Any) -> str:
        option = f"--{name.replace('_', '-')}"
        return option if value is True else f"{option} {value}" if value else f"no {option}"

    return ", ".join(format_flag(*pair) for pair in options.items())


def _write_json(file: Path, content: Any) -> None:
    write_bytes_atomically(file, json.dumps(content, indent=2).encode(), overwrite=True)
