"""The adversarial autoencoder against the source-free default. The three cameras are simulated.

Each network is the average of ten checkpoints, trained on Columbia's people 1 to 28 or on the first spectrometer. Each
seed draws the target's samples and seeds the fit. Errors are in degrees, or for spectra in source standard deviations.
Finished cells are kept in .cache/autoencoder; delete them to measure again.
"""

import argparse
import json
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import torch
from torch import Tensor, nn

from benchmarks import data
from benchmarks.cases import CAMERAS, webcam
from benchmarks.sources import SOURCES, load_checkpoints
from gazeadapt import CheckpointEnsemble, DomainAdversarialAE, SourceFreeAdapter, profile_source, train_source
from gazeadapt.adversarial import autoencoder, training
from gazeadapt.errors import DivergenceError
from gazeadapt.gaze import angular_error

CACHE = Path(".cache/autoencoder")
UNLABELLED_COUNT, TEST_COUNT, SOURCE_SEED = 300, 500, 1
FEATURE_LAYERS = {"resnet18": "backbone.global_pool", "efficientnet": "backbone.global_pool", "cnn": "12", "mlp": "3"}
SIMULATED_CAMERAS: dict[str, Callable[[Tensor], Tensor]] = {
    "dim": lambda image: (0.4 * image + 3 / 255 * torch.randn_like(image)).clamp(0, 1),
    "monochrome": lambda image: (image[:, :1] ** 0.7).repeat(1, 3, 1, 1),
    "webcam": webcam,
}
TARGETS = [*SIMULATED_CAMERAS, "narrow", "one-person", "MPIIGaze"]


@dataclass(frozen=True)
class Variant:
    """A row that trains: its method, the arguments of `fit`, and a patch that removes one part."""

    method: str = "auto"
    arguments: dict[str, float] = field(default_factory=dict)
    patch: Callable[[], AbstractContextManager[object]] = nullcontext


VARIANTS = {
    "default": Variant(),
    "paper": Variant("paper"),
    "no-translation": Variant(patch=partial(patch.object, training, "translate_inputs", lambda inputs, _: inputs)),
    "no-final-correction": Variant(
        patch=partial(patch.object, autoencoder, "correct_remainder", lambda trained, *_: trained[0].state_dict())
    ),
    "no-anchor": Variant(patch=partial(patch.object, training, "ANCHOR_WEIGHT", 0)),
    "with-domain-loss": Variant(arguments={"domain_weight": 0.1}),
    "with-reconstruction": Variant(arguments={"reconstruction_weight": 0.1}),
}


@cache
def load_source(network: str, directory: Path) -> tuple[nn.Module, data.Labelled]:
    if network != "mlp":
        model = CheckpointEnsemble(load_checkpoints(network, directory, SOURCE_SEED)).merge()
        return model.to(memory_format=torch.channels_last), SOURCES[network].read_source(directory)
    torch.manual_seed(SOURCE_SEED)
    model = nn.Sequential(nn.Linear(105, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))
    source = (spectra := data.read_tablets(directory))[spectra.group == 0]
    labelled = source.inputs, source.labels
    return train_source(model, labelled, steps=1000, lr=1e-3, batch_size=32, progress=False).merge(), source


def draw_target(name: str, directory: Path, seed: int) -> tuple[Tensor, data.Labelled]:
    """Return unlabelled samples and a disjoint test set. `narrow-CAMERA` and `one-person-CAMERA` add a camera."""
    torch.manual_seed(seed)
    if name.startswith("spectrometer"):
        samples = (spectra := data.read_tablets(directory))[spectra.group == int(name[-1])]
    else:
        samples = data.read_mpiigaze(directory) if name == "MPIIGaze" else SOURCES["cnn"].read_target(directory)
    if name.startswith("narrow"):
        samples = samples[(samples.labels[:, 0] < 0) & (samples.labels[:, 1] >= 0)]
    if name.startswith("one-person"):
        samples = samples[samples.group == 31 + seed]
    samples = samples[torch.randperm(len(samples))[: UNLABELLED_COUNT + TEST_COUNT]]
    if camera := (CAMERAS | SIMULATED_CAMERAS).get(name.rpartition("-")[2]):
        samples = replace(samples, inputs=camera(samples.inputs).clamp(0, 1))
    count = min(UNLABELLED_COUNT, len(samples) // 2)
    return samples.inputs[:count], samples[count:]


def measure_error(options: argparse.Namespace, row: str, target: str, seed: int) -> float:
    """Return the error after the row's method, or NaN if it diverges."""
    network = options.network
    model, source = load_source(f"{network}-grey" if target == "MPIIGaze" else network, options.data)
    unlabelled, test = draw_target(target, options.data, seed)
    runtime = {"seed": seed, "progress": False}
    if row == "before":
        predictor = CheckpointEnsemble(model, **runtime)
    elif row == "source-free":
        profile = profile_source(model, source.inputs, **runtime)
        predictor = SourceFreeAdapter(model, profile=profile, **runtime).fit(unlabelled)
    else:
        variant = VARIANTS[row]
        predictor = DomainAdversarialAE(model, FEATURE_LAYERS[network], method=variant.method, **runtime)
        try:
            with variant.patch():
                predictor.fit(
                    unlabelled, source=(source.inputs, source.labels), steps=options.steps, **variant.arguments
                )
        except DivergenceError:
            return math.nan
    predictions = predictor.predict(test.inputs)
    errors = (predictions - test.labels).abs() if network == "mlp" else angular_error(predictions, test.labels)
    return float(errors.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("network", choices=FEATURE_LAYERS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--targets", nargs="+", default=TARGETS, help="for mlp: spectrometer-1, spectrometer-2")
    rows = ["before", "source-free", *VARIANTS]
    parser.add_argument("--rows", nargs="+", default=rows[:3], choices=rows)
    options = parser.parse_args()
    CACHE.mkdir(parents=True, exist_ok=True)
    errors: dict[tuple[str, str], list[float]] = {}
    for seed, target, row in product(options.seeds, options.targets, options.rows):
        path = CACHE / f"{options.network}_{row}_{target}_{options.steps}_{seed}.json"
        if not path.exists():
            path.write_text(json.dumps(measure_error(options, row, target, seed)))
        errors.setdefault((row, target), []).append(json.loads(path.read_text()))
        print(f"seed {seed}, {target}, {row}: {errors[row, target][-1]:.3f}", flush=True)
    print(f"\n| {options.network} | {' | '.join(options.targets)} |\n|---|{'--:|' * len(options.targets)}")
    for row in options.rows:
        print(f"| {row} | {' | '.join(f'{fmean(errors[row, target]):.2f}' for target in options.targets)} |")


if __name__ == "__main__":
    main()
