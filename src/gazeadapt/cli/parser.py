"""The commands' arguments. Each is passed as the keyword of its name, and an omitted one keeps its default."""

import argparse
import re
from typing import Any

from gazeadapt._version import __version__

MODEL = "a saved directory, a Hub id, a reference name, or file.py:function or module:function"
UNLABELLED = "a directory of images, a video, a camera index, a label file or a data set"
LABELLED = "a directory with labels.csv, such a CSV, a label file or a data set"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "gazeadapt", description="Adapt a trained gaze model to a new camera, without labels.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"gazeadapt {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add_command(name: str, summary: str, data: str = "", output: str = "") -> Any:
        subparser = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            usage=f"gazeadapt {name}{' MODEL' * (name != 'demo')}{' DATA' * bool(data)}"
            f"{' -o PATH' * bool(output and name != 'demo')} [options]",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        if output:
            subparser.add_argument("-o", "--output", metavar="PATH", required=name != "demo", help=output)
            subparser.add_argument("--overwrite", action="store_true", help="replace what is there")
        subparser.add_argument("--traceback", action="store_true", help="show where an error arose")
        if name != "demo":
            _add_model_options(subparser)
        if name in ("predict", "evaluate", "export"):
            subparser.add_argument("--calibration", metavar="FILE", help="a .calibration file from calibrate")
        if data:
            _add_data_options(subparser, data, faces=name in ("adapt", "calibrate", "predict"))
        return subparser.add_argument

    add_command("demo", "train on simulated eyes, then adapt, calibrate and stream", output="the image (demo.png)")

    add = add_command(
        "train", "train on labelled patches; the same command resumes", LABELLED, "the directory to save in"
    )
    add("--epochs", type=int, metavar="N", help="passes over the data (40)")
    add("--keep", type=int, metavar="N", help="how many of the last checkpoints to save (10)")
    add("--lr", type=float, help="Adam's learning rate (1e-4)")
    add("--batch-size", type=int, metavar="N", help="samples in a step (128)")
    add("--workers", type=int, metavar="N", help="processes that read images (0)")
    add("--from-scratch", action="store_true", help="start a reference model without its published weights")
    add("--save-every", type=float, metavar="SECONDS", help="how often the state is saved (300)")

    add = add_command(
        "adapt", "adapt to unlabelled images or video", UNLABELLED, "the directory; the report is PATH.html"
    )
    add("--method", choices=["auto", "adabn", "unrega", "unrega-released"], help="the default is auto")
    add("--assume-sensor-shift", action="store_true", help="the sensor is known to have changed")
    add("--samples", type=int, metavar="N", help="how many samples to fit on (100)")
    add("--profile", metavar="FILE", help="the source data's statistics, from Profile.save")
    add("--images", type=int, metavar="N", help="show this many of the images in the report (0)")

    outputs = "a .calibration file, or a directory for the whole model; for whole frames, a .json file"
    add = add_command("calibrate", "fit one person or device from a few labels", LABELLED, outputs)
    add("--features", nargs="+", metavar="KEY", help="other values of the samples to use, such as head")

    add = add_command("predict", "write predictions as a CSV", UNLABELLED, "the .csv file, or - for standard output")
    add("--stream", action="store_true", help="follow changes of the sensor")
    add("--screen", metavar="FILE", help="a .json file from calibrate, which adds screen points")
    add("--smoothing", type=float, metavar="WEIGHT", help="the weight of earlier frames, from 0 to below 1 (0)")
    add("--video", metavar="FILE", help="also write the input video with arrows, as .mp4")

    add = add_command("evaluate", "print the error on labelled patches", LABELLED)
    add("--metric", choices=["angular", "distance", "absolute", "rmse"], help="by default the labels decide")

    add_command("export", "write a file that runs without gazeadapt", output="the .onnx or .pt2 file")
    return parser


def list_keywords(parser: argparse.ArgumentParser) -> set[str]:
    """Return the keywords of every command's options."""
    [commands] = (action.choices for action in parser._actions if isinstance(action.choices, dict))
    return {action.dest for command in commands.values() for action in command._actions}


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL)
    parser.add_argument("-q", "--quiet", dest="progress", action="store_false", help="show no progress")
    parser.add_argument("--device", help="such as cpu or cuda:1 (CUDA where there is one)")
    parser.add_argument("--seed", type=int, metavar="N", help="decides what is drawn at random (0)")

    add = parser.add_argument_group("the model's weights").add_argument
    add("-c", "--checkpoints", nargs="+", action="extend", metavar="PATH", help="a directory, or files")
    add("--last", type=int, metavar="N", help="take only the last N of them")
    add("--factory", metavar="FILE.py:FUNCTION", help="builds the architecture of a saved model that needs your class")
    add("--revision", help="a branch, tag or commit on the Hub")

    add = parser.add_argument_group("what the model takes and gives (saved with it)").add_argument
    add("--size", type=_parse_size, metavar="N|HxW", help="its images' side, or height x width")
    add("--grey", "--gray", action="store_true", help="it takes one channel")
    add("--bgr", action="store_true", help="it takes blue, green, red")
    add("--mean", type=_parse_numbers, metavar="M[,M,M]", help="subtracted from pixels in 0..1")
    add("--std", type=_parse_numbers, metavar="S[,S,S]", help="what they are then divided by")
    add("--order", choices=["pitch,yaw", "yaw,pitch"], metavar="pitch,yaw|yaw,pitch", help="the order of its angles")
    add("--degrees", action="store_true", help="it gives degrees, not radians")
    add("--not-gaze", action="store_true", help="it predicts something else")


def _add_data_options(parser: argparse.ArgumentParser, summary: str, faces: bool) -> None:
    parser.add_argument("data", metavar="DATA", help=summary)
    group = parser.add_argument_group("the data")
    group.add_argument("--format", help="such as images, csv or eth-xgaze (the layout decides)")
    group.add_argument("--read", action=_ReadOption, metavar="NAME=VALUE", help="a format's option, as split=train")
    add = group.add_mutually_exclusive_group().add_argument
    add("--patches", dest="frames", action="store_false", help="give the images to the model as they are")
    if faces:
        add("--frames", action="store_true", help="find and normalise the faces in them")
        group.add_argument("--camera", metavar="FILE", help="the camera's calibration (a guess)")
        group.add_argument("--smallest-face", type=int, metavar="PIXELS", help="look for faces this narrow, 40 or more")
        group.add_argument("--region", choices=["face", "eyes"], help="what is cut out (eyes if --size is wide)")


def _parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)(?:\s*[xX,\N{MULTIPLICATION SIGN}]\s*(\d+))?", text.strip())):
        raise argparse.ArgumentTypeError(f"expected a side such as 224, or height x width such as 36x60; got {text!r}")
    return int(match[1]), int(match[2] or match[1])


def _parse_numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.strip("[]() ").split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers such as 0.5 or 0.49,0.46,0.41; got {text!r}") from None


class _ReadOption(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        name, equals, text = values.partition("=")
        converters: dict[str, Any] = {
            "columns": lambda text: text.split(","),
            "signs": lambda text: tuple(map(int, text.split(","))),
            "every": int,
            "bit_depth": int,
        }
        try:
            if not equals:
                raise ValueError
            namespace.read = getattr(namespace, "read", {}) | {name: converters.get(name, str)(text)}
        except ValueError:
            raise argparse.ArgumentError(
                self, f"expected NAME=VALUE, as split=train or every=5; got {values!r}"
            ) from None
