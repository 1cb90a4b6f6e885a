"""The report of a fit."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

Status = Literal["adapted", "no_shift", "skipped"]


@dataclass(frozen=True)
class Report:
    """What a fit measured and decided. Print it to read it. It holds no sample, and no prediction for one.

    Attributes:
        method: The method's name.
        status: `"adapted"` if a weight or buffer changed, `"no_shift"` if none was needed, and `"skipped"` if the
            method could not or would not act.
        reason: A short code for the decision.
        samples: How many samples were used.
        population: How many they were drawn from.
        members: How many checkpoints were adapted.
        averaged: Whether the resulting model is the average of several checkpoints.
        notes: The findings, as sentences.
        figures: Named measurements.
        history: The loss and its terms at each step, for methods that take steps.
        layer_shifts: The measured shift by layer name: one mapping, or one for each member if they cannot be averaged.
    """

    method: str
    status: Status
    reason: str
    samples: int
    population: int
    members: int
    averaged: bool = False
    notes: list[str] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)
    history: dict[str, list[float]] = field(default_factory=dict)
    layer_shifts: list[dict[str, float]] = field(default_factory=list)

    @property
    def changed(self) -> bool:
        """Whether any weight or buffer differs from the source's."""
        return self.status == "adapted"

    def to_dict(self) -> dict[str, Any]:
        """Return the fields, and `changed`, as JSON values."""
        return asdict(self) | {"changed": self.changed}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Read what `to_dict` returned. Formats 1 and 2 hold `changed`, but no status or reason."""
        values = {"status": "adapted" if values["changed"] else "skipped", "reason": "unrecorded"} | values
        return cls(**{name: value for name, value in values.items() if name != "changed"})

    def __str__(self) -> str:
        checkpoints = f"{self.members} checkpoint{'s' * (self.members != 1)}"
        subject = "the average of the checkpoints" if self.averaged else "the model"
        outcome = f"{subject} was adapted" if self.changed else f"{subject} is unchanged"
        heading = f"{self.method} on {checkpoints} and {self.samples} of {self.population} samples: {outcome}"
        return "\n".join([f"{heading} ({self.status}, {self.reason}).", *(f"- {note}" for note in self.notes)])
