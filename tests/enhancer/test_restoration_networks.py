import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import save, save_file
from torch import nn
from torch.nn import functional as F
from torchvision.models import vgg
from torchvision.transforms.functional import normalize

from gazeadapt.enhancer.loss_networks import UNetDiscriminator, VGG19Features, load_vgg19
from gazeadapt.enhancer.rrdbnet import RRDBNet, load_rrdbnet

ESRGAN_REPO, VGG_REPO = "Comfy-Org/Real-ESRGAN_repackaged", "timm/vgg19.tv_in1k"


def make_official_weights(inputs=12, blocks=1):
    """Random weights under the documented keys, large enough for every layer to show in the output."""
    dense = [(32, 64), (32, 96), (32, 128), (32, 160), (64, 192)]
    shapes = {"conv_first": (64, inputs)}
    for block in range(blocks):
        shapes |= {f"body.{block}.rdb{j}.conv{k}": shape for j in (1, 2, 3) for k, shape in enumerate(dense, 1)}
    shapes |= dict.fromkeys(["conv_body", "conv_up1", "conv_up2", "conv_hr"], (64, 64)) | {"conv_last": (3, 64)}
    state = {}
    for name, shape in shapes.items():
        state[f"{name}.weight"] = nn.init.kaiming_normal_(torch.empty(*shape, 3, 3))
        state[f"{name}.bias"] = 0.1 * torch.randn(shape[0])
    return state


@pytest.mark.parametrize(("scale", "inputs"), [(4, 3), (2, 12)])
def test_rrdbnet_matches_spandrel_without_its_last_upsampling(scale, inputs, tmp_path):
    spandrel = pytest.importorskip("spandrel")
    torch.save({"params_ema": make_official_weights(inputs, blocks=2)}, tmp_path / "official.pth")
    reference = spandrel.ModelLoader().load_from_file(tmp_path / "official.pth")
    assert reference.scale == scale
    layers = reference.model.model
    layers[max(index for index, layer in enumerate(layers) if isinstance(layer, nn.Upsample))] = nn.Identity()
    model, images = load_rrdbnet(tmp_path / "official.pth"), torch.rand(2, 3, 12, 18)
    expected = layers(F.avg_pool2d(images, 2) if scale == 4 else F.pixel_unshuffle(images, 2))
    assert model.blocks == 2
    torch.testing.assert_close(model(images), expected, atol=1e-4, rtol=1e-4)


def test_networks_have_the_official_sizes():
    with torch.device("meta"):
        generator, discriminator, features = RRDBNet(), UNetDiscriminator(), VGG19Features()
    assert len(generator.state_dict()) == 702
    counts = [sum(map(torch.numel, model.parameters())) for model in (generator, discriminator, features)]
    assert counts == [16_703_171, 4_376_897, 20_024_384]


def test_rrdbnet_reflects_odd_sizes_and_trains_every_weight(device):
    model, images = RRDBNet(1).to(device), torch.rand(1, 3, 9, 11, device=device)
    restored = model(images)
    torch.testing.assert_close(restored, model(F.pad(images, (0, 1, 0, 1), mode="reflect"))[..., :9, :11])
    restored.sum().backward()
    assert all(weight.grad.any() for weight in model.parameters())
    assert model.body[0].rdb1.conv1.weight.std().item() == pytest.approx(0.1 * (2 / 576) ** 0.5, rel=0.05)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"params": state},
        lambda state: {"params": make_official_weights(), "params_ema": state},
        lambda state: {f"module.{name}": value for name, value in state.items()},
    ],
)
def test_rrdbnet_loads_from_each_wrapper(wrap, tmp_path):
    state = make_official_weights()
    torch.save(wrap(state), tmp_path / "official.pth")
    model = load_rrdbnet(str(tmp_path / "official.pth"))
    torch.testing.assert_close(dict(model.state_dict()), state, atol=0, rtol=0)
    assert all(weight.requires_grad for weight in model.parameters())


def test_rrdbnet_loads_from_the_hub_in_float32_without_drawing_random_numbers(hub):
    state = {name: value.half() for name, value in make_official_weights(inputs=3).items()}
    hub.commit(ESRGAN_REPO, {"RealESRGAN_x4plus.safetensors": save(state)})
    before = torch.get_rng_state()
    torch.testing.assert_close(load_rrdbnet().conv_last.weight, state["conv_last.weight"].float())
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: make_official_weights(inputs=48), r"conv_first.weight is \(64, 48, 3, 3\)"),
        (lambda: dict(list(make_official_weights().items())[:-1]), "missing: conv_last.bias"),
        (lambda: make_official_weights() | {"conv_up3.bias": torch.zeros(64)}, "unexpected: conv_up3.bias"),
        (lambda: {"params": {"body.0.weight": torch.zeros(64, 3, 3, 3)}}, "holds no RRDBNet"),
        (lambda: torch.zeros(3), "holds no RRDBNet"),
    ],
)
def test_other_file_raises(make, message, tmp_path):
    torch.save(make(), tmp_path / "other.pth")
    with pytest.raises(ValueError, match=message):
        load_rrdbnet(tmp_path / "other.pth")


@pytest.mark.parametrize(("load", "repo"), [(load_rrdbnet, ESRGAN_REPO), (load_vgg19, VGG_REPO)])
@pytest.mark.parametrize("failure", ["no repo", "no file", "offline"])
def test_failed_download_names_the_repo_and_the_remedy(load, repo, failure, hub, monkeypatch):
    if failure == "no file":
        hub.commit(repo, {})
    elif failure == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match=f"{repo}.*pass it as .*path"):
        load()


def test_discriminator_matches_its_definition():
    model, images = UNetDiscriminator(4).eval(), torch.rand(2, 3, 16, 24)
    state = model.state_dict()

    def apply_layer(index, x):
        weight, u, v = (state[f"conv{index}.weight_{part}"] for part in ("orig", "u", "v"))
        x = F.interpolate(x, scale_factor=2, mode="bilinear") if index in (4, 5, 6) else x
        normed = weight / (u @ (weight.flatten(1) @ v))
        return F.leaky_relu(F.conv2d(x, normed, stride=2 if index < 4 else 1, padding=1), 0.2)

    for _ in range(5):  # settles the spectral norms, which start from random vectors
        model.train()(images)
    full = F.leaky_relu(model.conv0(images), 0.2)
    half = apply_layer(1, full)
    quarter = apply_layer(2, half)
    merged = apply_layer(6, apply_layer(5, apply_layer(4, apply_layer(3, quarter)) + quarter) + half) + full
    torch.testing.assert_close(model.eval()(images), model.conv9(apply_layer(8, apply_layer(7, merged))))


@pytest.mark.parametrize("size", [(1, 1), (36, 60), (17, 8)])
def test_discriminator_scores_every_pixel_at_any_size(size, device):
    model, images = UNetDiscriminator(4).to(device), torch.rand(2, 3, *size, device=device)
    with torch.autocast(device):
        real, fake = model(images), model(1 - images)
    assert real.shape == (2, 1, *size)
    (real - 2 * fake).sum().backward()
    assert all(weight.grad.any() for weight in model.parameters())


@pytest.fixture(scope="module")
def torchvision_layers():
    return vgg.make_layers(vgg.cfgs["E"])


def test_vgg19_from_the_hub_matches_torchvision(torchvision_layers, hub):
    with torch.device("meta"):
        names = timm.create_model("vgg19").state_dict()
    convolutions = torchvision_layers.state_dict(prefix="features.")
    state = {name: convolutions.get(name, torch.zeros(1)) for name in names}
    hub.commit(VGG_REPO, {"model.safetensors": save(state)})
    images = torch.rand(2, 3, 16, 32)
    normalised = normalize(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    taps = {2: 0.1, 7: 0.1, 16: 1, 25: 1, 34: 1}
    expected = [weight * torchvision_layers[: index + 1](normalised) for index, weight in taps.items()]
    torch.testing.assert_close(load_vgg19()(images), expected)


def test_vgg19_from_a_file_is_frozen_but_passes_gradients_to_small_images(torchvision_layers, tmp_path, device):
    state = torchvision_layers.state_dict(prefix="features.") | {"classifier.0.bias": torch.zeros(1)}
    torch.save(state, tmp_path / "vgg19.pth")
    model, images = load_vgg19(tmp_path / "vgg19.pth").to(device), torch.rand(1, 3, 9, 16, device=device)
    maps = model(images.requires_grad_())
    assert [features.shape[2:] for features in maps] == [(9, 16), (5, 8), (3, 4), (2, 2), (1, 1)]
    maps[-1].abs().mean().backward()
    assert images.grad.any()
    assert not any(weight.requires_grad for weight in model.parameters())


def test_other_network_as_vgg19_raises(tmp_path):
    save_file({"features.0.weight": torch.zeros(64, 3, 3, 3)}, tmp_path / "other.safetensors")
    with pytest.raises(ValueError, match=r"does not fit VGG19Features \(missing: features.0.bias"):
        load_vgg19(tmp_path / "other.safetensors")


@pytest.mark.parametrize(("network", "option"), [(RRDBNet, "blocks"), (UNetDiscriminator, "width")])
def test_empty_network_raises(network, option):
    with pytest.raises(ValueError, match=f"{option} must be an integer of at least 1; got 0"):
        network(0)
