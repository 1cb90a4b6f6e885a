import json
from pathlib import Path

from torch.testing import assert_close

from gazeadapt import commands
from gazeadapt.commands import adapting
from gazeadapt.reporting import html_report
from tests.helpers import dataset_fixtures
from tests.helpers.commands import CHECKPOINTS, read_images, snapshot_files


def test_report_error_keeps_previous_model_and_escapes_file_name(run, monkeypatch):
    run(f"adapt {CHECKPOINTS} -o adapted patches")
    Path("patches/z\x1b[2J.png").write_text("cut short")
    before = snapshot_files()
    monkeypatch.setattr(adapting, "check_outputs", lambda *_: None)  # as when the data is larger than its draw
    output = run(f"adapt {CHECKPOINTS} --mean 0.5 --samples 2 -o adapted --overwrite patches", code=1)
    assert "Writing the report" in output and "z\\x1b[2J.png" in output and "\x1b[2J" not in output
    assert snapshot_files() == before


def test_video_is_sampled_evenly(run, clip):
    assert "Specify the size" in run(f"adapt {CHECKPOINTS} -o adapted clip.mp4", code=1)
    run(f"adapt {CHECKPOINTS} --size 16x24 --samples 2 -o adapted clip.mp4")
    assert clip == [1, 3, 5, 7, 9, 11]
    assert commands.open_model("adapted", factory="model.py:build").options.input_fn.size == (16, 24)


def test_read_options_apply_and_labels_do_not_affect_fit(run):
    result = commands.adapt("model.py:build", "patches/labels.csv", "labelled", checkpoints="checkpoints")
    assert result.evaluation.metric == "angular"
    run(f"adapt {CHECKPOINTS} -o unlabelled patches")
    assert Path("labelled/config.json").read_text() == Path("unlabelled/config.json").read_text()
    dataset_fixtures.write_eth_xgaze(Path("xgaze").absolute())
    assert "--read split=" in run("evaluate model.py:Pupil xgaze", code=1)
    assert "Angular error" in run("evaluate model.py:FollowsHead xgaze --read split=train")


def test_report_thumbnails_are_not_preprocessed(run, monkeypatch):
    thumbnails = []
    monkeypatch.setattr(
        html_report, "_render_sample", lambda thumbnail, _: thumbnails.append(thumbnail) or ("", "", "")
    )
    adapting.adapt("model.py:Pupil", "patches", "adapted", images=1, bgr=True, mean=0.5)
    assert_close(thumbnails[0].pixels.permute(2, 0, 1), read_images()[thumbnails[0].row])


def test_method_options_reach_the_adapter(run):
    assert "adabn on 2 checkpoints" in run(f"adapt {CHECKPOINTS} --method adabn -o adabn patches")
    run(f"adapt {CHECKPOINTS} --assume-sensor-shift -o assumed patches")
    assert json.loads(Path("assumed/config.json").read_text())["settings"]["assume_sensor_shift"] is True
