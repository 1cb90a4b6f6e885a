"""Table 1 of UnReGA (Cai, Zeng, Shan and Chen, CVPR 2023), from the data sets that you give.

See docs/rerunning-the-papers.md.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm import tqdm, trange

from benchmarks.recipes.work import (
    PAPER_SCALE,
    Measurement,
    Workspace,
    create_count_parser,
    create_parser,
    exit_on_error,
    format_with_published,
    read_angles,
    resolve_path,
)
from gazeadapt import CheckpointEnsemble, GazeKeepingEnhancer, SourceFreeAdapter, load_model, train_source
from gazeadapt.datasets import Reader, read
from gazeadapt.enhancer import load_vgg19
from gazeadapt.gaze import angular_error

SOURCES = {"eth_xgaze": "ETH-XGaze", "gaze360": "Gaze360"}
TARGETS = {"mpiifacegaze": "MPIIFaceGaze", "eyediap": "EyeDiap", "gazecapture": "GazeCapture"}
TASKS = list(product(SOURCES, TARGETS))
ESTIMATOR_BATCH, ENHANCER_BATCH = 128, 16
FULL_ENHANCER = {"enhancer": "realesrgan", "pretrain_steps": 1_400_000, "no_vgg19": False}


@dataclass(frozen=True)
class Row:
    """A method, and the paper's errors in degrees in the order of `TASKS`."""

    name: str
    published: Sequence[float | None] = (None,) * len(TASKS)
    enhanced: bool = False
    averaged: bool = True
    method: str | None = None


ROWS = [
    Row("Baseline", (7.50, 7.88, 7.81, 7.23, 8.02, 9.49), averaged=False),
    Row("ModelAvg", (7.18, 7.25, 7.31, 6.90, 7.32, 8.78)),
    Row("UnReGA without enhancer", (5.35, 6.06, 5.91, 5.58, 5.84, 6.80), method="unrega"),
    Row("Auto without enhancer", method="auto"),
    Row("EnhanceFace", (5.92, 6.31, 6.62, 6.52, 7.05, 7.83), enhanced=True),
    Row("UnReGA", (5.11, 5.70, 5.75, 5.42, 5.80, 6.52), enhanced=True, method="unrega"),
    Row("Auto", enhanced=True, method="auto"),
]


@dataclass
class Source:
    """The stages of section 3.3, each trained or resumed when a measurement first needs it."""

    name: str
    data: dict[str, Reader]
    untrained: nn.Module
    enhancer_parts: dict[str, Any]
    work: Workspace
    options: argparse.Namespace

    @cached_property
    def plain(self) -> CheckpointEnsemble:
        return self._train(self.untrained, None, "estimator")  # eq. 1

    @cached_property
    def enhancer(self) -> GazeKeepingEnhancer:
        work, steps = self.work, self.options.steps
        source, faces = (
            work.create_loader(self.data[name], ENHANCER_BATCH, shuffle=True) for name in (self.name, "ffhq")
        )
        enhancer = GazeKeepingEnhancer(self.plain[-1], **self.enhancer_parts)
        # No estimator takes part in pretraining, so both sources share one run.
        enhancer.pretrain(faces, steps=self.options.pretrain_steps, folder=work.directory / "ffhq")
        return enhancer.fit(source, high_quality=faces, steps=steps, folder=work.directory / self.name / "enhancer")

    @cached_property
    def enhanced(self) -> CheckpointEnsemble:
        return self._train(self.plain[-1], self.enhancer, "enhanced-estimator")  # eq. 4

    def _train(self, model: nn.Module, enhancer: nn.Module | None, stage: str) -> CheckpointEnsemble:
        source = self.work.create_loader(self.data[self.name], ESTIMATOR_BATCH, shuffle=True)
        directory = self.work.directory / self.name / stage
        return train_source(model, source, enhancer=enhancer, steps=self.options.steps, folder=directory)

    def measure(self, row: Row, target: Reader) -> Measurement:
        ensemble, enhancer = (self.enhanced, self.enhancer) if row.enhanced else (self.plain, None)
        preprocessor = nn.Identity() if enhancer is None else enhancer
        if row.method is None:
            return self.work.score(
                nn.Sequential(preprocessor, ensemble.merge() if row.averaged else ensemble[-1]), target
            )
        models, changed = [], 0
        for trial in trange(self.options.trials, desc=row.name):
            adapter = SourceFreeAdapter(
                ensemble, row.method, enhancer, seed=trial, steps=self.options.steps, progress=False
            ).fit(target)
            models.append(adapter.members.merge())
            changed += adapter.report.changed
        notes = [f"Changed no weight in {len(models) - changed} of {len(models)} trials."]
        return Measurement(
            compute_mean_errors(preprocessor, models, self.work.create_loader(target)),
            notes if changed < len(models) else [],
        )


@torch.no_grad()
def compute_mean_errors(preprocessor: nn.Module, models: list[nn.Module], loader: Any) -> list[float]:
    """Each model's error from one pass, since Real-ESRGAN costs as much as a hundred ResNet-18s."""
    device = next(models[0].parameters()).device
    errors = []
    for batch in tqdm(loader, desc="Scoring"):
        images = preprocessor(batch["image"].to(device))
        predicted = torch.stack([model(images) for model in models]).cpu()
        errors.append(angular_error(predicted.double(), batch["gaze"].double().expand_as(predicted)))
    return torch.cat(errors, 1).mean(1).tolist()


def read_gazecapture(prepared: Path, raw: Path, size: int) -> Reader:
    """The prepared file has the angles, and only the raw release says who is in the test split."""
    if prepared.is_dir():
        raise ValueError(f"{prepared} is a directory. --gazecapture takes ST-ED's file first, then the raw release.")
    reader = read_angles(prepared, size)
    test_people = set(read(raw, "gazecapture", split="test").people) & set(reader.people)
    if not test_people:
        raise ValueError(f"{prepared} holds nobody from the test split of {raw}. Give ST-ED's GazeCapture.h5.")
    return reader.select(test_people)


def read_datasets(options: argparse.Namespace) -> dict[str, Reader]:
    size = options.size
    readers = {
        **dict.fromkeys(SOURCES, partial(read_angles, size=size, split="train")),
        **dict.fromkeys(TARGETS, partial(read_angles, size=size)),
        "gazecapture": lambda paths: read_gazecapture(*paths, size),
        "ffhq": partial(read, format="images", size=size),
    }
    return {name: reader(location) for name, reader in readers.items() if (location := getattr(options, name))}


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = create_parser(__doc__)
    data = parser.add_argument_group("data sets: one source and one target at least")
    data.add_argument("--eth-xgaze", type=resolve_path, help="source: the directory with train_test_split.json")
    data.add_argument("--gaze360", type=resolve_path, help="source: the directory with metadata.mat")
    data.add_argument("--mpiifacegaze", type=resolve_path, help="target: the normalised or the raw release")
    data.add_argument("--eyediap", type=resolve_path, help="target: the directory with Data/")
    data.add_argument(
        "--gazecapture",
        type=resolve_path,
        nargs=2,
        metavar=("H5", "RAW"),
        help="target: ST-ED's file, and the raw release",
    )
    data.add_argument("--ffhq", type=resolve_path, help="a directory of good faces; without it, no enhancer is trained")
    enhancer = parser.add_argument_group("the enhancer")
    enhancer.add_argument("--enhancer", help="realesrgan (the default), compact, or the path of a Real-ESRGAN file")
    enhancer.add_argument(
        "--pretrain-steps", type=create_count_parser(1), help="on FFHQ (default: --steps, or 1400000)"
    )
    enhancer.add_argument("--no-vgg19", action="store_true", help="leave the perceptual loss out")
    options = parser.parse_args(arguments)
    if not options.ffhq and any(getattr(options, name) for name in FULL_ENHANCER):
        parser.error("the enhancer's options need --ffhq, as no enhancer is trained without it")
    options.enhancer = options.enhancer or FULL_ENHANCER["enhancer"]
    options.pretrain_steps = options.pretrain_steps or options.steps or FULL_ENHANCER["pretrain_steps"]
    if not all(any(getattr(options, name) for name in names) for names in (SOURCES, TARGETS)):
        parser.error("give a source (--eth-xgaze, --gaze360) and a target (--mpiifacegaze, --eyediap, --gazecapture)")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_arguments(arguments)
    data = read_datasets(options)
    # Every download comes first, so that none fails days into the run.
    untrained, parts = load_model("resnet18", pretrained=not options.no_pretrained), {}
    if options.ffhq:
        network = GazeKeepingEnhancer(network=options.enhancer).network
        parts = {"network": network, "perceptual": None if options.no_vgg19 else load_vgg19()}
    enhancing = FULL_ENHANCER if options.ffhq else {}
    work = Workspace("unrega", options, [*data, *enhancing], data)
    work.print_preface(PAPER_SCALE | enhancing)

    rows = [row for row in ROWS if options.ffhq or not row.enhanced]
    header, cells = ["Method"], {row: [row.name] for row in rows}
    for name in filter(data.get, SOURCES):
        source = Source(name, data, untrained, parts, work, options)
        targets = list(filter(data.get, TARGETS))
        header += [f"{SOURCES[name]} to {TARGETS[target]}" for target in targets]
        for row, target in product(rows, targets):
            trials = f", {options.trials} trials" if row.method else ""
            measurement = work.get_measurement(
                f"{name} to {target}, {row.name}{trials}", partial(source.measure, row, data[target])
            )
            cells[row].append(format_with_published(measurement, row.published[TASKS.index((name, target))]))
    work.print_table("Table 1: angular error, degrees", header, cells.values())


if __name__ == "__main__":
    exit_on_error(main)
