import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gazeadapt import CheckpointEnsemble, DomainAdversarialAE, SourceFreeAdapter, commands, load_model
from gazeadapt.commands.factories import call_factory
from gazeadapt.datasets import render_eyes
from gazeadapt.gaze import angular_error
from tests.helpers.commands import (
    CHECKPOINTS,
    FACTORY,
    read_angles,
    read_images,
    read_table,
)


def test_saved_preprocessing_applies_in_commands_and_python(run, hub):
    declared = "--size 16x20 --bgr --mean 0.4,0.5,0.6 --std 0.25 --order yaw,pitch --degrees"
    run(f"adapt {CHECKPOINTS} {declared} patches -o adapted")
    network = call_factory("model.py:build", 0)
    loaded = SourceFreeAdapter.from_pretrained("adapted", network)
    plain = loaded.model
    images = read_images(size=(16, 20))
    expected = plain((images.flip(1) - torch.tensor([0.4, 0.5, 0.6])[:, None, None]) / 0.25).flip(1).deg2rad().detach()

    opened = commands.open_model("adapted", factory="model.py:build")
    assert_close(opened.predict(images), expected)
    assert_close(loaded.predict(images), expected)
    assert isinstance(opened.predictor, SourceFreeAdapter)
    assert_close(opened.predict((255 * images).round().byte()), expected)
    for wrong, message in [(read_images(), "aspect ratio"), ((images - 0.5) / 0.1, "0..1")]:
        with pytest.raises(ValueError, match=message):
            opened.predict(wrong)
    opened.push_to_hub("someone/adapted")
    run(f"predict someone/adapted patches {FACTORY} -o gaze.csv")
    assert_close(read_angles("gaze.csv"), expected)
    run(f"export adapted {FACTORY} {declared} -o adapted.pt2")
    assert_close(torch.export.load("adapted.pt2").module()(images), expected)
    error = angular_error(expected, render_eyes(30)[1]).mean().item()
    assert commands.evaluate("adapted", "patches", factory="model.py:build").error == pytest.approx(error, rel=1e-4)
    run(f"adapt adapted patches {FACTORY} -o twice")
    assert commands.open_model("twice", factory="model.py:build").options.input_fn == opened.options.input_fn
    for other in ("--size 24", "--mean 0.5", "--order pitch,yaw"):
        assert "was saved with" in run(f"evaluate adapted patches {FACTORY} {other}", code=1)


def test_config_is_validated_and_never_imported(run):
    run("adapt model.py:Swapped patches --order yaw,pitch -o adapted")
    config = json.loads(Path("adapted/config.json").read_text())
    assert "model.py" not in json.dumps(config) + Path("adapted/README.md").read_text()
    Path("adapted/config.json").write_text(json.dumps(config | {"architecture": "model.py:interrupted"}))
    assert "--factory" in run("evaluate adapted patches", code=1)
    config["images"]["size"] = [10**6, 10**6]
    Path("adapted/config.json").write_text(json.dumps(config))
    assert "corrupt" in run("evaluate adapted patches --factory model.py:Swapped", code=1)


def test_models_saved_from_python_open(run):
    network, images = call_factory("model.py:build", 0), read_images()
    saves = {
        "ensemble": CheckpointEnsemble(network),
        "autoencoder": DomainAdversarialAE(network, "10"),
        "enhanced": SourceFreeAdapter(network, enhancer=nn.Identity()),
        "own": CheckpointEnsemble(network, input_fn=lambda batch: batch),
        "screen": SourceFreeAdapter(network).calibrate((images, 500 * network(images).detach()), same_units=False),
    }
    for name, model in saves.items():
        model.save_pretrained(name)
    for name in ("ensemble", "autoencoder"):
        run(f"predict {name} patches {FACTORY} -o {name}.csv")
        assert_close(read_angles(f"{name}.csv"), saves[name].predict(images))
    run(f"adapt autoencoder patches {FACTORY} -o adapted")
    for name in ("own", "enhanced"):
        assert "only from_pretrained" in run(f"evaluate {name} patches {FACTORY} --mean 0.5", code=1)
    run(f"predict screen patches {FACTORY} -o screen.csv")
    assert list(read_table("screen.csv")[0]) == ["name", "output_0", "output_1"]
    assert "warning: The calibration" in run(f"adapt screen patches {FACTORY} -o uncalibrated")


def test_reference_model_needs_trained_head_and_no_factory(run):
    model = load_model("efficientnetv2-b0", pretrained=False)
    torch.save(model.state_dict(), "zeros.pt")
    assert "untrained" in run("evaluate efficientnetv2-b0 patches -c zeros.pt", code=1)
    nn.init.normal_(model.network.classifier.weight, std=0.01)
    CheckpointEnsemble(model).save_pretrained("reference")
    assert "its own preprocessing" in run("evaluate reference patches --mean 0.5", code=1)
    run("predict reference patches/0.png -o gaze.csv")
    assert_close(read_angles("gaze.csv"), model(read_images()[:1]).detach())
