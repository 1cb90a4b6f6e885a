"""Image files and directories."""

import struct
import zlib
from itertools import product
from zipfile import ZipFile

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader

from gazeadapt.datasets import read, read_image
from gazeadapt.errors import ArgumentError, FileFormatError
from tests.helpers import dataset_fixtures

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)


def test_mixed_directory_batches_in_natural_order(tmp_path):
    names = ["0.png", "frame2.JPG", "frame10.Png", "größe 眼.bmp", "z.TIFF"]
    for name in [*names, ".hidden.png", "__MACOSX/a.png", ".thumbnails/a.png"]:
        dataset_fixtures.save_image(tmp_path / name, PIXELS[:4, :4] if name == "0.png" else PIXELS)
    for stray in ("notes.txt", "Thumbs.db", "._frame2.JPG"):
        (tmp_path / stray).write_text("stray")
    (tmp_path / "again").symlink_to(tmp_path)
    [batch] = DataLoader(read(tmp_path), 9)
    assert batch["name"] == [str(tmp_path / name) for name in names]
    assert batch["image"].shape == (5, 3, 12, 20)
    assert set(batch["person"]) == {tmp_path.name}


def test_people_are_inferred_from_directories(tmp_path):
    for name in ("frames/a/day1/1.png", "frames/a/day2/1.png", "frames/b/1.png"):
        dataset_fixtures.save_image(tmp_path / name, PIXELS)
    assert read(tmp_path).people == ["a", "a", "b"]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", [2, 3, 6, 8])
def test_exif_orientation_is_applied(tmp_path, suffix, orientation):
    image = Image.fromarray(PIXELS)
    image.getexif()[0x0112] = orientation
    image.save(tmp_path / f"a.{suffix}", exif=image.getexif(), quality=100, subsampling=0, lossless=True)
    assert np.abs(read_image(tmp_path / f"a.{suffix}") - np.array(ImageOps.exif_transpose(image), int)).max() < 6


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [*product(["L", "LA", "RGBA", "P", "1"], ["png", "tif"]), ("1", "bmp"), ("1", "ppm"), ("CMYK", "jpg")],
)
def test_every_mode_becomes_rgb(tmp_path, mode, suffix):
    image = Image.fromarray(PIXELS).convert(mode)
    if mode.endswith("A"):
        image.putalpha(100)
    image.save(tmp_path / f"a.{suffix}", quality=100)
    assert np.abs(read_image(tmp_path / f"a.{suffix}") - np.array(image.convert("RGB"), int)).max() < 6


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("channels", [1, 3])
def test_sixteen_bit_precision_is_kept(tmp_path, name, channels):
    cv2.imwrite(str(tmp_path / name), np.uint16([[0, 100, 1023, 65535]])[..., None].repeat(channels, 2))
    torch.testing.assert_close(
        read(tmp_path)[0]["image"], (torch.tensor([0, 100, 1023, 65535]) / 65535).expand(3, 1, 4)
    )
    assert read_image(tmp_path / name)[0, :, 0].tolist() == [0, 0, 4, 255]


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14])
def test_undeclared_bit_depth_is_requested_then_applied(tmp_path, name, bit_depth):
    white = 2**bit_depth - 1
    cv2.imwrite(str(tmp_path / name), np.uint16([[0, white // 3, white]]))
    for call in (lambda: read(tmp_path)[0], lambda: read(tmp_path, size=4)[0], lambda: read_image(tmp_path / name)):
        with pytest.raises(ArgumentError, match=f"{name} .* needs {bit_depth} bits") as caught:
            call()
        assert caught.value.arguments == ("bit_depth",)
    assert read(tmp_path, bit_depth=bit_depth)[0]["image"][0, 0].tolist() == pytest.approx([0, 1 / 3, 1])
    assert read_image(tmp_path / name, bit_depth=bit_depth)[0, :, 0].tolist() == [0, 85, 255]
    assert read(tmp_path, bit_depth=16)[0]["image"].max() == pytest.approx(white / 65535)
    with pytest.raises(ArgumentError, match="bit"):
        read_image(tmp_path / name, bit_depth=bit_depth - 1)


def test_dark_image_among_full_range_images_needs_no_bit_depth(tmp_path):
    for index, value in enumerate([600, 60000]):
        cv2.imwrite(str(tmp_path / f"{index}.png"), np.uint16([[value]]))
    assert read(tmp_path)[0]["image"].max() == pytest.approx(600 / 65535)


@pytest.mark.parametrize("maximum", [100, 255, 1000, 60000])
@pytest.mark.parametrize(("magic", "channel_count"), [("P2", 1), ("P3", 3), ("P5", 1), ("P6", 3)])
def test_netpbm_maximum_is_white(tmp_path, magic, channel_count, maximum):
    values = np.array([0, maximum // 5], ">u2" if maximum > 255 else "u1").repeat(channel_count)
    body = values.tobytes() if magic >= "P5" else " ".join(map(str, values)).encode() + b"\n"
    (tmp_path / "a.ppm").write_bytes(f"{magic}\n# comment\n2 1\n{maximum}\n".encode() + body)
    assert read(tmp_path)[0]["image"][0, 0].tolist() == pytest.approx([0, 0.2])


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"subsampling": 0}])
def test_jpeg_with_missing_scan_data_raises(tmp_path, options):
    Image.fromarray(np.tile(PIXELS, (6, 4, 1))).save(path := tmp_path / "a.jpg", **options)
    content, expected = path.read_bytes(), read_image(path)
    middle = 2 * len(content) // 3
    for corrupt in (content[:middle] + content[-2:], content[:middle] + content[middle + 500 :]):
        path.write_bytes(corrupt)
        with pytest.raises(FileFormatError, match=r"a\.jpg is corrupt") as caught:
            read_image(path)
        assert caught.value.path == path
    for harmless in (content + b"trailer", content[:-2] + bytes(3) + content[-2:]):  # as phones and webcams write
        path.write_bytes(harmless)
        assert np.array_equal(read_image(path), expected)


def test_only_unchanged_valid_jpeg_skips_second_check(tmp_path, monkeypatch):
    Image.fromarray(np.tile(PIXELS, (5, 3, 1))).save(path := tmp_path / "a.jpg")
    content, expected = path.read_bytes(), read_image(path)
    (corrupt := tmp_path / "b.jpg").write_bytes(content[: 2 * len(content) // 3] + content[-2:])
    for _ in range(2):
        with pytest.raises(FileFormatError):
            read_image(corrupt)
    monkeypatch.setattr("av.CodecContext", None)
    assert np.array_equal(read_image(path), expected)


@pytest.mark.parametrize(("name", "options"), [("a.png", {}), ("a.tif", {"compression": "tiff_adobe_deflate"})])
def test_overwritten_pixel_data_raises(tmp_path, name, options):
    Image.fromarray(PIXELS // 8).save(path := tmp_path / name, **options)
    content = path.read_bytes()
    path.write_bytes(content[:100] + b"\xff" * 50 + content[150:])
    with pytest.raises(FileFormatError, match=f"{name} is corrupt"):
        read_image(path)


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.webp"])
def test_multi_page_file_raises(tmp_path, name):
    first, *others = (Image.fromarray(PIXELS // divisor) for divisor in (1, 2, 3))
    first.save(tmp_path / name, save_all=True, append_images=others)
    with pytest.raises(FileFormatError, match=f"{name} has 3 pages"):
        read(tmp_path)


@pytest.mark.parametrize(("name", "format"), [("a.jpg", "MPO"), ("a.tif", "TIFF")])
def test_embedded_preview_is_ignored(tmp_path, name, format):
    image, preview = Image.fromarray(PIXELS), Image.fromarray(PIXELS[:4, :4])
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    image.save(tmp_path / name, format, save_all=True, append_images=[preview])
    assert read_image(tmp_path / name).shape == PIXELS.shape


def test_grey_is_luma_and_downscaling_averages(tmp_path):
    dataset_fixtures.save_image(tmp_path / "a.png", np.uint8([[[255, 0, 0], [0, 0, 0], [0, 0, 0]]]))
    assert read(tmp_path, grey=True)[0]["image"].flatten().tolist() == pytest.approx([0.299, 0, 0], abs=0.002)
    assert read(tmp_path, size=1)[0]["image"].flatten().tolist() == pytest.approx([1 / 3, 0, 0])


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("fraction", [0, 0.02, 0.7])
def test_truncated_image_raises_only_for_its_sample(tmp_path, suffix, fraction):
    dataset_fixtures.save_image(tmp_path / "good.png", PIXELS)
    dataset_fixtures.save_image(bad := tmp_path / f"bad.{suffix}", np.tile(PIXELS, (4, 4, 1)))
    bad.write_bytes(bad.read_bytes()[: int(fraction * bad.stat().st_size)])
    reader = read(tmp_path)
    assert reader[1]["image"].shape == (3, 12, 20)
    with pytest.raises(ValueError, match=f"bad.{suffix} is corrupt"):
        reader[0]


def test_float_pixels_raise(tmp_path):
    Image.fromarray(np.float32([[0, 200]])).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=r"a\.tif .*is not an 8- or 16-bit"):
        read(tmp_path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_000, 60_000])
def test_decompression_bomb_raises(tmp_path, side):
    dataset_fixtures.save_image(path := tmp_path / "bomb.png", PIXELS)
    data = path.read_bytes()
    header = data[12:16] + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(ValueError, match=r"bomb\.png .*limit of 128,000,000 pixels"):
        read_image(path)


def test_real_frames_match_pillow(real_data, tmp_path):
    with ZipFile(real_data / "pointing04_frames.zip") as archive:
        archive.extractall(tmp_path, archive.namelist()[::10])
    reader = read(tmp_path)
    assert (len(reader), reader.size) == (12, (288, 384))
    for sample in reader:
        with Image.open(sample["name"]) as image:
            assert np.abs(sample["image"].permute(1, 2, 0).numpy() * 255 - np.array(image)).max() < 2.5
