"""Time gazeadapt beside plain baselines, on CUDA where it is available. Run nothing else meanwhile."""

import argparse

import torch

from benchmarks.speed import adapting, commands, files, predicting, scaling, training
from benchmarks.speed.timing import IS_CUDA, print_header


def main() -> None:
    ratios = {
        "fit": adapting.time_default,
        "unrega": lambda: adapting.time_unrega(options.steps),
        "predict": predicting.time_predict,
        "stream": predicting.time_stream,
        "train": training.time_training,
        "files": files.time_files,
    }
    parts = ratios | {"scaling": scaling.time_scaling, "commands": commands.time_commands}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(parts), help="all by default")
    parser.add_argument("--steps", type=int, default=50 if IS_CUDA else 2, help="of UnReGA on the ResNet-18")
    options = parser.parse_args()
    device_name = torch.cuda.get_device_name() if IS_CUDA else f"CPU, {torch.get_num_threads()} threads"
    print(f"{device_name}, torch {torch.__version__}")
    names = [name for name in parts if name in (options.parts or parts)]
    if names[0] in ratios:
        print_header("Baseline", "gazeadapt", "Speed-up")
    for name in names:
        torch.manual_seed(0)
        parts[name]()


if __name__ == "__main__":
    main()
