"""GazeKeepingEnhancer, on rendered eyes."""

import copy
import math
from functools import cache

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

from gazeadapt import (
    CheckpointEnsemble,
    GazeKeepingEnhancer,
    Preprocessing,
    SourceFreeAdapter,
    load_model,
    train_source,
)
from gazeadapt.datasets import render_eyes
from gazeadapt.enhancer import UNetDiscriminator, training
from gazeadapt.enhancer.compact import CompactNet
from gazeadapt.enhancer.quality import compute_psnr
from gazeadapt.enhancer.rrdbnet import RRDBNet
from gazeadapt.errors import FileFormatError
from tests.helpers.models import (
    TwoInputs,
    WholeMapping,
    build_cnn,
    build_mlp,
    has_same_weights,
    make_checkpoints,
    make_images,
    make_rows,
)
from tests.helpers.state import snapshot_module, snapshot_rngs
from tests.helpers.training import interrupt_at

EYES, GAZE = render_eyes(600)
UNSEEN = render_eyes(96, seed=1)[0]
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def build_enhancer(estimator=None, network="compact", **options):
    defaults = {"perceptual": None, "discriminator": None, "progress": False, "device": "cpu"}
    return GazeKeepingEnhancer(estimator, network, **defaults | options)


def build_loss_networks():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return {"perceptual": nn.Conv2d(3, 2, 3), "discriminator": UNetDiscriminator(2)}


def add_noise(batch):
    return batch + 0.06 * torch.randn_like(batch)


@cache
def pretrain_enhancer():
    def build_network():
        layers = [nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU()]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 5 * 9, 2))

    estimator = train_source(
        build_network, (EYES, GAZE), steps=300, lr=2e-3, batch_size=32, progress=False, device="cpu"
    )
    return build_enhancer(estimator).pretrain(EYES, steps=200, batch_size=8, validation=UNSEEN)


def test_pretraining_raises_the_psnr():
    enhancer = pretrain_enhancer()
    report, through_noise = enhancer.report, enhancer.measure(UNSEEN, add_noise)
    assert report == enhancer.measure(UNSEEN)
    assert enhancer.history[-1]["psnr_enhanced"] == report.psnr_enhanced > report.psnr_degraded + 1
    assert through_noise.psnr_enhanced > through_noise.psnr_degraded + 1.5
    assert f"{report.psnr_enhanced:.2f} dB" in str(report)


def test_fit_reduces_a_trained_networks_drift_where_the_camera_keeps_the_information(monkeypatch):
    def reduce_contrast(batch):
        return 0.5 * batch + 0.2

    enhancer = copy.deepcopy(pretrain_enhancer())
    monkeypatch.setattr(training, "degrade", reduce_contrast)
    before = enhancer.measure(UNSEEN, reduce_contrast).drift_enhanced
    enhancer.fit((EYES, GAZE), steps=30, batch_size=8, lr=5e-4)
    assert enhancer.measure(UNSEEN, reduce_contrast).drift_enhanced < 0.75 * before


def test_consistency_loss_removes_a_drift_that_the_pixel_loss_ignores(monkeypatch):
    def add_glare(batch):
        return torch.cat([batch[..., :2] + 0.4, batch[..., 2:]], -1)

    monkeypatch.setattr(training, "degrade", add_glare)
    brightness, flat = nn.Sequential(nn.AdaptiveAvgPool3d(1), nn.Flatten()), torch.full((2, 3, 8, 8), 0.5)
    drifts = [
        build_enhancer(brightness, Gain(1.0))
        .fit((flat, torch.zeros(2)), steps=60, lr=0.01, gaze_weight=0, consistency_weight=weight)
        .measure(flat, add_glare)
        .drift_enhanced
        for weight in (0, 5)
    ]
    assert drifts == pytest.approx([0.1, 0], abs=0.02)


class Gain(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(value))

    def forward(self, x):
        return self.gain * x


def test_loss_terms_match_worked_values(monkeypatch):
    """Flat images, which sharpening leaves alone: 0.6 is degraded to 0.3, and restored to 0.45."""
    monkeypatch.setattr(training, "degrade", lambda batch: batch / 2)
    brightness = nn.Sequential(nn.AdaptiveAvgPool3d(1), nn.Flatten(), Gain(10.0))
    enhancer = build_enhancer(brightness, Gain(1.5), perceptual=Gain(2.0), discriminator=Gain(1.0))
    source, high_quality = (torch.full((4, 3, 8, 8), 0.2), torch.ones(4)), torch.full((2, 3, 9, 9), 0.6)
    enhancer.fit(source, high_quality=high_quality, steps=1, lr=0.01, gaze_weight=2, consistency_weight=3)
    expected = {
        "step": 1,
        "pixel": 0.15,
        "perceptual": 2 * 0.15,
        "adversarial": 0.1 * math.log(1 + math.exp(-0.45)),
        "gaze": 2 * (10 * 1.5 * 0.2 - 1),
        "consistency": 3 * 10 * 0.15,
        "discriminator": math.log(1 + math.exp(-0.6)) + math.log(1 + math.exp(0.45)),
    }
    assert enhancer.history == [pytest.approx(expected, rel=1e-4)]
    # Adam's first step is lr, and the warmed-up average takes 9/11 of it.
    assert enhancer.network.gain.item() == pytest.approx(1.5 + 0.01 * 9 / 11)
    assert training.compute_average_decay(10**6) == 0.999


def test_quality_matches_worked_values():
    brightness = nn.Sequential(nn.AdaptiveAvgPool3d(1), nn.Flatten())
    quality = build_enhancer(brightness, Gain(1.8)).measure(
        torch.full((3, 3, 8, 8), 0.2), camera=lambda batch: batch / 2
    )
    assert list(vars(quality).values()) == pytest.approx([3, 20, -20 * math.log10(0.02), 0.1, 0.02, 0.16], rel=1e-4)
    assert compute_psnr(EYES[:1], EYES[:1]) == 100


def test_pretraining_starts_on_the_pixel_loss_alone():
    history = build_enhancer(**build_loss_networks()).pretrain(make_images(), steps=10, batch_size=2).history
    assert [len(row) for row in history] == [2] * 7 + [5] * 3
    assert (
        "adversarial"
        in build_enhancer(**build_loss_networks()).pretrain(make_images(), epochs=1, batch_size=2).history[0]
    )


@pytest.mark.parametrize("network", [CompactNet, lambda: RRDBNet(1), lambda: nn.Conv2d(1, 1, 3, padding=1)])
def test_odd_grey_images_train_and_keep_their_shape(network, device):
    grey = torch.rand(4, 1, 13, 21)
    estimator = nn.Sequential(nn.Flatten(), nn.Linear(13 * 21, 2))
    enhancer = build_enhancer(estimator, network(), device=device, **build_loss_networks()).fit(
        (grey, make_rows()[:4, :2]), steps=2
    )
    for batch in (grey, grey.double(), grey[:1, :, :9, :8]):
        enhanced = enhancer(batch)
        assert (enhanced.shape, enhanced.dtype) == (batch.shape, batch.dtype)
        assert 0 <= enhanced.min() <= enhanced.max() <= 1


BATCHES = {
    "two inputs": (TwoInputs, lambda x, y: (x, y, y)),
    "named inputs": (TwoInputs, lambda x, y: {"pose": y, "image": x, "depth": x, "gaze": y}),
    "whole mapping": (WholeMapping, lambda x, y: {"face": x, "label": y}),
    "loader": (build_cnn, lambda x, y: DataLoader(TensorDataset(x, y), 8)),
    "generator": (build_cnn, lambda x, y: ((x.numpy(), y.numpy()) for _ in range(12))),
    "half": (lambda: build_cnn().half(), lambda x, y: (x, y)),
}


@pytest.mark.parametrize(("build", "form"), BATCHES.values(), ids=BATCHES)
def test_any_estimator_trains_and_the_callers_modules_are_unchanged(build, form):
    estimator, network, loss_networks = build().train(), nn.Conv2d(3, 3, 1), build_loss_networks()
    x, y, larger = make_images(), make_rows()[:, :2], {"photo": torch.rand(5, 3, 12, 12), "name": ["a"] * 5}
    modules = [estimator, network, *loss_networks.values()]
    before = [snapshot_module(module) for module in modules], snapshot_rngs()
    enhancer = (
        build_enhancer(estimator, network, **loss_networks)
        .pretrain(larger, steps=2)
        .fit(form(x, y), high_quality=larger, steps=2)
    )
    assert enhancer.report.drift_clean > 0
    assert ([snapshot_module(module) for module in modules], snapshot_rngs()) == before


def test_normalising_loader_gives_the_same_enhancer():
    def normalise(batch):
        return (batch - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]

    plain = build_enhancer().pretrain(EYES[:32], steps=5)
    for options, convert in [({"mean": MEAN, "std": STD}, normalise), ({"std": 1 / 255}, lambda batch: 255 * batch)]:
        other = build_enhancer(**options).pretrain(convert(EYES[:32]), steps=5)
        torch.testing.assert_close(other(convert(UNSEEN)), convert(plain(UNSEEN)), atol=0.02, rtol=0.02)


def test_compact_network_is_cheaper_than_resnet18_and_starts_as_the_identity():
    def count_flops(model):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            model(torch.rand(1, 3, 224, 224))
        return counter.get_total_flops()

    assert count_flops(CompactNet()) < count_flops(load_model("resnet18", pretrained=False).network)
    assert torch.equal(build_enhancer()(UNSEEN), UNSEEN)


def test_interrupted_fit_changes_nothing_and_resumes(tmp_path, monkeypatch):
    estimator, source, high_quality = (
        build_cnn(),
        (make_images(), make_rows()[:, :2]),
        DataLoader(make_images(), 4, shuffle=True),
    )
    options = {"high_quality": high_quality, "steps": 8, "batch_size": 6}
    uninterrupted, enhancer = (
        build_enhancer(estimator, **build_loss_networks()).fit(source, **options),
        build_enhancer(estimator, **build_loss_networks()),
    )
    interrupt_at(5, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        enhancer.fit(source, folder=tmp_path, **options)
    assert has_same_weights(enhancer, build_enhancer())
    enhancer = build_enhancer(
        estimator, **build_loss_networks() | {"perceptual": nn.Conv2d(3, 2, 3)}
    )  # as an unseeded script would
    with pytest.raises(FileFormatError, match="other starting weights"):
        enhancer.fit(source, folder=tmp_path, **options)
    with pytest.raises(FileFormatError, match="other high_quality inputs"):
        other = options | {"high_quality": DataLoader(make_images(), 4)}
        build_enhancer(estimator, **build_loss_networks()).fit(source, folder=tmp_path, **other)
    assert has_same_weights(enhancer.fit(source, folder=tmp_path, force_resume=True, **options), uninterrupted)
    assert enhancer.history == uninterrupted.history


def test_round_trip_alone_and_inside_an_adapter(tmp_path):
    estimator, data = build_cnn(), 4 * make_images() - 2
    enhancer = build_enhancer(estimator, mean=[0.5] * 3, std=0.25).pretrain(data, steps=3)
    adapter = SourceFreeAdapter(make_checkpoints(estimator), "unrega", enhancer, steps=2, progress=False).fit(data)
    enhancer.save_pretrained(tmp_path / "alone")
    adapter.save_pretrained(tmp_path / "inside")

    alone = GazeKeepingEnhancer.from_pretrained(tmp_path / "alone", device="cpu")
    assert torch.equal(alone(data), enhancer(data))
    assert (alone.report, alone.history) == (enhancer.report, enhancer.history)
    alone.save_pretrained(tmp_path / "alone")  # it has no estimator, and must not lose the saved one
    assert (
        GazeKeepingEnhancer.from_pretrained(tmp_path / "alone", build_cnn, device="cpu").measure(data)
        == enhancer.report
    )
    assert torch.equal(
        SourceFreeAdapter.from_pretrained(tmp_path / "inside", build_cnn).predict(data), adapter.predict(data)
    )


def test_real_esrgan_file_round_trips(tmp_path):
    torch.save({"params_ema": (network := RRDBNet(1)).state_dict()}, tmp_path / "x2.pth")
    build_enhancer(None, tmp_path / "x2.pth").save_pretrained(tmp_path)
    assert has_same_weights(GazeKeepingEnhancer.from_pretrained(tmp_path).network, network)


def test_custom_network_is_required_on_loading(hub):
    enhancer = build_enhancer(None, nn.Conv2d(3, 3, 1))
    enhancer.push_to_hub("lab/enhancer")
    with pytest.raises(ValueError, match=r"network=\.\.\."):
        GazeKeepingEnhancer.from_pretrained("lab/enhancer")
    assert has_same_weights(GazeKeepingEnhancer.from_pretrained("lab/enhancer", network=nn.Conv2d(3, 3, 1)), enhancer)


def test_zero_lr_changes_no_weight():
    assert has_same_weights(build_enhancer().pretrain(make_images(), steps=2, lr=0), build_enhancer())


def test_checkpoints_are_merged_and_pass_on_their_options():
    ensemble, images = CheckpointEnsemble(make_checkpoints(build_cnn()), output_fn=torch.square), make_images()
    assert build_enhancer(ensemble).options.output_fn is torch.square
    expected = build_enhancer(ensemble.merge(), output_fn=torch.square).measure(images)
    assert build_enhancer(list(ensemble), output_fn=torch.square).measure(images) == expected


def test_preprocessing_applies_to_images_without_an_estimator():
    enhancer = build_enhancer(None, nn.Conv2d(1, 1, 1), input_fn=Preprocessing(grey=True))
    assert enhancer.pretrain({"photo": make_images()}, steps=1).report.samples == 21


def test_export_matches_the_module():
    exported = torch.export.export(pretrain_enhancer(), (UNSEEN[:2],)).module()
    torch.testing.assert_close(exported(UNSEEN[2:4]), pretrain_enhancer()(UNSEEN[2:4]))


def test_failed_download_raises_before_training(hub):
    with pytest.raises(OSError, match=r"vgg19.*perceptual="):
        GazeKeepingEnhancer().pretrain(make_images())
    with pytest.raises(OSError, match=r"Real-ESRGAN.*network="):
        GazeKeepingEnhancer(network="realesrgan")


INVALID_CALLS = {
    "from 0.* to 25.*std=1/255": lambda: build_enhancer()(255 * EYES[:4]),
    "from -.*mean= and std=": lambda: build_enhancer().pretrain(2 * EYES - 1),
    "all lie in 0..1": lambda: build_enhancer(mean=MEAN, std=STD).pretrain(EYES),
    "range from 0.* to 25": lambda: build_enhancer(build_cnn()).fit((EYES, GAZE), high_quality=255 * EYES),
    "float tensor": lambda: build_enhancer()((255 * EYES).byte()),
    "channels first": lambda: build_enhancer()(EYES.movedim(1, -1)),
    "grey, but mean": lambda: build_enhancer(mean=MEAN, std=STD)(EYES[:, :1]),
    "std > 0": lambda: build_enhancer(std=0),
    "contain NaN": lambda: build_enhancer()(torch.full((1, 3, 8, 8), torch.nan)),
    "NaN or infinite although": lambda: build_enhancer(None, Gain(math.inf))(EYES[:1]),
    "must keep the shape": lambda: build_enhancer(None, nn.Conv2d(3, 3, 3)).pretrain(EYES),
    "exactly one image": lambda: build_enhancer().pretrain({"left": EYES, "right": EYES}),
    "network must be": lambda: build_enhancer(None, "large"),
    "perceptual must be": lambda: build_enhancer(perceptual="vgg16"),
    "needs an estimator": lambda: build_enhancer().fit((EYES, GAZE)),
    "Expected one label": lambda: build_enhancer(build_cnn()).fit(EYES),
    "could not run": lambda: build_enhancer(build_mlp()).fit((EYES, GAZE)),
    "cannot be averaged": lambda: build_enhancer(CheckpointEnsemble([build_mlp(), build_mlp()])),
    "data is empty": lambda: build_enhancer().pretrain([]),
    "no report": lambda: build_enhancer().report,
}


@pytest.mark.parametrize(("message", "call"), INVALID_CALLS.items(), ids=INVALID_CALLS)
def test_invalid_call_raises(message, call):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
