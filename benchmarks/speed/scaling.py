"""Every other public call on a typical input, and on one ten times as large."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.optim.swa_utils import update_bn

import gazeadapt as ga
from benchmarks import networks
from benchmarks.speed.timing import format_duration, make_checkpoints, measure_seconds, print_cells, print_header
from gazeadapt.datasets import cheap_camera, render_eyes


def list_calls(samples: int, members: int, directory: Path) -> dict[str, Callable[[], object]]:
    torch.manual_seed(0)
    (eyes, gaze), model = render_eyes(samples), networks.light_cnn(3)
    update_bn([eyes[:100]], model)
    models, target, quiet = make_checkpoints(model, members), cheap_camera(eyes), {"progress": False}
    adapter, ensemble = ga.SourceFreeAdapter(models, **quiet).fit(target), ga.CheckpointEnsemble(models, **quiet)
    states = [item.state_dict() for item in models]

    def fit(method: str | ga.Shrinkage, **options: int) -> object:
        return ga.SourceFreeAdapter(models, method, samples=samples, **options, **quiet).fit(target)

    return {
        "`fit`": lambda: fit("auto"),
        "`fit`, AdaBN": lambda: fit("adabn"),
        "`fit`, `Shrinkage`": lambda: fit(ga.Shrinkage(slope=(2, 2), noise_std=(0, 0))),
        "`fit`, UnReGA, 5 steps": lambda: fit("unrega", steps=5),
        "`stream`": lambda: adapter.stream()(list(target.split(1))),
        "`predict` with the spread": lambda: adapter.predict(target, return_std=True),
        "`from_checkpoints`": lambda: ga.CheckpointEnsemble.from_checkpoints(model, states),
        "`merge`": lambda: ensemble.merge(target),
        "`profile_source`": lambda: ga.profile_source(ensemble, eyes, samples),
        "`save_pretrained`": lambda: adapter.save_pretrained(directory),
        "`from_pretrained`": lambda: ga.SourceFreeAdapter.from_pretrained(directory, model),
        "`evaluate`": lambda: ga.evaluate(adapter, (target, gaze), metric="angular", **quiet),
        "`write_report`": lambda: ga.write_report(
            adapter, (target, gaze), directory / "r.html", overwrite=True, **quiet
        ),
        "`check_gaze_model`": lambda: ga.gaze.check_gaze_model(adapter, target, **quiet),
        "`calibrate`": lambda: adapter.calibrate((target, gaze)),
        "`export`": lambda: ga.export(adapter, directory / "model.onnx", target[:2], overwrite=True),
    }


def time_scaling() -> None:
    times = []
    for samples, members in ((50, 2), (100, 10), (1000, 10), (100, 100)):  # the first run pays for the imports
        with TemporaryDirectory() as directory:
            calls = list_calls(samples, members, Path(directory))
            times.append({name: measure_seconds(call) for name, call in calls.items()})
    print_header("100 samples, 10 checkpoints", "1,000 samples", "100 checkpoints")
    for name, baseline in times[1].items():
        ratios = [f"x{scaled[name] / baseline:.1f}" for scaled in times[2:]]
        print_cells(name, format_duration(baseline), *ratios)
