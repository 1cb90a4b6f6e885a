"""Each command, without start-up, on a small CNN and a directory of patches, and on ten times as many."""

import io
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from torchvision.io import write_png

from benchmarks.speed.timing import format_duration, measure_seconds, print_cells, print_header
from gazeadapt.cli import main
from gazeadapt.datasets import render_eyes

FACTORY = "benchmarks.networks:cnn"
COMMANDS = {
    "train": f"{FACTORY} @/patches --epochs 2 --lr 1e-3 -o @/trained",
    "adapt": f"@/trained @/patches --factory {FACTORY} -o @/adapted",
    "predict": f"@/adapted @/patches --factory {FACTORY} -o @/gaze.csv",
    "evaluate": f"@/adapted @/patches --factory {FACTORY}",
    "calibrate": f"@/adapted @/patches --factory {FACTORY} -o @/user.calibration",
    "export": f"@/adapted --factory {FACTORY} -o @/model.onnx",
}


def time_each_command(count: int, directory: Path) -> list[float]:
    (directory / "patches").mkdir()
    lines = ["file,pitch_rad,yaw_rad"]
    for index, (image, (pitch, yaw)) in enumerate(zip(*render_eyes(count), strict=True)):
        write_png((255 * image).byte(), str(directory / f"patches/{index}.png"))
        lines.append(f"{index}.png,{pitch},{yaw}")
    (directory / "patches/labels.csv").write_text("\n".join(lines), encoding="utf-8")

    def run_command(name: str) -> None:
        arguments = [word.replace("@", str(directory)) for word in COMMANDS[name].split()]
        with redirect_stdout(output := io.StringIO()), redirect_stderr(output):
            exit_code = main([name, *arguments])
        if exit_code:
            raise RuntimeError(f"gazeadapt {name} exited with {exit_code}: {output.getvalue()}")

    return [measure_seconds(partial(run_command, name)) for name in COMMANDS]


def time_commands() -> None:
    columns = []
    for count in (50, 300, 3000):  # the first run pays for the imports
        with TemporaryDirectory() as directory:
            columns.append(time_each_command(count, Path(directory)))
    print_header("300 images", "3,000 images")
    for name, *cells in zip(COMMANDS, *columns[1:], strict=True):
        print_cells(f"`{name}`", *map(format_duration, cells))
