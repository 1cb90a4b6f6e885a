"""Tables I to III and the calibration of Mahanama, Ashok and Jayarathna (IEEE IRI 2025).

See docs/rerunning-the-papers.md.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import nn
from torch.utils.data import ConcatDataset, Dataset

from benchmarks.recipes import screen
from benchmarks.recipes.work import (
    PAPER_SCALE,
    Workspace,
    create_parser,
    exit_on_error,
    format_with_published,
    read_angles,
    resolve_path,
)
from gazeadapt import DomainAdversarialAE, load_model
from gazeadapt.datasets import Reader, read

SIZES = ("small", "medium", "large")
NAMES = {"gaze360": "Gaze360", "rt_gene": "RT-GENE", "columbia": "Columbia"}
BATCH, WEIGHT, HELD_OUT = 32, 0.1, 0.2
RT_GENE_TEST = {"s003", "s004", "s007", "s009"}

# The paper's errors in degrees. By size and reconstruction weight: on ETH-XGaze, then on each of NAMES.
TABLE_I = {
    ("small", 0): (7.38, 29.96, 20.76, 6.20),
    ("small", 0.01): (4.98, None, None, None),
    ("small", 0.1): (4.95, 31.06, 17.48, 5.79),
    ("small", 0.25): (4.99, None, None, None),
    ("small", 0.5): (5.09, None, None, None),
    ("small", 1): (5.10, None, None, None),
    ("medium", 0.1): (4.76, 32.54, 19.70, 5.83),
    ("large", 0.1): (4.60, 29.07, 20.55, 5.03),
}
# By the target of the adaptation, then by size and domain weight: on each of NAMES.
ADAPTED = {
    "gaze360": {
        ("small", 0): (27.67, 25.12, 6.23),
        ("small", 0.1): (27.30, 12.26, 5.77),
        ("small", 0.2): (27.99, 13.16, 5.99),
        ("medium", 0.1): (26.71, 9.88, 5.30),
        ("large", 0.1): (29.92, 21.44, 5.86),
    },
    "rt_gene": {
        ("small", 0): (30.71, 24.08, 5.82),
        ("small", 0.1): (33.24, 11.53, 6.14),
        ("small", 0.2): (30.78, 13.02, 6.92),
        ("medium", 0.1): (33.13, 15.03, 5.68),
        ("large", 0.1): (28.57, 31.42, 5.48),
    },
}
# By samples for each point, in cm.
CALIBRATED = {2: None, 3: 3.1, 5: None, 10: None, 15: 2.7}


@dataclass
class Data:
    """Of the labels in `training`, only ETH-XGaze's are read."""

    training: dict[str, Dataset]
    scored: dict[str, Reader]
    phones: Reader | None


def split_people(reader: Reader, held_out: set[str]) -> tuple[Reader, Reader]:
    people = set(reader.people)
    if not people & held_out or not people - held_out:
        raise ValueError(f"Cannot both train and hold out {sorted(held_out)}: the people are {sorted(people)}.")
    return reader.select(people - held_out), reader.select(people & held_out)


def choose_held_out_people(reader: Reader) -> set[str]:
    people = sorted(set(reader.people))
    order = torch.randperm(len(people), generator=torch.Generator().manual_seed(0))
    return {people[index] for index in order[: max(1, round(HELD_OUT * len(people)))]}


def read_datasets(options: argparse.Namespace) -> Data:
    data, angles = Data({}, {}, None), partial(read_angles, size=options.size)
    source = angles(options.eth_xgaze, split="train")
    data.training["eth_xgaze"], data.scored["eth_xgaze"] = split_people(source, choose_held_out_people(source))
    if options.gaze360:
        *training, data.scored["gaze360"] = (angles(options.gaze360, split=item) for item in ("train", "val", "test"))
        data.training["gaze360"] = ConcatDataset(training)
    if options.rt_gene:
        reader = angles(options.rt_gene, format="rt-gene")
        data.training["rt_gene"], data.scored["rt_gene"] = split_people(reader, RT_GENE_TEST)
    if options.columbia:
        data.scored["columbia"] = angles(options.columbia, format="columbia")
    if options.rgbdgaze:
        data.phones = read(options.rgbdgaze, "rgbdgaze", size=options.size)
        screen.check_frames(data.phones)
    return data


@dataclass
class Recipe:
    """Each model is trained, or resumed, when a measurement first needs it."""

    data: Data
    untrained: dict[str, nn.Module]
    work: Workspace
    options: argparse.Namespace

    def pretrain(self, size: str, weight: float, method: str = "paper") -> DomainAdversarialAE:
        """Always trained as in the paper, so that both methods adapt the same weights."""
        directory = self.work.directory / f"{size}-reconstruction-{weight}"
        if not (directory / "config.json").exists():
            source = self.work.create_loader(self.data.training["eth_xgaze"], BATCH, shuffle=True)
            model = DomainAdversarialAE(self.untrained[size], method="paper")
            model.pretrain(source, steps=self.options.steps, reconstruction_weight=weight, folder=directory)
            model.save_pretrained(directory)
        return DomainAdversarialAE.from_pretrained(directory, method=method)

    def adapt(self, target: str, size: str, weight: float, method: str) -> DomainAdversarialAE:
        unlabelled, source = (
            self.work.create_loader(self.data.training[name], BATCH, shuffle=True) for name in (target, "eth_xgaze")
        )
        directory = self.work.directory / f"{size}-to-{target}-{method}-{weight}"
        model = self.pretrain(size, WEIGHT, method)
        return model.fit(unlabelled, source=source, steps=self.options.steps, domain_weight=weight, folder=directory)

    def format_cells(
        self, name: str, train: partial[DomainAdversarialAE], published: dict[str, float | None]
    ) -> list[str]:
        model = cache(train)
        return [
            format_with_published(
                self.work.get_measurement(
                    f"{name}, on {dataset_name}", lambda data=data: self.work.score(model(), data)
                ),
                published[dataset_name],
            )
            for dataset_name, data in self.data.scored.items()
            if dataset_name in published
        ]

    def print_source_table(self) -> None:
        names = {"eth_xgaze": "ETH-XGaze, held out", **NAMES}
        rows = []
        for (size, weight), published in TABLE_I.items():
            if size in self.untrained:
                name, train = f"{size}, reconstruction {weight}", partial(self.pretrain, size, weight)
                cells = self.format_cells(name, train, dict(zip(names, published, strict=True)))
                rows.append([size, str(weight or "0 (baseline)"), *cells])
        header = ["Model", "Reconstruction weight", *(names[dataset_name] for dataset_name in self.data.scored)]
        self.work.print_table("Table I, and II and III before adapting: angular error, degrees", header, rows)

    def print_adapted_table(self, target: str, numeral: str) -> None:
        runs = {(*run, "paper"): published for run, published in ADAPTED[target].items()}
        runs |= {(size, WEIGHT, "auto"): (None,) * len(NAMES) for size in SIZES}
        rows = []
        for (size, weight, method), published in runs.items():
            if size in self.untrained:
                name = f"{size} to {target}, {method}, domain {weight}"
                train = partial(self.adapt, target, size, weight, method)
                rows.append(
                    [
                        size,
                        method,
                        str(weight),
                        *self.format_cells(name, train, dict(zip(NAMES, published, strict=True))),
                    ]
                )
        header = [
            "Model",
            "Method",
            "Domain weight",
            *(NAMES[dataset_name] for dataset_name in NAMES if dataset_name in self.data.scored),
        ]
        self.work.print_table(f"Table {numeral}, adapted to {NAMES[target]}: angular error, degrees", header, rows)

    def print_screen_table(self, phones: Reader) -> None:
        size, trials = next(iter(self.untrained)), self.options.trials
        people = cache(lambda: screen.predict_people(self.pretrain(size, WEIGHT), self.work.create_loader(phones)))

        def format_cell(fit: screen.Fit, samples: int, published: float | None) -> str:
            name = f"{size}, on rgbdgaze, {fit.__name__.removeprefix('fit_')}, {samples} samples, {trials} trials"
            measurement = self.work.get_measurement(
                name, lambda: screen.measure_screen_error(people(), fit, samples, trials)
            )
            return format_with_published(measurement, published, decimals=1)

        rows = [
            [
                str(samples),
                format_cell(screen.fit_least_squares, samples, published),
                format_cell(screen.fit_calibration, samples, None),
            ]
            for samples, published in CALIBRATED.items()
        ]
        header = ["Samples for each point", "Least squares", "Calibration"]
        self.work.print_table(f"RGBDGaze, the {size} model calibrated on five points: error, cm", header, rows)


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = create_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=SIZES, default=SIZES, help="the sizes to run (default: all)")
    data = parser.add_argument_group("data sets")
    data.add_argument("--eth-xgaze", type=resolve_path, required=True, help="the directory with train_test_split.json")
    data.add_argument("--gaze360", type=resolve_path, help="the directory with metadata.mat")
    data.add_argument("--rt-gene", type=resolve_path, help="the directory with s000_glasses/")
    data.add_argument("--columbia", type=resolve_path, help="the directory with 0001/")
    data.add_argument("--rgbdgaze", type=resolve_path, help="the directory with iphone_spec.csv")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_arguments(arguments)
    data = read_datasets(options)
    # Every download comes first, so that none fails days into the run.
    untrained = {
        size: load_model(f"autoencoder-{size}", pretrained=not options.no_pretrained)
        for size in SIZES
        if size in options.models
    }
    datasets = {f"{name}, training": item for name, item in data.training.items()}
    datasets |= {f"{name}, scored": item for name, item in (data.scored | {"rgbdgaze": data.phones}).items() if item}
    work = Workspace("autoencoder", options, ["eth_xgaze", *NAMES, "rgbdgaze"], datasets)
    work.print_preface(PAPER_SCALE)

    recipe = Recipe(data, untrained, work, options)
    recipe.print_source_table()
    for target, numeral in zip(ADAPTED, ("II", "III"), strict=True):
        if target in data.training:
            recipe.print_adapted_table(target, numeral)
    if data.phones:
        recipe.print_screen_table(data.phones)


if __name__ == "__main__":
    exit_on_error(main)
