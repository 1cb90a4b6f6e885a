"""From an image file to a tensor. Every format takes this one path, so the same image gives the same tensor."""

from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gazeadapt._checks import Size
from gazeadapt._extras import import_extra
from gazeadapt.errors import ArgumentError, FileFormatError, LimitError
from gazeadapt.gaze.camera import Array
from gazeadapt.gaze.parsing import wrap_parse_errors

FilePath = str | PathLike[str]

MAX_PIXELS = 128_000_000
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM")
TIFF_SUBFILE_TYPE, TIFF_BITS_PER_SAMPLE = 254, 258
FULL_RANGE_MINIMUM = 2**14  # cameras store 10, 12 or 14 bits in 16-bit files without scaling them
MAX_CHECKED_JPEGS = 2**20
_checked_jpegs: set[int] = set()  # hashes of their content


def check_pixel_count(name: object, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise LimitError(f"{name} is {width} x {height}, which exceeds the limit of {MAX_PIXELS:,} pixels.")


def read_image(path: FilePath, *, bit_depth: int | None = None) -> Array:
    """Return an image file as (H, W, 3) uint8 RGB, with its EXIF orientation applied and without alpha.

    `bit_depth` is the number of bits that a 16-bit file uses, as for [`read`][gazeadapt.datasets.read].
    """
    return to_uint8(apply_bit_depth(decode_image(Path(path)), bit_depth, path))


def decode_image(path: Path) -> Array:
    """Return (H, W, 3) RGB: uint8, uint16 of unknown bit depth, or float32 in 0..1 if the file declares a maximum."""
    cv2, pillow = import_extra("cv2", "vision"), import_extra("PIL.Image", "vision")
    with wrap_parse_errors(f"an 8- or 16-bit {', '.join(IMAGE_FORMATS)} image", path), path.open("rb") as file:
        try:  # Pillow parses only the header, so a decompression bomb allocates nothing
            image = pillow.open(file, formats=IMAGE_FORMATS)
        except pillow.DecompressionBombError as error:
            raise LimitError(f"{path} exceeds the limit of {MAX_PIXELS:,} pixels.", path=path) from error
        check_pixel_count(path, image.height, image.width)
        _check_single_page(image, path)
        if image.format == "TIFF" and max(image.tag_v2.get(TIFF_BITS_PER_SAMPLE, [1])) <= 8:
            return np.array(image.convert("RGB"))  # OpenCV multiplies by alpha, and ignores corrupt strips
        file.seek(0)
        content = file.read()
        if image.format in ("JPEG", "MPO"):
            _check_jpeg_scans(content)
        pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
        if pixels is None or pixels.dtype not in (np.uint8, np.uint16):
            raise ValueError("decoding failed" if pixels is None else f"dtype={pixels.dtype}")
    if image.format == "PPM":  # OpenCV applies the header's maximum only to 8-bit ASCII files
        decoder, _, _, arguments = image.tile[0]
        if (decoder == "ppm" or (decoder == "ppm_plain" and pixels.dtype == np.uint16)) and arguments[-1] < 65535:
            return np.asarray(np.minimum(bgr_to_rgb(pixels) / np.float32(arguments[-1]), 1))
    return bgr_to_rgb(pixels)


def _check_single_page(image: Any, path: Path) -> None:
    """The further images of a phone's JPEG (MPO), and a TIFF's reduced-resolution subfiles, are only previews."""
    for page in range(1, 1 if image.format == "MPO" else getattr(image, "n_frames", 1)):
        image.seek(page)
        if not image.getexif().get(TIFF_SUBFILE_TYPE, 0) & 1:
            problem = f"{path} has {image.n_frames} pages or frames; expected one. Save each as its own file."
            raise FileFormatError(problem, path=path)
        image.seek(0)


def _check_jpeg_scans(content: bytes) -> None:
    """Raise if FFmpeg finds corrupt or missing scan data, which libjpeg would silently decode as grey."""
    if (digest := hash(content)) in _checked_jpegs:  # the check costs as much as decoding, in every epoch
        return
    av = import_extra("av", "vision")
    decoder = av.CodecContext.create("mjpeg", "r")
    decoder.options = {"err_detect": "explode", "lowres": "3", "threads": "1"}
    with suppress(av.error.PatchWelcomeError):  # a coding that only libjpeg implements
        decoder.decode(av.Packet(content))
    if len(_checked_jpegs) < MAX_CHECKED_JPEGS:
        _checked_jpegs.add(digest)


def apply_bit_depth(pixels: Array, bit_depth: int | None, name: object) -> Array:
    """Scale the result of `decode_image` so that white is the maximum of uint8 or uint16."""
    if bit_depth is not None and bit_depth not in range(8, 17):
        raise ArgumentError(f"bit_depth must be an integer from 8 to 16, got {bit_depth!r}.", arguments=["bit_depth"])
    if pixels.dtype != np.uint16:
        return pixels if pixels.dtype == np.uint8 else np.rint(pixels * 65535).astype(np.uint16)
    maximum, white = int(pixels.max()), 2 ** (bit_depth or 16) - 1
    if maximum > white or (bit_depth is None and 0 < maximum < FULL_RANGE_MINIMUM):
        raise ArgumentError(
            f"{name} is a 16-bit file whose largest value is {maximum}, which needs {maximum.bit_length()} bits, and "
            f"its bit depth is {'unknown' if bit_depth is None else f'given as {bit_depth}'}.",
            "Pass the camera's depth, such as bit_depth=10, or bit_depth=16 if 65535 is white.",
            arguments=["bit_depth"],
        )
    return pixels if white == 65535 else np.rint(pixels * (65535 / white)).astype(np.uint16)


def bgr_to_rgb(pixels: Array) -> Array:
    cv2 = import_extra("cv2", "vision")
    return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))


def crop_box(pixels: Array, box: Array, name: object) -> Array:
    """Return `box`, (x, y, width, height) in pixels. Any part outside the image is black, so nothing is stretched."""
    x, y, width, height = map(round, box.tolist())
    inside = pixels[max(y, 0) : max(y + height, 0), max(x, 0) : max(x + width, 0)]
    if not inside.size:
        raise FileFormatError(
            f"The face box {[x, y, width, height]} is outside {name}, which is {pixels.shape[1]} x {pixels.shape[0]}. "
            "Use the images at their original size."
        )
    check_pixel_count(f"The box in {name}", height, width)
    padded = np.zeros((height, width, 3), pixels.dtype)
    padded[max(-y, 0) :, max(-x, 0) :][: inside.shape[0], : inside.shape[1]] = inside
    return padded


def letterbox(pixels: Array, size: Size) -> Array:
    """Pad an image with black, symmetrically, to the aspect ratio of `size`."""
    extent = np.array(pixels.shape[1::-1])
    padded = np.rint((extent / size[::-1]).max() * np.array(size[::-1]))
    return pixels if (padded == extent).all() else crop_box(pixels, np.r_[(extent - padded) // 2, padded], "a frame")


def to_uint8(pixels: Array) -> Array:
    return pixels if pixels.dtype == np.uint8 else np.rint(pixels / 257).astype(np.uint8)


def to_tensor(pixels: Array, size: Size, grey: bool) -> torch.Tensor:
    """Return (3 or 1, *size) in 0..1, from (H, W, 3) RGB pixels."""
    cv2 = import_extra("cv2", "vision")
    if size != pixels.shape[:2]:
        is_smaller = size[0] * size[1] < pixels.shape[0] * pixels.shape[1]
        pixels = cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_AREA if is_smaller else cv2.INTER_LINEAR)
    planes = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[None] if grey else np.array(cv2.split(pixels))
    return torch.from_numpy(np.divide(planes, np.iinfo(pixels.dtype).max, dtype=np.float32))
