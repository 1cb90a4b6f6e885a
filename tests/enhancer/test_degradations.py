import math
from zipfile import ZipFile

import cv2
import numpy as np
import pytest
import torch
from scipy.special import j1
from torch.nn import functional as F

from gazeadapt.enhancer.degradations import FIRST, _add_noise, degrade
from gazeadapt.enhancer.filters import (
    compute_bell,
    compute_sinc,
    compute_strength,
    convolve,
    draw_blur_kernels,
    draw_ringing_kernels,
    sharpen,
)
from gazeadapt.enhancer.jpeg import compress_jpeg


def make_scenes(count, channels, height, width):
    """Smooth colours with fine texture and a dark disc, like an iris."""
    colours = F.interpolate(0.3 + 0.5 * torch.rand(count, channels, 4, 4), (height, width), mode="bilinear")
    radius = torch.hypot(torch.linspace(-1, 1, height)[:, None], torch.linspace(-1, 1, width))
    return ((colours * torch.where(radius < 0.25, 0.2, 1) + 0.04 * torch.rand(height, width)) * 255).round() / 255


def compute_psnr(images, references):
    return -10 * (images - references).square().mean((1, 2, 3)).log10()


def as_array(image):
    return image.permute(1, 2, 0).contiguous().numpy()


@pytest.mark.parametrize(
    ("offset", "angle", "beta", "plateau", "expected"),
    [
        ((0, 0), 0, 0.5, False, 1),
        ((2, 1), 0, 1, False, math.exp(-1)),
        ((2, 1), 0, 3, False, math.exp(-4)),
        ((2, 1), 0, 2, True, 1 / 5),
        ((2, 1), math.pi / 2, 1, True, 1 / 5.25),
        ((1, 1), math.pi / 4, 1, False, math.exp(-1 / 4)),
        ((1, -1), math.pi / 4, 1, False, math.exp(-1)),
    ],
)
def test_bells_match_worked_values(offset, angle, beta, plateau, expected):
    x, y, wide, narrow, angle, beta = torch.tensor([*offset, 2.0, 1.0, angle, beta])
    assert compute_bell(x, y, (wide, narrow), angle, beta, torch.tensor(plateau)).item() == pytest.approx(
        expected, rel=1e-5
    )


def test_sinc_follows_the_bessel_function():
    radii = torch.arange(15.0)
    expected = [1 / math.pi, *(j1(2 * radius) / (math.pi * radius) for radius in range(1, 15))]
    assert compute_sinc(0.6 * radii, 0.8 * radii, torch.tensor(2.0)).tolist() == pytest.approx(expected, abs=1e-5)


def test_kernels_have_the_recipes_proportions():
    like = torch.empty(3000, 1, 1, 1)
    blurs, rings = draw_blur_kernels(like, 3.0, 1.0)[:, 0], draw_ringing_kernels(like, 1.0)[:, 0]
    assert blurs.shape == rings.shape == (3000, 21, 21)
    assert (blurs < 0).any((1, 2)).float().mean() == pytest.approx(0.1, abs=0.02)
    assert torch.isclose(blurs, blurs.mT, atol=1e-6).all((1, 2)).float().mean() == pytest.approx(0.72, abs=0.03)
    assert (rings[:, 10, 10] == 1).float().mean() == pytest.approx(0.2, abs=0.03)
    assert (rings != 0).any(1).sum(1).unique().tolist() == [1, *range(7, 22, 2)]


@pytest.mark.parametrize(("side", "strength", "width"), [(16, 0.2, 5), (64, 0.4, 9), (400, 1, 21), (900, 1, 21)])
def test_kernels_shrink_with_the_shorter_side_and_keep_brightness_and_position(side, strength, width):
    like = torch.empty(()).expand(200, 1, side, 1000)
    assert compute_strength(like) == pytest.approx(strength)
    for kernels in draw_blur_kernels(like, 3.0, strength), draw_ringing_kernels(like, strength):
        assert kernels.shape == (200, 1, width, width)
        torch.testing.assert_close(kernels.sum((1, 2, 3)), torch.ones(200))
        torch.testing.assert_close(kernels, kernels.flip(2, 3))


def test_each_image_is_filtered_with_its_own_kernel():
    images, kernels = torch.rand(2, 3, 9, 12), torch.rand(2, 1, 3, 5)
    for image, kernel, filtered in zip(images, kernels, convolve(images, kernels), strict=True):
        np.testing.assert_allclose(as_array(filtered), cv2.filter2D(as_array(image), -1, kernel[0].numpy()), atol=1e-5)


@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg_matches_a_real_encoder(channels):
    qualities = [30, 50, 80]
    images = make_scenes(3, channels, 59, 75)
    real = []
    for image, quality in zip(images, qualities, strict=True):
        bgr = as_array((image.flip(0) * 255).round().byte())
        decoded = cv2.imdecode(cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], cv2.IMREAD_UNCHANGED)
        real.append(torch.tensor(np.atleast_3d(decoded)).permute(2, 0, 1).flip(0) / 255)
    real, simulated = torch.stack(real), compress_jpeg(images, torch.tensor(qualities))
    # A real decoder interpolates the chroma, where the recipe repeats it.
    tolerance, margin = (0.1, 7) if channels == 1 else (1, 3)
    torch.testing.assert_close(compute_psnr(simulated, images), compute_psnr(real, images), atol=tolerance, rtol=0)
    assert (compute_psnr(simulated, real) > compute_psnr(images, real) + margin).all()


def test_noise_has_the_recipes_strength_and_grey_fraction():
    images = torch.full((500, 3, 16, 16), 0.25)
    noise = torch.stack([_add_noise(images, FIRST, 1.0) - images for _ in range(8)])
    assert (noise[:, :, 0] == noise[:, :, 1]).all((2, 3)).float().mean() == pytest.approx(0.4, abs=0.03)
    sigmas = noise.std((2, 3, 4))
    # The Gaussian sigma runs from 1 to 30 of 255; the Poisson one from 0.05 to 3 times sqrt(0.25 / 256).
    means = sigmas.mean(1)
    assert means[means > 0.055].mean() == pytest.approx(15.5 / 255, rel=0.05)
    assert means[means < 0.055].mean() == pytest.approx(1.525 / 32, rel=0.05)


@pytest.mark.parametrize(("side", "width", "sigma"), [(400, 51, 8), (64, 21, 3.2)])
def test_sharpening_matches_opencv(side, width, sigma):
    images = make_scenes(1, 3, side, side + 7)
    image = as_array(images[0])
    detail = image - cv2.GaussianBlur(image, (width, width), sigma)
    mask = cv2.GaussianBlur(np.float32(np.abs(detail) * 255 > 10), (width, width), sigma)
    expected = mask * np.clip(image + 0.5 * detail, 0, 1) + (1 - mask) * image
    assert np.abs(expected - image).max() > 0.05
    np.testing.assert_allclose(as_array(sharpen(images)[0]), expected, atol=5e-4)


@pytest.mark.parametrize("function", [degrade, sharpen])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1, 8, 8), (2, 3, 9, 131), (3, 1, 36, 60), (2, 3, 65, 63)])
def test_shape_dtype_and_range_are_preserved(function, dtype, shape, device):
    images = make_scenes(*shape).to(device, dtype, memory_format=torch.channels_last).requires_grad_()
    before = images.detach().clone()
    for _ in range(8):
        result = function(images)
        assert (result.shape, result.dtype, result.device) == (images.shape, dtype, images.device)
        assert not result.requires_grad
        assert 0 <= result.min() <= result.max() <= 1
    assert torch.equal(images, before)


def test_result_depends_only_on_the_seed_even_under_autocast(device):
    images, results = make_scenes(1, 3, 32, 32).expand(2, -1, -1, -1).to(device), []
    for seed, mixed in [(1, False), (1, True), (2, False)]:
        torch.manual_seed(seed)
        with torch.autocast(device, enabled=mixed):
            results.append(degrade(images))
    first, again, other = results
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert not torch.equal(first[0], first[1])
    torch.testing.assert_close(first, (first * 255).round() / 255)


def test_no_value_is_read_back_from_the_device(monkeypatch):
    # Meta tensors have no values, so a read that would stall a GPU fails on them. They have no autocast either.
    monkeypatch.setattr(torch, "autocast", lambda *args, **options: torch.no_grad())
    assert all(degrade(torch.empty(2, 3, 20, 20, device="meta")).is_meta for _ in range(4))


def test_small_patches_stay_above_18_db_and_keep_the_iris_position():
    images = make_scenes(8, 3, 64, 64)
    degraded = torch.stack([degrade(images) for _ in range(40)])
    scores = torch.cat([compute_psnr(batch, images) for batch in degraded])
    assert 18 < scores.min() < 25 < scores.median() < 31 < scores.max()
    darkness = (0.25 - degraded.mean((0, 1, 2))).relu()
    for profile in darkness.sum(0), darkness.sum(1):
        assert profile @ torch.arange(64.0) / profile.sum() == pytest.approx(31.5, abs=0.1)


def test_real_eye_patches_range_from_nearly_clean_down_to_18_db(real_data):
    with ZipFile(real_data / "columbia_eyes.zip") as files:
        bgr = [cv2.imdecode(np.frombuffer(files.read(name), np.uint8), 1) for name in files.namelist()[::520]]
    images = torch.tensor(np.stack(bgr)).permute(0, 3, 1, 2).flip(1) / 255
    scores = torch.cat([compute_psnr(degrade(images), images) for _ in range(40)])
    assert 18 < scores.min() < 25 < scores.median() < 35 < scores.max()


@pytest.mark.parametrize("function", [degrade, sharpen])
@pytest.mark.parametrize(
    ("images", "error", "message"),
    [
        (torch.zeros(1, 3, 8, 8, dtype=torch.uint8), TypeError, "got torch.uint8"),
        (np.zeros((1, 3, 8, 8)), TypeError, "got ndarray"),
        (torch.zeros(3, 8, 8), ValueError, r"got \(3, 8, 8\)"),
        (torch.zeros(1, 8, 8, 3), ValueError, "channels first"),
        (torch.zeros(1, 3, 7, 64), ValueError, "sides of at least 8"),
        (torch.zeros(0, 3, 8, 8), ValueError, "N at least 1"),
    ],
)
def test_invalid_input_raises(function, images, error, message):
    with pytest.raises(error, match=message):
        function(images)
