"""Every Python snippet in the docs runs, as does every example, and every quoted error is real."""

import builtins
import re
import runpy
from pathlib import Path

import lightning
import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gazeadapt import CheckpointEnsemble, SourceFreeAdapter, errors, evaluate, load_model, train_source
from gazeadapt.datasets import cheap_camera, render_eyes
from gazeadapt.gaze import Camera, DlibLandmarks
from gazeadapt.gaze.pose import CENTRE, FACE, IBUG
from tests.helpers.commands import write_clip, write_patches
from tests.helpers.models import Head, build_cnn, build_mlp, make_checkpoints, make_images, make_rows

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
SNIPPETS = {name: code for name, text in PAGES.items() if (code := re.findall(r"```python\n(.*?)```", text, re.DOTALL))}


class UserModel(nn.Sequential):
    def forward(self, unusual_name):  # a snippet that runs with this name also runs with `x`, `image` or `input`
        return super().forward(unusual_name)


class UserModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = build_cnn()

    def forward(self, unusual_name):
        return self.network(unusual_name)

    def training_step(self, batch):
        return nn.functional.l1_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-4)


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture(scope="module")
def trained():
    """The docs assume a trained model, whose predictions follow the labels."""
    data = render_eyes(400, seed=1)
    return train_source(lambda: UserModel(*build_cnn()), data, 10, keep=3, lr=3e-3, batch_size=20, device="cpu")


def create_user_files(code, hub, monkeypatch):
    """Create the files that `code` expects its reader to have."""
    if '"patches"' in code:
        write_patches("patches", *render_eyes(20))
    if '"weights.pt"' in code:
        torch.save(timm.create_model("resnet10t", num_classes=2).state_dict(), "weights.pt")
    if (name := "ptgaze-eth-xgaze-resnet18") in code:
        hub.commit(
            f"hysts/{name}", {"model.safetensors": save(load_model(name, pretrained=False).network.state_dict())}
        )
    if '"clip.mp4"' in code:
        write_clip("clip.mp4", [np.full((120, 160, 3), 100, np.uint8)] * 3)
        points = np.full((68, 3), [0.0, 0, 700])
        points[IBUG] += FACE - CENTRE
        landmarks = (points / points[:, 2:]) @ Camera.guess(160, 120).matrix[:2].T
        monkeypatch.setattr(DlibLandmarks, "__call__", lambda *_: [landmarks])


@pytest.mark.parametrize("snippets", SNIPPETS.values(), ids=SNIPPETS)
def test_snippets_run(snippets, trained, hub, monkeypatch):
    create_user_files("".join(snippets), hub, monkeypatch)
    images, gaze = render_eyes(40)
    namespace = {
        "model": trained.merge(),
        "module": UserModule(),
        "ensemble": CheckpointEnsemble(list(trained)),
        "source_loader": DataLoader(TensorDataset(images, gaze), 20),
        "high_quality_loader": DataLoader(images, 20),
        "target_loader": DataLoader(TensorDataset(cheap_camera(images), torch.zeros(40)), 20),
        "labelled_loader": DataLoader(TensorDataset(cheap_camera(images), gaze), 20),
    }
    for snippet in snippets:
        exec(snippet, namespace)


def test_signal_example_halves_error():
    result = runpy.run_path(ROOT / "examples/signal_model.py")
    assert result["after"] < result["before"] / 2


class OptionalInput(nn.Module):
    def forward(self, rows, offset=None):
        return rows if offset is None else rows + offset


def save_and_load(model=build_cnn, source="saved", **options):
    SourceFreeAdapter(build_cnn()).fit(make_images()).save_pretrained("saved")
    return SourceFreeAdapter.from_pretrained(source, model, **options)


def assign_other_calibration():
    rows = make_rows()
    SourceFreeAdapter(build_mlp()).calibration = (
        SourceFreeAdapter(build_mlp()).calibrate((rows, rows[:, :2])).calibration
    )


FAILING_CALLS = {
    "could not run on": lambda: SourceFreeAdapter(build_mlp()).predict(torch.ones(4, 3)),
    "could be the model's optional input": lambda: SourceFreeAdapter(OptionalInput()).fit([(make_rows(), make_rows())]),
    "was fitted to images of": lambda: save_and_load().predict(torch.rand(2, 3, 50, 50)),
    "has none, or several candidates": lambda: evaluate(build_mlp(), make_rows()),
    "the prediction is ambiguous": lambda: SourceFreeAdapter(Head(lambda y: (y, -y))).predict(make_rows()),
    "cannot be averaged into one model": lambda: CheckpointEnsemble([build_mlp(), build_mlp()]).merge(),
    "No code is stored": lambda: save_and_load(model=None),
    "was fitted to other weights": assign_other_calibration,
    "became NaN or infinite": lambda: SourceFreeAdapter(make_checkpoints(build_mlp()), "unrega", lr=1e30).fit(
        make_rows()
    ),
    "the Hub is unreachable": lambda: save_and_load(source="owner/absent", local_files_only=True),
    "is a gated repository": lambda: save_and_load(source="owner/gated"),
}


@pytest.mark.parametrize(("type_name", "message"), re.findall(r'\| `(\w+)` \| "(.+)" \|', PAGES["troubleshooting.md"]))
def test_troubleshooting_quotes_real_error(type_name, message, hub):
    hub.intercept = lambda *_: (403, "GatedRepo")
    with pytest.raises(getattr(errors, type_name, None) or getattr(builtins, type_name), match=message):
        FAILING_CALLS[message]()
