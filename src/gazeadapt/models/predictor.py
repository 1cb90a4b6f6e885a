"""The protocol of everything that predicts."""

from typing import Any, Literal, Protocol, runtime_checkable

from torch import Tensor, nn

from gazeadapt._data.binder import Binder
from gazeadapt._torch.options import RuntimeOptions

OutputKind = Literal["gaze", "converted", "unknown"]


@runtime_checkable
class Predictor(Protocol):
    """What `evaluate`, `write_report`, `export` and `GazeTracker` take: an ensemble, adapter, autoencoder or stream."""

    @property
    def options(self) -> RuntimeOptions: ...

    @property
    def binder(self) -> Binder:
        """Converts a loader's item to a `Batch`, whose inputs are the arguments of `pipeline`."""

    @property
    def pipeline(self) -> nn.Module:
        """What `predict` runs, as one module that returns the prediction."""

    @property
    def output_kind(self) -> OutputKind:
        """`"gaze"` if declared as (pitch, yaw) in radians, and `"converted"` if calibrated to other units."""

    def predict(self, data: Any) -> Tensor:
        """Return the prediction, on the CPU, for a loader, a data set or one batch. A `Batch` is not bound again."""
