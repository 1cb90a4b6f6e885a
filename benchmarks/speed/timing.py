"""Timers, the result table, and inputs that serve only for timing."""

import copy
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
IS_CUDA = DEVICE.type == "cuda"
Function = Callable[[], object]


def measure_seconds(function: Function) -> float:
    start = time.perf_counter()
    function()
    if IS_CUDA:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def compare_times(baseline: Function, functions: dict[str, Function], repeats: int = 3, calls: int = 1) -> None:
    """Print each function's fastest run of `calls` calls. Runs alternate, so that load on the machine affects all."""

    def measure_call(function: Function) -> float:
        return measure_seconds(lambda: [function() for _ in range(calls)]) / calls

    times = [list(map(measure_call, (baseline, *functions.values()))) for _ in range(repeats)]
    baseline_seconds, *fastest = map(min, zip(*times, strict=True))
    for name, seconds in zip(functions, fastest, strict=True):
        print_row(name, baseline_seconds, seconds)


def print_header(*titles: str) -> None:
    print()
    print_cells("", *titles)
    print_cells("---", *["--:"] * len(titles))


def print_cells(*cells: str) -> None:
    print(f"|{'|'.join(cells)}|", flush=True)


def print_row(name: str, baseline_seconds: float, seconds: float) -> None:
    print_cells(name, format_duration(baseline_seconds), format_duration(seconds), f"{baseline_seconds / seconds:.2f}")


def format_duration(seconds: float) -> str:
    return f"{1e3 * seconds:.3g} ms" if seconds < 1 else f"{seconds:.{2 if seconds < 10 else 1}f} s"


def resize_images(images: Tensor, side: int = 224) -> Tensor:
    return nn.functional.interpolate(images, (side, side), mode="bilinear")


def make_checkpoints(model: nn.Module, count: int) -> list[nn.Module]:
    """Return copies on `DEVICE` with 1% of noise in their weights."""
    models = [copy.deepcopy(model).to(DEVICE).eval() for _ in range(count)]
    for weight in (weight for member in models for weight in member.parameters()):
        weight.data *= 1 + 0.01 * torch.randn_like(weight)
    return models
