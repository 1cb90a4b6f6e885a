"""The methods that the benchmark compares. Each takes checkpoints and unlabelled samples, and returns a model."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from unittest.mock import patch

from torch import Tensor, nn

from gazeadapt import Auto, CheckpointEnsemble, SourceFreeAdapter
from gazeadapt.source_free import shift, trials

Method = Callable[[CheckpointEnsemble, Tensor], nn.Module]


def fit_model(ensemble: CheckpointEnsemble, samples: Tensor, method: str | Auto = "auto") -> nn.Module:
    return SourceFreeAdapter(ensemble, method, progress=False).fit(samples).model


def create_ablation(owner: ModuleType | type, **replacements: object) -> Method:
    """Return the default method with some attributes of `owner` replaced."""

    def fit_ablated(ensemble: CheckpointEnsemble, samples: Tensor) -> nn.Module:
        with patch.multiple(owner, **replacements):
            return fit_model(ensemble, samples)

    return fit_ablated


METHODS: dict[str, Method] = {
    "none": lambda ensemble, samples: ensemble[-1],
    "adabn": lambda ensemble, samples: fit_model(CheckpointEnsemble(ensemble.merge()), samples, "adabn"),
    "unrega": partial(fit_model, method="unrega"),
    "unrega-released": partial(fit_model, method="unrega-released"),
    "auto": fit_model,
    "assume-sensor-shift": partial(fit_model, method=Auto(assume_sensor_shift=True)),
    "no-population": create_ablation(shift.ShiftEstimate, filter_sensor=lambda self, displacement: displacement),
    "no-label-weight": create_ablation(trials, LABEL_SHIFT=0),
    "no-middle-layers": create_ablation(trials, MAX_LATE_CHANGE=0),
    "no-breadth-test": create_ablation(trials, MAX_LATE_CHANGE=1e9),
    "no-centring": create_ablation(trials, BROAD_SPREAD=1e9),
    "no-confirmation": create_ablation(trials, EVEN_ODDS_RESIDUAL=1e9),
}
