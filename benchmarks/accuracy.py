"""Print each method's error, as a fraction of the averaged checkpoints' error, on targets of several kinds."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from statistics import fmean, geometric_mean, pstdev

import torch
from torch import Tensor, nn

from benchmarks.cases import list_cases, list_user_cases
from benchmarks.methods import METHODS
from benchmarks.sources import SOURCES, load_checkpoints
from gazeadapt import CheckpointEnsemble, profile_source
from gazeadapt.gaze import angular_error


@dataclass(frozen=True)
class Result:
    source: str
    kind: str
    before: list[float]  # one error for each draw
    after: dict[str, list[float]]

    def compute_ratio(self, method: str) -> float:
        return fmean(self.after[method]) / fmean(self.before)


def compute_error(model: nn.Module, inputs: Tensor, labels: Tensor, is_angular: bool) -> float:
    predicted = CheckpointEnsemble(model, progress=False).predict(inputs)
    return float((angular_error(predicted, labels) if is_angular else (predicted - labels).abs()).mean())


def has_same_weights(first: nn.Module, second: nn.Module) -> bool:
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


def measure_source(source: str, options: argparse.Namespace) -> Iterable[Result]:
    models = load_checkpoints(source, options.data, options.seed)[-1 if options.single else 0 :]
    ensemble, is_angular = CheckpointEnsemble(models), SOURCES[source].angles
    if options.profile or not any("running_mean" in key for key in models[0].state_dict()):
        ensemble.profile = profile_source(ensemble, SOURCES[source].read_source(options.data).inputs, progress=False)
    baseline = ensemble.merge()
    if set(options.methods).isdisjoint({"none", "unrega", "unrega-released"}):  # the others fit only the average
        ensemble = CheckpointEnsemble(baseline, profile=ensemble.profile)
    kinds = groupby((list_user_cases if options.users else list_cases)(source, options.data), lambda case: case.kind)
    for case in (case for _, group in kinds for case in islice(group, options.per_kind)):
        result = Result(source, case.kind, [], defaultdict(list))
        for draw in range(options.draws):
            samples, inputs, labels = case.draw(draw, options.samples)
            scored = [(baseline, compute_error(baseline, inputs, labels, is_angular))]
            result.before.append(scored[0][1])
            for name in options.methods:
                model = METHODS[name](ensemble, samples)
                cached = next((error for other, error in scored if has_same_weights(model, other)), None)
                scored.append((model, compute_error(model, inputs, labels, is_angular) if cached is None else cached))
                result.after[name].append(scored[-1][1])
        ratios = "  ".join(f"{name} {result.compute_ratio(name):.4f}" for name in options.methods)
        print(f"{source:13}{case.kind:23}{case.name:26}{fmean(result.before):8.3f}  {ratios}", file=sys.stderr)
        yield result


def format_cell(results: list[Result], method: str) -> str:
    """Return the geometric mean over cases, and its standard deviation over draws."""
    ratios = [
        [after / before for after, before in zip(result.after[method], result.before, strict=True)]
        for result in results
    ]
    draws = [geometric_mean(draw) for draw in zip(*ratios, strict=True)]
    return f"{fmean(draws):.3f}" + (f" ± {pstdev(draws):.3f}" if len(draws) > 1 else "")


def print_table(results: list[Result], methods: list[str]) -> None:
    def print_row(label: str, count: object, cells: Iterable[object]) -> None:
        print("| " + " | ".join(map(str, [label, count, *cells])) + " |")

    print_row("Target", "Cases", methods)
    print_row("---", "--:", ["--:"] * len(methods))
    for field in ("kind", "source"):
        for value in dict.fromkeys(getattr(result, field) for result in results):
            group = [result for result in results if getattr(result, field) == value]
            label = value if field == "kind" else f"`{value}`"
            print_row(label, len(group), (format_cell(group, name) for name in methods))
    print_row("all", len(results), (format_cell(results, name) for name in methods))
    ratios = [[result.compute_ratio(name) for result in results] for name in methods]
    for limit in (0.05, 0.1):
        print_row(f"cases over {limit:.0%} worse", "", (sum(ratio > 1 + limit for ratio in row) for row in ratios))
    print_row("worst case", "", (f"{max(row):.2f}" for row in ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of data sets that docs/results.md lists")
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=list(SOURCES)[:10])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["adabn", "auto"])
    parser.add_argument("--seed", type=int, default=1, help="of the source models' training")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--per-kind", type=int, help="take only the first few cases of each kind")
    parser.add_argument("--users", action="store_true", help="one person with narrow labels and a new camera")
    parser.add_argument("--single", action="store_true", help="adapt the last checkpoint alone")
    parser.add_argument("--profile", action="store_true", help="give a profile to networks with batch norm too")
    options = parser.parse_args()
    print_table([result for source in options.sources for result in measure_source(source, options)], options.methods)


if __name__ == "__main__":
    main()
