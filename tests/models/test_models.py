"""The reference estimators. Published files are imitated with torchvision, apart from the classes under test."""

import copy
import json
import math
import pickle
import random
import sys
from functools import cache

import cv2
import numpy as np
import pytest
import timm
import torch
import torchvision
from huggingface_hub import constants
from PIL import Image
from safetensors.torch import save
from torch import nn
from torch.nn import functional as F

from gazeadapt import CheckpointEnsemble, SourceFreeAdapter
from gazeadapt.datasets import render_eyes
from gazeadapt.errors import UntrainedHeadWarning
from gazeadapt.models import load_model, rebuild
from gazeadapt.models.images import equalize_luma
from tests.helpers.fake_hub import Handler

pytestmark = pytest.mark.filterwarnings("error::gazeadapt.errors.UntrainedHeadWarning")
PTGAZE = "ptgaze-eth-xgaze-resnet18"
normalize = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def make_faces(count=2, size=32):
    """8-bit images with a narrow histogram, as floats."""
    return torch.randint(40, 160, (count, 3, size, size)) / 255


@cache
def build_trunk(depth):
    network = getattr(torchvision.models, f"resnet{depth}")()
    network.fc = nn.Identity()
    # Statistics from one batch keep a random network's features moderate, and different for each image.
    torch.optim.swa_utils.update_bn([normalize(make_faces(8, 64))], network)
    return network.eval()


def get_trunk_state(depth, prefix=""):
    return dict(build_trunk(depth).state_dict(prefix=prefix))


def make_linear_state(name, outputs, inputs):
    return dict(nn.Linear(inputs, outputs).state_dict(prefix=f"{name}."))


def apply_linear(state, name, features):
    return F.linear(features, state[f"{name}.weight"], state[f"{name}.bias"])


def make_unrega_state(depth=18):
    neck = make_linear_state("base_model.fc1", 1000, {18: 512, 50: 2048}[depth]) | make_linear_state(
        "base_model.fc2", 256, 1000
    )
    return get_trunk_state(depth, "base_model.") | neck | make_linear_state("last_layer", 2, 256)


def to_uint8(image):
    return (image * 255).round().byte().permute(1, 2, 0).contiguous().numpy()


def opencv_equalize(images):
    results = []
    for image in images:
        ycrcb = cv2.cvtColor(to_uint8(image), cv2.COLOR_RGB2YCrCb)
        ycrcb[..., 0] = cv2.equalizeHist(ycrcb[..., 0])
        results.append(cv2.cvtColor(ycrcb, cv2.COLOR_YCrCb2RGB))
    return torch.from_numpy(np.stack(results)).permute(0, 3, 1, 2) / 255


def publish(hub, repo, state):
    hub.repos[repo] = {"main": ("a" * 40, {"model.safetensors": save(state)})}


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, check_dtype=False, check_device=False)


@pytest.fixture(scope="module")
def unrega():
    return load_model("unrega-resnet18", make_unrega_state(), resize=False)


@pytest.fixture(scope="module")
def ptgaze():
    return load_model(PTGAZE, {"model": get_trunk_state(18) | make_linear_state("fc", 2, 512)}, resize=False)


@pytest.mark.parametrize("depth", [18, 50])
def test_unrega_files(depth):
    state, images = make_unrega_state(depth), make_faces()
    hidden = apply_linear(state, "base_model.fc1", build_trunk(depth)(normalize(opencv_equalize(images)))).relu()
    expected = apply_linear(state, "last_layer", apply_linear(state, "base_model.fc2", hidden))
    assert_close(load_model(f"unrega-resnet{depth}", {"state_dict": state}, resize=False)(images), expected)


def test_eth_xgaze_file():
    state = (
        get_trunk_state(50, "gaze_network.")
        | make_linear_state("gaze_network.fc", 1000, 2048)
        | make_linear_state("gaze_fc.0", 2, 2048)
    )
    model, images = load_model("eth-xgaze-resnet50", {"epoch": 24, "model_state": state}, resize=False), make_faces()
    prediction = model(images)
    assert_close(prediction, apply_linear(state, "gaze_fc.0", build_trunk(50)(normalize(images))))
    prediction.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())  # DDP insists on it


@pytest.mark.parametrize(
    ("name", "bins", "width", "start", "prefix"),
    [("l2cs-gaze360", 90, 4, -180, ""), ("l2cs-mpiigaze", 28, 3, -42, "module.")],
)
@torch.no_grad()
def test_l2cs_files(name, bins, width, start, prefix):
    heads = (
        make_linear_state("fc_yaw_gaze", bins, 2048)
        | make_linear_state("fc_pitch_gaze", bins, 2048)
        | make_linear_state("fc_finetune", 3, 2051)
    )
    state, image = get_trunk_state(50) | heads, make_faces(1, 300)
    model = load_model(name, {prefix + key: value for key, value in state.items()})
    planes = [Image.fromarray(plane.numpy()).resize((448, 448), Image.Resampling.BILINEAR) for plane in image[0]]
    features = build_trunk(50)(normalize(torch.from_numpy(np.stack(planes))[None]))
    means = [
        apply_linear(state, head, features).softmax(1) @ torch.arange(1.0 * bins)
        for head in ("fc_pitch_gaze", "fc_yaw_gaze")
    ]
    assert_close(model(image), (torch.stack(means, 1) * width + start) * math.pi / 180)


def test_l2cs_in_half_precision():
    network = load_model("l2cs-gaze360", pretrained=False).network.bfloat16()
    network.fc_pitch_gaze.bias.data[[45, 46]] = network.fc_yaw_gaze.bias.data[40] = 30
    assert_close(network(make_faces(1).bfloat16()).float().rad2deg(), torch.tensor([[2.0, -20.0]]), 0.06)


def test_ptgaze_download_preserves_rng_state(hub):
    state, images = get_trunk_state(18) | make_linear_state("fc", 2, 512), make_faces()
    publish(hub, f"hysts/{PTGAZE}", state)
    before = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    model = load_model(f"hysts/{PTGAZE}", resize=False)
    assert (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()) == before
    assert not any(layer.training for layer in model.modules())
    assert_close(model(images), apply_linear(state, "fc", build_trunk(18)(normalize(images))))


@pytest.mark.parametrize("size", ["b2", "b3"])
def test_efficientnets_come_from_the_hub_without_their_classifier(hub, size):
    published, images = timm.create_model(f"tf_efficientnetv2_{size}.in1k").eval(), make_faces()
    publish(hub, published.pretrained_cfg["hf_hub_id"], published.state_dict())
    model = load_model(f"EfficientNetV2_{size.upper()}", outputs=3)
    assert tuple(model.spec["preprocessing"]["mean"]) == published.pretrained_cfg["mean"]
    assert torch.equal(model.network.forward_features(images), published.forward_features(images))
    with pytest.warns(UntrainedHeadWarning, match="untrained"):
        assert torch.equal(model(images), torch.zeros(2, 3))


@pytest.mark.parametrize(
    ("name", "tagged"),
    [
        ("resnet18", "resnet18.a1_in1k"),
        ("resnet50", "resnet50.a1_in1k"),
        ("efficientnetv2-b0", "tf_efficientnetv2_b0.in1k"),
    ],
)
def test_real_imagenet_weights(name, tagged):
    try:
        model = load_model(name)
    except OSError as error:
        pytest.skip(str(error))
    published, images = timm.create_model(tagged, pretrained=True, num_classes=0).eval(), make_faces()
    head = model.network.get_classifier()
    nn.init.normal_(head.weight, std=0.01)
    config = published.pretrained_cfg
    assert_close(
        model(images), head(published(torchvision.transforms.Normalize(config["mean"], config["std"])(images)))
    )


def test_imagenet_checkpoint_replaces_download(hub):
    model = load_model("resnet18", get_trunk_state(18) | make_linear_state("fc", 1000, 512))
    assert torch.equal(model.network.conv1.weight, build_trunk(18).conv1.weight)
    assert not model.network.fc.weight.any()


@pytest.mark.parametrize("reason", ["HTTP 403", "repository that you can read", "Offline"])
def test_failed_download_names_the_repository_and_the_remedy(hub, monkeypatch, reason):
    if reason == "HTTP 403":
        monkeypatch.setattr(Handler, "do_HEAD", lambda handler: handler.send_reply({}, 403))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", reason == "Offline")
    with pytest.raises(OSError, match=rf"timm/resnet18\.a1_in1k .*{reason}.*checkpoint=path"):
        load_model("resnet18")


def test_published_and_own_files_load_alone_and_as_an_ensemble(unrega, tmp_path):
    torch.save({"state_dict": make_unrega_state()}, tmp_path / "epoch=9.pth")
    torch.save(unrega.state_dict(), tmp_path / "epoch=10.pth")
    ensemble = CheckpointEnsemble.from_checkpoints(
        load_model("unrega-resnet18", pretrained=False, resize=False), tmp_path, device="cpu"
    )
    images = make_faces()
    assert torch.equal(
        ensemble[0](images), load_model("unrega-resnet18", tmp_path / "epoch=9.pth", resize=False)(images)
    )
    assert torch.equal(ensemble[1](images), unrega(images))
    assert torch.equal(
        load_model("unrega-resnet18", str(tmp_path / "epoch=10.pth"), resize=False)(images), unrega(images)
    )


def test_gaze_model_resizes_unless_saved_without_resizing(ptgaze, tmp_path):
    model, images = load_model(PTGAZE, ptgaze.state_dict()), make_faces(1, 128)
    assert_close(model(images), ptgaze(F.interpolate(images, 224, mode="bilinear", antialias=True)))
    CheckpointEnsemble(ptgaze).save_pretrained(tmp_path)
    for template in (None, model):
        assert_close(CheckpointEnsemble.from_pretrained(tmp_path, template).predict(images), ptgaze(images))


def test_estimator_adapts(ptgaze):
    images = (make_faces(20) * 100).byte()
    adapter = SourceFreeAdapter(ptgaze, device="cpu", progress=False).fit(images)
    assert adapter.model.spec == ptgaze.spec
    assert_close(adapter.predict(images), adapter.model(images))


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("resnet19", {}, ValueError, "'resnet19'.*resnet18, resnet50.*l2cs-mpiigaze"),
        (None, {}, ValueError, "called None"),
        ("unrega-resnet18", {}, ValueError, "checkpoint=path"),
        ("l2cs-gaze360", {"outputs": 3}, ValueError, "must be 2"),
        ("resnet18", {"checkpoint": True}, TypeError, "got bool"),
        ("resnet18", {"checkpoint": "."}, IsADirectoryError, "from_checkpoints"),
        ("resnet18", {"checkpoint": "absent.pt"}, FileNotFoundError, "absent.pt"),
    ],
)
def test_invalid_arguments_raise(name, options, error, message):
    with pytest.raises(error, match=message):
        load_model(name, **options)


def test_loading_is_strict():
    with pytest.raises(ValueError, match=r"opened as 'resnet18'.*missing"):
        load_model("resnet18", make_unrega_state())
    with pytest.raises(ValueError, match="wrong shape"):
        load_model(PTGAZE, get_trunk_state(18) | make_linear_state("fc", 1000, 512))


def test_missing_timm_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ModuleNotFoundError, match="'vision' extra"):
        load_model("resnet18")


def test_untrained_head_warns_until_trained():
    model, images = load_model("resnet18", pretrained=False), make_faces()
    with pytest.warns(UntrainedHeadWarning, match="resnet18 is untrained") as caught:
        model(images)
    assert caught[0].filename == __file__
    (model.train()(images) - 1).abs().mean().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert model.eval()(images).all()


def test_spec_rebuilds_the_model_and_copies_agree(unrega, hub):
    rebuilt, images = rebuild(json.loads(json.dumps(unrega.spec))), make_faces()
    rebuilt.load_state_dict(unrega.state_dict())
    for other in (rebuilt, copy.deepcopy(unrega), pickle.loads(pickle.dumps(unrega))):
        assert other.spec == unrega.spec
        assert torch.equal(other(images), unrega(images))
    assert all(key.startswith("network.") for key in unrega.state_dict())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("resnet18", "Expected a model's spec"),
        ({"name": "resnet18"}, "Expected a model's spec"),
        ({"name": "os.system", "outputs": 2}, "no reference model"),
        *[({"name": "resnet18", "outputs": outputs}, "outputs must") for outputs in (0, True, 2.0, "2", None, 10**9)],
        ({"name": "resnet18", "outputs": 2, "convention": {"unit": "degrees"}}, "degrees.*radians"),
    ],
)
def test_invalid_spec_raises(spec, message):
    with pytest.raises(ValueError, match=message):
        rebuild(spec)


def test_equalization_equals_opencv(device):
    size = (8, 3, 37, 53)
    saturated, flat = torch.randint(2, size).float(), torch.rand(8, 3, 1, 1).expand(size)
    for images in (torch.rand(size), torch.rand(size) * 0.05, saturated, flat, render_eyes(8)[0]):
        images = (images.expand(-1, 3, -1, -1) * 255).round() / 255
        assert_close(equalize_luma(images.to(device)), opencv_equalize(images), 1e-6)


@pytest.mark.parametrize("which", ["unrega", "ptgaze"])
def test_uint8_grey_and_batches(which, request):
    model, images = request.getfixturevalue(which), make_faces(3) * torch.tensor([1, 0, 1]).view(3, 1, 1, 1)
    assert_close(model((images * 255).round().byte()), model(images))
    assert_close(model(images[:, :1]), model(images[:, [0, 0, 0]]))
    assert_close(model(images[:1]), model(images)[:1])
    assert model(images[:0]).shape == (0, 2)


def test_noise_is_accepted_and_nan_propagates(unrega):
    assert unrega(0.15 * torch.randn(2, 3, 64, 64)).isfinite().all()
    assert unrega(torch.full((1, 3, 32, 32), math.nan)).isnan().all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda images: images * 255, ValueError, "Divide by 255"),
        (normalize, ValueError, "mean and std"),
        (lambda images: images * 2 - 1, ValueError, "mean and std"),
        (lambda images: torch.cat([make_faces(200), images[:1] * 255]), ValueError, "Divide by 255"),
        (lambda images: images.permute(0, 2, 3, 1), ValueError, "permute"),
        (lambda images: images[0], ValueError, "batch or channel dimension"),
        (lambda images: images[0].permute(1, 2, 0), ValueError, "one frame"),
        (lambda images: images.long(), TypeError, "int64"),
        (lambda images: {"face": images}, TypeError, "input_fn"),
    ],
)
def test_invalid_images_raise(ptgaze, change, error, message):
    with pytest.raises(error, match=message):
        ptgaze(change(make_faces()))


@pytest.mark.parametrize("precision", [torch.float64, torch.float16, torch.bfloat16, "autocast"])
def test_precisions_agree_and_gradients_reach_the_image(unrega, device, precision):
    model = copy.deepcopy(unrega).requires_grad_(False).to(device, None if precision == "autocast" else precision)
    images = make_faces(1).to(device).requires_grad_()
    with torch.autocast(device, enabled=precision == "autocast"):
        prediction = model(images)
    assert_close(prediction, unrega(images.cpu()), 1e-5 if precision == torch.float64 else 0.03)
    prediction.sum().backward()
    assert images.grad.isfinite().all()
    assert images.grad.any()


def test_exported_graph_equalizes_new_images(unrega):
    exported = torch.export.export(unrega, (make_faces(),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)).module()
    images = torch.rand(3, 3, 32, 32)
    assert_close(exported(images), unrega(images))
