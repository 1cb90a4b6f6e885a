"""The results of `evaluate`, and their tables."""

import math
from dataclasses import dataclass

from gazeadapt.reporting.metrics import get_title

MAX_LISTED_PEOPLE = 60


@dataclass(frozen=True)
class Score:
    """The error on some samples. The last three attributes are `None` unless an adapter was evaluated.

    Attributes:
        samples: The number of samples.
        error: Their error.
        interval: Its 95% interval, as (low, high).
        before: Their error before adapting.
        change: `error - before`, so negative is better.
        change_interval: The paired 95% interval of the change.
    """

    samples: int
    error: float
    interval: tuple[float, float]
    before: float | None = None
    change: float | None = None
    change_interval: tuple[float, float] | None = None


@dataclass(frozen=True, kw_only=True)
class Evaluation(Score):
    """The `Score` of all the samples, and each person's. It prints as a table.

    Attributes:
        metric: The metric's name. `"angular"` is in degrees, and the other built-in ones in the labels' unit.
        people: The scores by person. It is empty if the data names nobody.
        notes: Suspected problems, as sentences.
    """

    metric: str
    people: dict[str, Score]
    notes: list[str]

    def __str__(self) -> str:
        return _format_table(describe_evaluation(self), tabulate_people(self), self.notes)


class Comparison(dict[str, Evaluation]):
    """Each model's `Evaluation` on the same samples, by name. It prints as one table."""

    def __str__(self) -> str:
        heading = f"{get_title(next(iter(self.values())).metric)}, with 95% intervals."
        notes = [f"{name}: {note}" for name, evaluation in self.items() for note in evaluation.notes]
        return _format_table(heading, _tabulate("model", [(str(name), score) for name, score in self.items()]), notes)


def describe_evaluation(evaluation: Evaluation) -> str:
    count = len(evaluation.people)
    units = f"the {count} people, or a person's samples" if count > 1 else "the samples"
    limit = f" The {MAX_LISTED_PEOPLE} people with the largest errors are listed." * (count > MAX_LISTED_PEOPLE)
    return f"{get_title(evaluation.metric)}, with 95% intervals from resampling {units}.{limit}"


def tabulate_people(evaluation: Evaluation) -> list[list[str]]:
    """Return a header, the overall row and the people's rows."""
    people = evaluation.people
    names = sorted(sorted(people, key=lambda name: -people[name].error)[:MAX_LISTED_PEOPLE])
    return _tabulate("person", [("all", evaluation), *((_escape_name(name), people[name]) for name in names)])


def _tabulate(key: str, scores: list[tuple[str, Score]]) -> list[list[str]]:
    scale = max(abs(scores[0][1].error), abs(scores[0][1].before or 0))
    decimals = 2 - math.floor(math.log10(scale)) if 0 < scale < 1 else 2

    def format_value(value: float | tuple[float, float] | None, sign: str) -> str:
        if isinstance(value, tuple):
            return " to ".join(format_value(end, sign) for end in value) if value[1] < math.inf else "unknown"
        return "" if value is None else f"{value:{sign}z.{decimals}f}"

    columns = {"error": "error", "interval": "interval"}
    if any(score.before is not None for _, score in scores):
        columns = {"before": "before", "error": "after", "change": "change", "interval": "interval: after"}
        columns["change_interval"] = "interval: change"
    return [[key, "samples", *columns.values()]] + [
        [
            name,
            str(score.samples),
            *(format_value(getattr(score, field), "+" * ("change" in field)) for field in columns),
        ]
        for name, score in scores
    ]


def _format_table(heading: str, rows: list[list[str]], notes: list[str]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip() for name, *cells in rows)
    return "\n".join([heading, *lines, *(f"- {note}" for note in notes)])


def _escape_name(person: str) -> str:
    """A name from a file must neither imitate another row nor hold terminal control codes."""
    return (person or "(unnamed)") if person.isprintable() and person != "all" else repr(person)
