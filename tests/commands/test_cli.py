import os
import re
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch
from torch.testing import assert_close

from gazeadapt import SourceFreeAdapter, __version__, commands
from gazeadapt.cli import main
from gazeadapt.datasets import render_eyes
from tests.helpers.commands import CHECKPOINTS, FACTORY, read_angles, read_images, snapshot_files, write_patches


def test_documented_commands_run(run, clip, monkeypatch):
    monkeypatch.setattr(commands, "demo", lambda: "The demo has a test of its own.")
    write_patches("labelled", *render_eyes(20, seed=1))
    page = (Path(__file__).parents[2] / "docs/command-line.md").read_text(encoding="utf-8")
    lines = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines()
    assert {line.split()[1] for line in lines} == {
        "demo",
        "calibrate",
        "train",
        "adapt",
        "predict",
        "evaluate",
        "export",
    }
    output = "".join(run(line.removeprefix("gazeadapt ")) for line in lines)

    assert "Order of the outputs" in output and "Angular error" in output
    assert all(Path(name).is_file() for name in ("adapted.html", "arrows.mp4"))
    assert sorted(path.suffix for path in Path("adapted").glob("[!.]*")) == [".json", ".md", ".safetensors"]
    assert "0.png" not in Path("adapted.html").read_text(encoding="utf-8")
    (exported,) = onnxruntime.InferenceSession("adapted.onnx").run(None, {"image": read_images().numpy()})
    assert_close(torch.from_numpy(exported), read_angles("gaze.csv"))

    snippet = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], snippet)
    monkeypatch.setattr(SourceFreeAdapter, "push_to_hub", lambda *_: "")
    Path("adapted").rename("earlier"), Path("adapted.html").unlink()
    assert snippet["adapt_and_share"](read_images()).shape == (30, 2)


def test_help_imports_no_torch_and_closed_pipe_exits_141():
    script = """if True:
        import contextlib, sys, types, gazeadapt
        from gazeadapt.cli import main
        for line in ("--version", "--help", "adapt --help"):
            with contextlib.suppress(SystemExit), contextlib.redirect_stdout(sys.stderr):
                main(line.split())
        assert not {"torch", "numpy"} & set(sys.modules)
        gazeadapt.commands = types.SimpleNamespace(demo=lambda: "a result")
        sys.exit(main(["demo"]))
    """
    reading, writing = os.pipe()
    os.close(reading)
    environment = os.environ | {"PYTHONPATH": str(Path(commands.__file__).parents[2])}
    process = subprocess.run([sys.executable, "-c", script], stdout=writing, stderr=subprocess.PIPE, env=environment)
    os.close(writing)
    assert process.returncode == 141 and b"Error" not in process.stderr
    assert process.stderr.decode().startswith(f"gazeadapt {__version__}")


@pytest.mark.parametrize("line", ["", "adapt a b", "export a -o b --size big", "evaluate a b --read split"])
def test_unparsable_arguments_exit_2(line):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())


INVALID_COMMANDS = {
    "evaluate nothing patches": "no model 'nothing'.*resnet18",
    "evaluate checkpoints patches": "--checkpoints checkpoints",
    "evaluate resnet18 patches": "untrained",
    "evaluate unrega-resnet18 patches": "from its authors.*--checkpoints",
    "evaluate model.py:build patches": "random weights",
    "evaluate model.py:broken patches": r"model.py, line \d+: KeyError: 'weights'",
    "evaluate model.py:exits patches": "SystemExit",
    "evaluate model.py:missing patches": "no attribute 'missing'",
    "evaluate model.py:tensor patches": "got Tensor",
    "evaluate other.py:build patches": "no Python file",
    "evaluate model.py:three patches -c checkpoints": "does not fit",
    "evaluate model.py:Degrees patches": "cannot be angles in radians.* --degrees",
    f"evaluate {CHECKPOINTS} --seed 0 missing": "no file or directory",
    f"evaluate {CHECKPOINTS} --grey patches": "Check that --size and --grey",
    f"evaluate {CHECKPOINTS} --size 40x24 patches": "HEIGHTxWIDTH",
    f"evaluate {CHECKPOINTS} --mean 124,116,104 patches": "divide by 255",
    f"evaluate {CHECKPOINTS} --std 0 patches": "above 0",
    f"evaluate {CHECKPOINTS} --mean nan patches": "one number",
    f"evaluate {CHECKPOINTS} --format images patches": "has no labels",
    f"evaluate {CHECKPOINTS} --read columns=pitch,yaw patches": "--not-gaze",
    f"evaluate {CHECKPOINTS} {FACTORY} patches": "--factory does not apply",
    f"evaluate {CHECKPOINTS} --read unit=turns patches": "unit must.*--read unit=",
    f"evaluate {CHECKPOINTS} --calibration model.py patches": "model.py",
    "calibrate model.py:Pupil patches -o new.json": "read as patches",
    "calibrate model.py:Pupil patches -o new.json --frames --size 32": "need screen points",
    "predict model.py:Pupil patches -o new.csv --smoothing 0.5": "--smoothing does not apply",
    "adapt model.py:Pupil patches -o new --method adabn --assume-sensor-shift": "only to --method auto",
    f"export {CHECKPOINTS} -o new.onnx": "--size",
    f"export {CHECKPOINTS} -o checkpoints/epoch_0.pt --overwrite": r"must end in \.onnx or \.pt2",
    "predict model.py:Swapped patches -o new.csv": "--order yaw,pitch",
    "predict model.py:Degrees patches -o new.csv --order pitch,yaw": "--degrees",
    "predict model.py:Pupil patches -o new.csv --video new.mp4": "must be a video",
    "predict model.py:Pupil patches -o new.csv --camera model.py": "--camera does not apply",
    "adapt model.py:Swapped patches -o new": "--order yaw,pitch",
    "adapt model.py:Degrees patches -o new": "--degrees",
    "adapt model.py:Pupil patches -o new --method unrega": "2 or more.*--checkpoints",
    "predict model.py:Pupil patches -o new.csv --size 11000": "limit of 4,194,304 pixels",
    "train model.py:build patches -o new --epochs 0": "epochs must.*--epochs",
    # A broken factory shows that these are refused before any work.
    "predict model.py:broken patches -o patches/labels.csv --overwrite": "part of the data",
    "predict model.py:broken patches/labels.csv -o patches/../patches/labels.csv --overwrite": "also an input",
    "predict model.py:broken patches -o patches/labels.csv": "exists already.*--overwrite",
    "predict model.py:broken patches -o model.py/new.csv": "model.py is not writable",
    "adapt model.py:broken patches -o checkpoints": "not empty.*--overwrite",
    "adapt model.py:broken patches -o patches --overwrite": "also an input",
    "adapt model.py:broken patches -o new --images 99": "at most 48",
    "train model.py:broken patches -c checkpoints -o checkpoints --overwrite": "also an input",
}


def test_invalid_commands_print_error_and_modify_no_file(run):
    before = snapshot_files()
    for line, message in INVALID_COMMANDS.items():
        output = run(f"{line} -q", code=1)
        assert re.search(f"^error: .*{message}", output, re.DOTALL), line
        assert not re.search("_fn|=True", output), line
    assert "Interrupted" in run("predict model.py:interrupted patches -o new.csv", code=130)
    assert snapshot_files() == before
    with pytest.raises(ValueError, match="KeyError"):
        main(["evaluate", "model.py:broken", "patches", "--traceback"])
    with pytest.raises(TypeError, match="no option 'gray'"):
        commands.evaluate("model.py:Pupil", "patches", gray=True)
