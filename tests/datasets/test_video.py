"""Video files."""

import errno
import pickle
import warnings
from fractions import Fraction
from pathlib import Path
from unittest.mock import Mock

import cv2
import numpy as np
import pytest

from gazeadapt.datasets import Video, Webcam, read
from gazeadapt.datasets import video as video_module
from gazeadapt.datasets.video import open_video_writer
from gazeadapt.errors import FileFormatError
from tests.helpers.dataset_fixtures import write_eyediap, write_video

av = pytest.importorskip("av")

IMAGE = cv2.resize(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8), (64, 48))


def make_frames(count):
    return [np.roll(IMAGE, index, 1) // 2 + np.uint8(index % 128) for index in range(count)]


def corrupt_packet(path, index):
    with av.open(path) as container:
        packet = list(container.demux(video=0))[index]
        with path.open("r+b") as file:
            file.seek(packet.pos)
            file.write(b"\xff" * packet.size)


def test_frames_and_rate(tmp_path):
    frames = make_frames(5)
    video = Video(write_video(tmp_path / "vidéo %d:1.MOV", frames, fps=12.5))
    assert (video.fps, video.declared) == (12.5, 5)
    assert np.array_equal(list(video), frames)
    assert np.array_equal(list(video), frames)
    assert read(video.path)[3]["name"] == f"{video.path}#3"
    for index in (5, -1):
        with pytest.raises(ValueError, match=f"has no frame {index}"):
            video.frame(index)
    assert np.array_equal(video.frame(4), frames[4])
    assert np.array_equal(pickle.loads(pickle.dumps(video)).frame(2), frames[2])


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"x264-params": "keyint=20:open-gop=1:b-adapt=0"}),
        ("a.mkv", "libx264", {"g": "20"}),
        ("a.avi", "libx264", {"g": "20"}),
        ("a.avi", "mpeg4", {"bf": "2"}),
        ("a.flv", "libx264", {"g": "20"}),
        ("a.ts", "libx264", {"g": "20"}),
        ("a.mpg", "mpeg2video", {"bf": "2"}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_random_access_matches_iteration(tmp_path, name, codec, options):
    video = Video(write_video(tmp_path / name, make_frames(120), codec=codec, **options))
    frames = list(video)
    assert len(frames) == video.count() == 120
    for index in [119, 119, 0, *np.random.default_rng(0).integers(120, size=12)]:
        assert np.array_equal(video.frame(index), frames[index])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_random_access_decodes_from_nearest_key_frame(tmp_path, monkeypatch, name):
    video, decoded = Video(write_video(tmp_path / name, make_frames(200), codec="libx264", g="20")), []
    assert video.count() == 200
    decode_packets = video_module._Decoder._decode_packets

    def record_frames(*args, **kwargs):
        for frame in decode_packets(*args, **kwargs):
            decoded.append(frame.pts)
            yield frame

    monkeypatch.setattr(video_module._Decoder, "_decode_packets", record_frames)
    video.frame(175)
    seek_cost = len(decoded)
    video.frame(176)
    assert 0 < seek_cost <= 20
    assert len(decoded) == seek_cost + 1


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_display_matrix_is_applied(tmp_path, quarter_turns, mirror):
    def configure(stream):  # counter-clockwise, and mirrored after the rotation
        stream.set_display_rotation(90 * quarter_turns, hflip=mirror)

    [frame] = Video(write_video(tmp_path / "a.mov", [IMAGE], configure=configure))
    assert np.array_equal(frame, np.rot90(IMAGE, quarter_turns)[:, :: -1 if mirror else 1])


@pytest.mark.parametrize(("name", "degrees", "shape"), [("a.mkv", 0, (48, 96, 3)), ("a.mp4", 90, (96, 48, 3))])
def test_pixel_aspect_ratio_is_applied_before_rotation(tmp_path, name, degrees, shape):
    def configure(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)
        stream.set_display_rotation(degrees)

    [frame] = Video(write_video(tmp_path / name, [IMAGE], codec="libx264", configure=configure))
    assert frame.shape == shape


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv420p10le"])
@pytest.mark.parametrize(("colour_range", "rgb"), [(1, [198, 97, 52]), (2, [187, 99, 59])])
def test_bt709_colour_range_and_bit_depth(tmp_path, pixel_format, colour_range, rgb):
    """`rgb` is YUV (115, 98, 174) under BT.709, in limited range (1) or full range (2)."""
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 25, width=64, height=48, pix_fmt=pixel_format)
        frame = av.VideoFrame(64, 48, pixel_format)
        for target in (stream.codec_context, frame):
            target.colorspace, target.color_range = 1, colour_range
        for plane, value in zip(frame.planes, (115, 98, 174), strict=True):
            value = np.uint8(value) if pixel_format == "yuv420p" else np.uint16(4 * value)
            plane.update(np.full(plane.buffer_size // value.itemsize, value))
        container.mux(stream.encode(frame) + stream.encode())
    [pixels] = Video(tmp_path / "a.mkv")
    assert pixels[24, 32].tolist() == pytest.approx(rgb, abs=3)


@pytest.mark.parametrize("index", [7, 59])
@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.mov", "png"), ("a.mov", "mjpeg")])
def test_corrupt_packet_is_skipped_with_warning(tmp_path, name, codec, index):
    corrupt_packet(path := write_video(tmp_path / name, make_frames(60), codec=codec, g="10"), index)
    with pytest.warns(UserWarning, match=f"{name} has corrupt data"):
        frames, reader = list(Video(path)), read(path)
        assert 50 <= len(frames) == len(reader) < 60
        assert np.array_equal(reader.picture(len(frames) - 1).pixels, frames[-1])
    with pytest.raises(FileFormatError, match=f"{name} has corrupt data"):
        list(Video(path, strict=True))


def test_corrupt_packet_never_shifts_eyediap_labels(tmp_path):
    fixture = write_eyediap(tmp_path, people=1)
    corrupt_packet(tmp_path / "Data/1_A_CS_S/rgb_vga.mov", 4)
    with pytest.raises(FileFormatError, match=r"rgb_vga\.mov has corrupt data"):
        read(tmp_path, **fixture.options)[0]


@pytest.mark.parametrize(
    ("name", "options"), [("a.avi", {}), ("a.mkv", {}), ("a.mov", {"container_options": {"movflags": "faststart"}})]
)
def test_truncated_video_warns(tmp_path, name, options):
    path = write_video(tmp_path / name, make_frames(60), codec="mjpeg", **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert 0 < len(read(path)) < 40
    assert any(f"{name} is truncated" in str(warning.message) for warning in caught)


def test_file_without_video_raises(tmp_path):
    (tmp_path / "text.avi").write_text("no video")
    with av.open(tmp_path / "audio.mkv", "w") as container:
        stream, frame = container.add_stream("pcm_s16le", 8000), av.AudioFrame("s16", "stereo", 80)
        frame.sample_rate = 8000
        container.mux(stream.encode(frame))
    for name in ("text.avi", "audio.mkv"):
        with pytest.raises(FileFormatError, match=f"{name} is corrupt or is not a video"):
            read(tmp_path / name)


def make_disc(height, width):
    return cv2.circle(np.zeros((height, width, 3), np.uint8), (width // 2, height // 2), 16, (255, 255, 255), -1)


def get_disc_extent(pixels):
    mask = np.asarray(pixels)[..., 0] > np.asarray(pixels).max() / 2
    return mask.any(0).sum(), mask.any(1).sum()


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_frame_size_change_stretches_no_frame(tmp_path, codec):
    sizes = [(64, 96), (96, 64)]
    segments = [write_video(tmp_path / "part.ts", [make_disc(*size)] * 6, codec=codec).read_bytes() for size in sizes]
    (path := tmp_path / "a.ts").write_bytes(b"".join(segments))
    with warnings.catch_warnings(action="ignore"):  # the demuxer may report the discontinuity
        frames, samples = list(Video(path)), [sample["image"].permute(1, 2, 0) for sample in read(path)]
    assert {frame.shape[:2] for frame in frames} == set(sizes)
    for width, height in map(get_disc_extent, frames + samples):
        assert abs(width - height) <= 2


def test_writer_round_trip(tmp_path):
    with open_video_writer(path := tmp_path / "a %d:1.mp4", 30000 / 1001) as write_frame:
        write_frame(np.full((63, 95, 3), (200, 90, 40), np.uint8)[:, ::-1])
        write_frame(make_disc(96, 64))
    first, second = video = Video(path)
    assert video.fps == pytest.approx(29.97, abs=0.001)
    assert first.shape == second.shape == (64, 96, 3)
    assert first[32, 48].tolist() == pytest.approx([200, 90, 40], abs=5)
    assert get_disc_extent(second) == pytest.approx((22, 22), abs=2)


def test_writer_raises_on_full_disk(tmp_path):
    if not (full_device := Path("/dev/full")).exists():
        pytest.skip("needs /dev/full")
    (path := tmp_path / "a.mp4").symlink_to(full_device)
    with pytest.raises(OSError) as caught, open_video_writer(path, 25) as write_frame:
        write_frame(IMAGE)
    assert caught.value.errno == errno.ENOSPC


def test_webcam_yields_rgb_and_releases_device(monkeypatch):
    capture = Mock(**{"get.return_value": 15.0, "read.side_effect": [(True, IMAGE)] * 3 + [(False, None)]})
    monkeypatch.setattr(cv2, "VideoCapture", open_capture := Mock(return_value=capture))
    webcam = Webcam(2)
    assert np.array_equal(next(iter(webcam)), IMAGE[..., ::-1])
    assert (webcam.fps, open_capture.call_args.args, capture.release.call_count) == (15, (2,), open_capture.call_count)
    with pytest.raises(OSError, match="Camera 2 stopped"):
        list(webcam)
    capture.isOpened.return_value = False
    with pytest.raises(OSError, match="Cannot open camera 2"):
        Webcam(2)
