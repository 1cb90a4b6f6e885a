"""Exception and warning types. Each subclasses a built-in type, and carries its facts as fields."""

from collections.abc import Sequence
from os import PathLike


class GazeAdaptError(Exception):
    """Base class. The message is `problem` followed by `remedy`.

    Attributes:
        problem: What arrived and what was expected.
        remedy: What to pass instead, in terms of the Python API.
        arguments: The names of the arguments at fault, or of those that would resolve the problem.
        path: The file or directory concerned, if any.
    """

    def __init__(
        self, problem: str, remedy: str = "", *, arguments: Sequence[str] = (), path: str | PathLike[str] | None = None
    ):
        super().__init__(f"{problem} {remedy}".rstrip())
        self.problem, self.remedy, self.arguments, self.path = problem, remedy, tuple(arguments), path


class ArgumentError(GazeAdaptError, ValueError):
    """An argument is invalid, or a required one is missing."""


class BatchError(GazeAdaptError, ValueError):
    """The data is empty or ambiguous, or does not match the model's `forward`."""


class LabelError(BatchError):
    """A batch has no label that its prediction can be compared with."""


class ModelError(GazeAdaptError, ValueError):
    """The model is unsupported, or raised an exception on a batch."""


class OutputError(ModelError):
    """The model's output is ambiguous, misshapen or not finite."""


class MergeError(GazeAdaptError, ValueError):
    """The average of the checkpoints' weights is not a working model."""


class DivergenceError(GazeAdaptError, ValueError):
    """An optimisation diverged. The earlier weights are kept."""


class FileFormatError(GazeAdaptError, ValueError):
    """A file is corrupt, in an unsupported format, or belongs to another model or run."""


class LimitError(GazeAdaptError, ValueError):
    """An input exceeds a stated limit."""


class OutputExistsError(GazeAdaptError, FileExistsError):
    """Writing would replace a file or a saved model."""


class MissingExtraError(GazeAdaptError, ModuleNotFoundError):  # type: ignore[misc]  # both define `path`
    """An optional dependency is not installed."""


class UntrainedHeadWarning(UserWarning):
    """A reference model predicts with a head that has not been trained."""


class CalibrationDroppedWarning(UserWarning):
    """A fit changed the weights that the calibration was fitted to."""
