import pytest
import torch
from torch.nn.functional import avg_pool2d

from gazeadapt._data.batches import Inputs
from gazeadapt.adversarial.translation import ImageTranslator, fit_translators, translate_inputs
from gazeadapt.datasets import render_eyes

SOURCE, (TARGET, GAZE) = render_eyes(100)[0], render_eyes(200, seed=1)
CAMERAS = {
    "tinted": lambda images: images * torch.tensor([0.7, 0.5, 0.3]).view(3, 1, 1),
    "gamma": lambda images: images**2.2,
    "blurred": lambda images: avg_pool2d(images, 5, 1, 2, count_include_pad=False),
    "monochrome": lambda images: images.mean(1, keepdim=True).repeat(1, 3, 1, 1),
}


def make_batches(*tensors):
    return [Inputs(tensors, {})]


@pytest.mark.parametrize("camera", CAMERAS.values(), ids=CAMERAS)
def test_translation_approximates_the_camera_from_unpaired_images(camera, device):
    [translator] = fit_translators(make_batches(SOURCE), make_batches(camera(TARGET))).values()
    error = (translator(SOURCE.to(device)).cpu() - camera(SOURCE)).abs().mean()
    assert error < 0.6 * (SOURCE - camera(SOURCE)).abs().mean()


def test_noise_is_added_and_not_amplified_from_the_source():
    source, target = map(CAMERAS["blurred"], (SOURCE, TARGET))  # without the renderer's own noise
    translator = ImageTranslator(source, target + 0.2 * torch.randn_like(target))
    assert (translator(source) - translator(source)).std().item() / 2**0.5 == pytest.approx(0.2, rel=0.15)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (SOURCE, TARGET),
        (SOURCE, TARGET[(GAZE > 0.05).all(1)]),
        (SOURCE[:59], TARGET / 4),
        (SOURCE * 0, TARGET),
        (SOURCE, TARGET * torch.nan),
        (SOURCE, TARGET[..., :20] / 4),
        (SOURCE.flatten(1), TARGET.flatten(1) / 4),
    ],
    ids=["same", "narrow labels", "few source images", "constant", "NaN", "other size", "rows"],
)
def test_no_translator_without_a_measurable_change_of_camera(source, target):
    assert not fit_translators(make_batches(source), make_batches(target))


def test_only_the_shifted_input_is_translated_and_keeps_its_dtype():
    source, target = ((255 * images[:100, :1]).byte() for images in (SOURCE, TARGET))
    [inputs] = make_batches(GAZE[:100], source, source)
    translators = fit_translators([inputs], make_batches(GAZE[100:], target, target // 4))
    pose, same, dim = translate_inputs(inputs, translators).args
    assert (pose is inputs.args[0], same is source, dim.dtype) == (True, True, torch.uint8)
    assert dim.float().mean().item() == pytest.approx((target // 4).float().mean().item(), rel=0.03)
