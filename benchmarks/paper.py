"""UnReGA's Table 1 on an ImageNet ResNet-18, the enhancer's drift, and shrinkage with disjoint validation people.

The source is Columbia's people 1 to 28. Training runs and predictions are kept in .cache/paper, so a run resumes.
"""

import argparse
import copy
from collections.abc import Callable
from functools import cache, lru_cache, partial
from itertools import product
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from benchmarks import data
from benchmarks.cases import CAMERAS, noisy, webcam
from benchmarks.sources import SOURCES, load_checkpoints
from gazeadapt import CheckpointEnsemble, GazeKeepingEnhancer, Shrinkage, SourceFreeAdapter, train_source
from gazeadapt.enhancer import degrade
from gazeadapt.gaze import angular_error

CACHE = Path(".cache/paper")
SEED, UNLABELLED_COUNT, TEST_COUNT, LAST_VALIDATION_PERSON = 1, 100, 360, 34
PRETRAIN_STEPS, FIT_STEPS, CHECKPOINT_STEPS, BATCH_SIZE = 800, 150, 15, 32
LIMIT_STEPS, TUNING_STEPS, DRIFT_COUNT = 1500, 300, 240
# Whether each row uses the enhancer, and its method.
ROWS = {
    "ModelAvg": (False, None),
    "EnhanceFace": (True, None),
    "UnReGA-": (False, "unrega"),
    "UnReGA-, released preset": (False, "unrega-released"),
    "UnReGA without averaging": (True, "unrega"),
    "UnReGA": (True, "unrega"),
    "`auto`": (False, "auto"),
    "`auto` after the enhancer": (True, "auto"),
}


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def compute_error(predictions: Tensor, labels: Tensor) -> float:
    return float(angular_error(predictions, labels).mean())


def shuffle_samples(samples: data.Labelled) -> data.Labelled:
    return samples[torch.randperm(len(samples), generator=torch.Generator().manual_seed(SEED))]


def select_quadrant(samples: data.Labelled) -> Tensor:
    return (samples.labels[:, 0] < 0) & (samples.labels[:, 1] >= 0)


class Pipeline:
    """The models of one source, each trained on first use."""

    def __init__(self, name: str, directory: Path):
        self.name, self.cache_directory = name, CACHE / name
        self.source, self.unseen = SOURCES[name].read_source(directory), SOURCES[name].read_target(directory)
        self.estimator = load_checkpoints(name, directory, SEED)[-1].to(memory_format=torch.channels_last)
        self.pretrain_enhancer, self.train_ensemble = cache(self._pretrain_enhancer), cache(self._train_ensemble)
        self.fit_adapter = lru_cache(1)(self._fit_adapter)

    def _pretrain_enhancer(self) -> GazeKeepingEnhancer:
        enhancer = GazeKeepingEnhancer(self.estimator, perceptual=None, discriminator=None, seed=SEED, progress=False)
        return enhancer.pretrain(self.source.inputs, steps=PRETRAIN_STEPS, folder=self.cache_directory)

    def fit_enhancer(self, name: str = "fit", steps: int = FIT_STEPS, **options: float) -> GazeKeepingEnhancer:
        labelled, directory = (self.source.inputs, self.source.labels), self.cache_directory / name
        return copy.deepcopy(self.pretrain_enhancer()).fit(labelled, steps=steps, folder=directory, **options)

    def _train_ensemble(self, is_enhanced: bool) -> tuple[CheckpointEnsemble, nn.Module | None]:
        """Continue at the source's constant learning rate for ten checkpoints, with the enhancer (eq. 4) or without."""
        dataset, enhancer = (
            TensorDataset(self.source.inputs, self.source.labels),
            self.fit_enhancer() if is_enhanced else None,
        )
        loader = DataLoader(
            dataset, BATCH_SIZE, sampler=RandomSampler(dataset, num_samples=CHECKPOINT_STEPS * BATCH_SIZE)
        )
        options = {"lr": SOURCES[self.name].lr, "folder": self.cache_directory / f"enhanced-{is_enhanced}"}
        return train_source(self.estimator, loader, 10, 10, enhancer, seed=SEED, progress=False, **options), enhancer

    def predict_row(self, row: str, unlabelled: Tensor, images: Tensor) -> Tensor:
        if row == "Baseline":
            return CheckpointEnsemble(self.train_ensemble(False)[0][-1], progress=False).predict(images)
        adapter = self.fit_adapter(*ROWS[row], unlabelled)
        if row.endswith("without averaging"):
            with torch.no_grad():
                return adapter.members.predict(
                    torch.cat([*map(self.train_ensemble(True)[1], images.split(BATCH_SIZE))])
                )
        return adapter.predict(images)

    def _fit_adapter(self, is_enhanced: bool, method: str | None, unlabelled: Tensor) -> SourceFreeAdapter:
        ensemble, enhancer = self.train_ensemble(is_enhanced)
        adapter = SourceFreeAdapter(ensemble, method or "auto", enhancer, seed=SEED, progress=False)
        return adapter.fit(unlabelled) if method else adapter


def load_predictions(path: Path, predict: Callable[[], Tensor]) -> Tensor:
    if not path.exists():
        predictions = predict()
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({"predictions": predictions.contiguous()}, path)
    return load_file(path)["predictions"]


def print_table_1(pipeline: Pipeline, options: argparse.Namespace) -> None:
    """Adapt to narrow labels and poor images. Also score on wide labels, which the adaptation did not see."""
    if pipeline.name.endswith("grey"):
        narrow, wide, camera = shuffle_samples(data.read_mpiigaze(options.data)), None, torch.clone
    else:
        unseen, camera = shuffle_samples(pipeline.unseen), webcam
        narrow = unseen[is_narrow := select_quadrant(unseen)]
        wide = unseen[~is_narrow | (is_narrow.cumsum(0) > UNLABELLED_COUNT)][:TEST_COUNT]
    unlabelled, test = camera(narrow.inputs[:UNLABELLED_COUNT]), narrow[UNLABELLED_COUNT:][:TEST_COUNT]
    images = camera(torch.cat([test.inputs, *([wide.inputs] if wide else [])]))

    def predict(row: str) -> tuple[Tensor, ...]:
        path = pipeline.cache_directory / f"{''.join(filter(str.isalnum, row.replace('-', 'minus')))}.safetensors"
        return load_predictions(path, partial(pipeline.predict_row, row, unlabelled, images)).tensor_split([len(test)])

    print_row("Table 1", "Error", "Slope", "Error from that slope alone", "Wide labels")
    for row in options.rows:
        predictions, wide_predictions = predict(row)
        shrinkage = ["", ""]
        if row.startswith("UnReGA"):  # regress on the predictions before the adaptation, without labels
            before = predict("EnhanceFace" if ROWS[row][0] else "ModelAvg")[0]
            centred = before - before.mean(0)
            slope = (centred * predictions).sum(0) / centred.square().sum(0)
            shrinkage = [float(slope.mean()), compute_error(before.mean(0) + slope * centred, test.labels)]
        wide_error = compute_error(wide_predictions, wide.labels) if wide else ""
        print_row(row, compute_error(predictions, test.labels), *shrinkage, wide_error)


def print_drift(pipeline: Pipeline, _: argparse.Namespace) -> None:
    """The last rows show the limit: they optimise drift alone, in the enhancer or in a copy of the whole estimator."""
    drift_only = {"lr": 2e-4, "gaze_weight": 0, "consistency_weight": 100}
    enhancers = {
        "`pretrain`": pipeline.pretrain_enhancer,
        "`fit`": pipeline.fit_enhancer,
        "Eq. 3 alone, ten times as long": partial(pipeline.fit_enhancer, "limit", LIMIT_STEPS, **drift_only),
    }
    print_row("Drift in milliradians", "`degrade`", "webcam", "clean")
    for index, (name, train) in enumerate(enhancers.items()):
        enhancer = train()
        results = [enhancer.measure(pipeline.unseen.inputs, camera, DRIFT_COUNT) for camera in (degrade, webcam)]
        if not index:
            print_row("No enhancer", *(1000 * result.drift_degraded for result in results), 0)
        print_row(name, *(1000 * result.drift_enhanced for result in results), 1000 * results[0].drift_clean)

    torch.manual_seed(SEED)
    estimator, tuned = pipeline.estimator, tune_on_degraded(pipeline.estimator, pipeline.source.inputs)
    batches = shuffle_samples(pipeline.unseen).inputs[: 4 * DRIFT_COUNT].split(8)

    @torch.no_grad()
    def measure_drift(model: nn.Module, camera: Callable[[Tensor], Tensor]) -> float:
        return 1000 * float(torch.cat([model(camera(batch)) - estimator(batch) for batch in batches]).abs().mean())

    print_row("The estimator, tuned", *(measure_drift(tuned, camera) for camera in (degrade, webcam, torch.clone)))
    print_row("Noise of 5/255 alone", measure_drift(estimator, lambda batch: batch + 5 / 255 * torch.randn_like(batch)))


def tune_on_degraded(estimator: nn.Module, images: Tensor) -> nn.Module:
    """Return a copy that has learnt to predict, from a degraded image, what `estimator` does from the original."""
    model = copy.deepcopy(estimator)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(TUNING_STEPS):
        optimizer.param_groups[0]["lr"] = 2e-4 * (1 - step / TUNING_STEPS)
        batch = images[torch.randint(len(images), (BATCH_SIZE,))]
        with torch.no_grad():
            expected = estimator(batch)
        optimizer.zero_grad()
        nn.functional.l1_loss(model(torch.cat([*map(degrade, batch.split(8))])), expected).backward()
        optimizer.step()
    return model


def print_combination(pipeline: Pipeline, _: argparse.Namespace) -> None:
    """Compare `auto` after the enhancer with each alone."""
    unseen = shuffle_samples(pipeline.unseen)
    cameras = {"webcam": webcam, "noisy": noisy, "tungsten": CAMERAS["tungsten"], "night": CAMERAS["night"]}
    print_row("Target", "Neither", "`auto`", "Enhancer", "Both")
    for name, camera in cameras.items():
        for kind, target in (("wide", unseen), ("narrow", unseen[select_quadrant(unseen)])):
            images, errors = camera(target.inputs[: UNLABELLED_COUNT + TEST_COUNT]).clamp(0, 1), []
            for is_enhanced, method in product((False, True), (None, "auto")):
                adapter = pipeline.fit_adapter(is_enhanced, method, images[:UNLABELLED_COUNT])
                labels = target.labels[UNLABELLED_COUNT : len(images)]
                errors.append(compute_error(adapter.predict(images[UNLABELLED_COUNT:]), labels))
            print_row(f"{name}, {kind}", *errors)


def print_shrinkage(options: argparse.Namespace) -> None:
    """Error after over error before. Each half of the unseen people validates for the other half."""
    print_row("Shrinkage", "narrow labels", "wide labels", "wide after a narrow fit")
    for name in ("resnet18", "efficientnet", "cnn"):
        model = CheckpointEnsemble(
            CheckpointEnsemble(load_checkpoints(name, options.data, SEED)).merge(), progress=False
        )
        unseen, ratios = shuffle_samples(SOURCES[name].read_target(options.data)), []
        for is_validation in (unseen.group <= LAST_VALIDATION_PERSON, unseen.group > LAST_VALIDATION_PERSON):
            validation, wide = unseen[is_validation][:TEST_COUNT], unseen[~is_validation]
            method = Shrinkage.from_validation(model.predict(validation.inputs), validation.labels)
            narrow = wide[select_quadrant(wide)]
            for fitted, scored in ((narrow, narrow), (wide, wide), (narrow, wide)):
                adapter = SourceFreeAdapter(model, method, progress=False).fit(fitted.inputs[:UNLABELLED_COUNT])
                test = scored[-min(len(scored) - UNLABELLED_COUNT, 200) :]
                after, before = (compute_error(item.predict(test.inputs), test.labels) for item in (adapter, model))
                ratios.append(after / before)
        print_row(name, *(f"{first:.2f}, {second:.2f}" for first, second in zip(ratios[:3], ratios[3:], strict=True)))


def main() -> None:
    tables = {"table-1": print_table_1, "drift": print_drift, "combination": print_combination}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of data sets that docs/results.md lists")
    parser.add_argument("table", choices=[*tables, "shrinkage"])
    parser.add_argument("--source", choices=["resnet18", "resnet18-grey"], default="resnet18", help="grey: to MPIIGaze")
    parser.add_argument("--rows", nargs="+", default=["Baseline", *ROWS], choices=["Baseline", *ROWS])
    options = parser.parse_args()
    if options.table == "shrinkage":
        print_shrinkage(options)
    else:
        tables[options.table](Pipeline(options.source, options.data), options)


if __name__ == "__main__":
    main()
