"""The error after calibration, beside simpler and costlier methods: python -m benchmarks.calibration DATA"""

import argparse
import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import data
from benchmarks.sources import SOURCES, load_checkpoints
from gazeadapt import Calibration, CheckpointEnsemble, SourceFreeAdapter
from gazeadapt.gaze import angular_error

LABEL_COUNTS = (5, 9, 20, 50)
MAX_SCORED = 200
FINE_TUNING_STEPS = 30
HARM_RATIO = 1.05
# Fractions of the range of pitch and of yaw: the corners, the centre, and the middles of the edges.
GRID = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1], [0.5, 0.5], [0, 0.5], [1, 0.5], [0.5, 0], [0.5, 1]])


@dataclass(frozen=True)
class Draw:
    """One person's labelled samples, and the other samples that are scored."""

    model: nn.Sequential
    labelled: data.Labelled
    scored: data.Labelled


def predict_uncalibrated(draw: Draw) -> Tensor:
    return draw.model(draw.scored.inputs)


def predict_with_offset(draw: Draw) -> Tensor:
    return predict_uncalibrated(draw) + (draw.labelled.labels - draw.model(draw.labelled.inputs)).mean(0)


def predict_from_outputs(draw: Draw) -> Tensor:
    return Calibration().fit(draw.model(draw.labelled.inputs), draw.labelled.labels)(predict_uncalibrated(draw))


def calibrate_adapter(draw: Draw) -> SourceFreeAdapter:
    adapter = SourceFreeAdapter(draw.model, device="cpu", progress=False)
    return adapter.calibrate((draw.labelled.inputs, draw.labelled.labels))


def predict_fine_tuned(draw: Draw, first_layer: int, lr: float) -> Tensor:
    """Train the layers from `first_layer` on, with Adam on the L1 loss and with frozen batch statistics."""
    frozen, trained = draw.model[:first_layer], copy.deepcopy(draw.model[first_layer:]).requires_grad_()
    inputs, optimizer = frozen(draw.labelled.inputs), torch.optim.Adam(trained.parameters(), lr)
    for _ in range(FINE_TUNING_STEPS):
        optimizer.zero_grad()
        with torch.enable_grad():
            nn.functional.l1_loss(trained(inputs), draw.labelled.labels).backward()
        optimizer.step()
    return trained(frozen(draw.scored.inputs))


METHODS: dict[str, Callable[[Draw], Tensor]] = {
    "Offset": predict_with_offset,
    "Outputs only": predict_from_outputs,
    "`calibrate`": lambda draw: calibrate_adapter(draw).predict(draw.scored.inputs),
}
FINE_TUNING = {
    f"{name}, lr {lr}": partial(predict_fine_tuned, first_layer=first_layer, lr=lr)
    for name, first_layer, rates in [("Last layer", -1, (1e-4, 1e-3)), ("All layers", 0, (3e-5, 3e-4))]
    for lr in rates
}


def create_draw(model: nn.Sequential, person: data.Labelled, labelled_rows: Tensor, is_excluded: Tensor) -> Draw:
    rows = (~is_excluded.index_fill(0, labelled_rows, True)).nonzero()[:, 0]
    return Draw(model, person[labelled_rows], person[rows[torch.randperm(len(rows))[:MAX_SCORED]]])


def draw_at_random(model: nn.Sequential, person: data.Labelled, count: int) -> Draw:
    return create_draw(model, person, torch.randperm(len(person))[:count], torch.zeros(len(person), dtype=torch.bool))


def draw_on_grid(model: nn.Sequential, person: data.Labelled, point_count: int, repeat_count: int) -> Draw:
    """Label `repeat_count` images of each grid point, and score on the other points."""
    low, high = person.labels.aminmax(dim=0)
    is_at_point = torch.cdist(low + (high - low) * GRID[:point_count], person.labels) < 0.01
    rows = [mask.nonzero()[torch.randperm(int(mask.sum()))[:repeat_count], 0] for mask in is_at_point]
    return create_draw(model, person, torch.cat(rows), is_at_point.any(0))


def draw_on_days(model: nn.Sequential, person: data.Labelled, days: Tensor, day_count: int, count: int) -> Draw:
    """Label `count` images of the first `day_count` days, and score on the other days."""
    is_early = days < day_count
    return create_draw(model, person, is_early.nonzero()[torch.randperm(int(is_early.sum()))[:count], 0], is_early)


def compute_coverage(draw: Draw) -> float:
    lower, upper = calibrate_adapter(draw).predict_interval(draw.scored.inputs, 0.9)
    return float(((lower <= draw.scored.labels) & (draw.scored.labels <= upper)).float().mean())


def print_table(rows: Iterable[tuple[str, list[Draw]]], methods: dict[str, Callable[[Draw], Tensor]]) -> None:
    header = ["Labels", "Before", *methods, "Coverage"]
    print(f"| {' | '.join(header)} |\n|---{'|--:' * (len(header) - 1)}|")
    for name, draws in rows:
        before, *columns = (
            torch.stack([angular_error(method(draw), draw.scored.labels).mean() for draw in draws])
            for method in (predict_uncalibrated, *methods.values())
        )
        cells = [f"{after.mean():.2f} ({(after > HARM_RATIO * before).float().mean():.0%})" for after in columns]
        coverage = np.mean(list(map(compute_coverage, draws)))
        print(f"| {name} | {before.mean():.2f} | {' | '.join(cells)} | {coverage:.0%} |", flush=True)
    print()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of data sets that docs/results.md lists")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=48, help="for each row; a quarter as many with fine-tuning")
    options = parser.parse_args()
    with torch.enable_grad():
        sources = [load_checkpoints(name, options.data, options.seed) for name in ("cnn", "grey")]
    color_model, grey_model = (CheckpointEnsemble(models, device="cpu").merge() for models in sources)
    unseen, mpiigaze = SOURCES["cnn"].read_target(options.data), data.read_mpiigaze(options.data)
    people = [unseen[unseen.group == person] for person in unseen.group.unique()]
    origins = np.load(options.data / "mpiigaze_p00.npz")["origin"]
    days = torch.tensor([int(origin[3:5]) - 1 for origin in origins])

    def generate_random_rows(draw_count: int) -> Iterator[tuple[str, list[Draw]]]:
        for name, model, group in [("Columbia", color_model, people), ("MPIIGaze", grey_model, [mpiigaze])]:
            for count in LABEL_COUNTS:
                yield f"{name}, {count}", [draw_at_random(model, p, count) for p in islice(cycle(group), draw_count)]

    def generate_protocol_rows() -> Iterator[tuple[str, list[Draw]]]:
        for grid in [(5, 1), (9, 1), (9, 3)]:
            draws = [draw_on_grid(color_model, person, *grid) for person in islice(cycle(people), options.draws)]
            yield "Columbia, {} points x {}".format(*grid), draws
        for count in LABEL_COUNTS[1:]:
            draws = [draw_on_days(grey_model, mpiigaze, days, 3, count) for _ in range(options.draws)]
            yield f"MPIIGaze, {count} from days 1 to 3", draws

    torch.manual_seed(options.seed)
    print("Mean error in degrees (fraction of draws over 5% worse than before), and a 90% interval's coverage\n")
    print_table(generate_protocol_rows(), METHODS)
    print_table(generate_random_rows(options.draws), METHODS)
    print_table(generate_random_rows(max(1, options.draws // 4)), {"`calibrate`": METHODS["`calibrate`"]} | FINE_TUNING)


if __name__ == "__main__":
    main()
