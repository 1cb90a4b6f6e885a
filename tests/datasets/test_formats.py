"""One contract over every format, and the behaviour specific to each data set."""

import json
import pickle
import shutil
from functools import partial
from zipfile import ZipFile

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

from gazeadapt import SourceFreeAdapter, train_source
from gazeadapt._data.batches import Record
from gazeadapt.datasets import FORMATS, read
from tests.helpers import dataset_fixtures
from tests.helpers.models import build_cnn

WRITERS = {
    "images": dataset_fixtures.write_image_directory,
    "csv": dataset_fixtures.write_csv_directory,
    "video": dataset_fixtures.write_video_dataset,
    "eth-xgaze": dataset_fixtures.write_eth_xgaze,
    "gaze360": dataset_fixtures.write_gaze360,
    "mpiifacegaze": dataset_fixtures.write_mpiifacegaze,
    "mpiifacegaze-normalised": dataset_fixtures.write_mpiifacegaze_normalised,
    "mpiifacegaze-normalised repacked": dataset_fixtures.write_mpiifacegaze_repacked,
    "mpiigaze": dataset_fixtures.write_mpiigaze,
    "gazecapture": dataset_fixtures.write_gazecapture,
    "faze": dataset_fixtures.write_faze,
    "eyediap": dataset_fixtures.write_eyediap,
    "eyediap ball": partial(dataset_fixtures.write_eyediap, target="FT"),
    "rt-gene": dataset_fixtures.write_rt_gene,
    "columbia": dataset_fixtures.write_columbia,
    "rgbdgaze": dataset_fixtures.write_rgbdgaze,
    **{
        f"label {layout}": partial(dataset_fixtures.write_label_files, layout=layout)
        for layout in dataset_fixtures.HEADERS
    },
}


@pytest.fixture(scope="module")
def fixtures(tmp_path_factory):
    return {name: write(tmp_path_factory.mktemp("données")) for name, write in WRITERS.items()}


def collate_all(reader):
    [batch] = DataLoader(reader, len(reader))
    return batch


def to_images(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


def test_every_format_has_fixture():
    assert {name.split()[0] for name in WRITERS} == set(FORMATS)


@pytest.mark.parametrize("name", WRITERS)
def test_samples_follow_standard_convention(fixtures, name):
    fixture = fixtures[name]
    reader = read(fixture.path, size=fixture.pixels.shape[1:3], **fixture.options)
    batch = collate_all(reader)
    assert type(batch) is Record
    assert set(batch) == {"image", "person", "name", *fixture.values}
    assert batch["person"] == reader.people == fixture.people
    assert len(set(batch["name"])) == len(reader)
    for key, expected in fixture.values.items():
        torch.testing.assert_close(batch[key], torch.tensor(expected).float())
    expected = to_images(fixture.pixels)
    error = (batch["image"] - expected).abs().mean()
    assert batch["image"].dtype == torch.float32
    assert error < 0.008
    wrong_images = [
        expected.flip(2),
        expected.flip(3),
        expected.roll(1, 0),
        *([] if name == "mpiigaze" else [expected.flip(1)]),
    ]
    assert all(2 * error < (batch["image"] - wrong).abs().mean() for wrong in wrong_images)


@pytest.mark.parametrize("name", WRITERS)
def test_size_grey_and_select(fixtures, name):
    fixture = fixtures[name]
    reader = read(fixture.path, name.split()[0].upper(), size=(10, 14), grey=True, **fixture.options)
    subset = reader.select([fixture.people[-1]])
    assert set(subset.people) == {fixture.people[-1]}
    assert len(subset) == fixture.people.count(fixture.people[-1])
    assert subset[-1]["image"].shape == (1, 10, 14)
    assert torch.equal(pickle.loads(pickle.dumps(subset))[-1]["image"], reader[5]["image"])
    with pytest.raises(IndexError):
        subset[len(subset)]


def get_image_and_name(sample):
    return sample["image"].numpy(), sample["name"]


@pytest.mark.filterwarnings("ignore:This (DataLoader will create|process)")
@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])
def test_workers_match_parent_process(fixtures, start, workers):
    data = ConcatDataset([read(fixture.path, size=16, **fixture.options) for fixture in fixtures.values()])
    order = torch.randperm(len(data)).tolist()
    loader = partial(DataLoader, data, None, sampler=order, collate_fn=get_image_and_name)
    in_process = list(loader())
    in_workers = list(loader(num_workers=workers, multiprocessing_context=start, timeout=120))
    assert [name for _, name in in_process] == [name for _, name in in_workers]
    assert np.array_equal([image for image, _ in in_process], [image for image, _ in in_workers])


@pytest.mark.parametrize("options", [{}, {"size": 20}, {"size": (60, 70), "grey": True}])
def test_same_image_gives_same_tensor_in_every_format(fixtures, options):
    names = ["images", "video", "eth-xgaze", "mpiifacegaze-normalised", "mpiifacegaze-normalised repacked", "faze"]
    first, *others = (
        collate_all(read(fixtures[name].path, **fixtures[name].options, **options))["image"] for name in names
    )
    assert all(torch.equal(first, other) for other in others)
    assert options or torch.equal(first, to_images(fixtures["images"].pixels))


def test_reader_matches_tensors_in_training_and_fit(fixtures):
    reader, model = read(fixtures["csv"].path), build_cnn()
    tensors = to_images(fixtures["csv"].pixels), torch.tensor(fixtures["csv"].values["gaze"]).float()
    from_reader, from_tensors = (
        train_source(model, data, epochs=1, progress=False) for data in ([collate_all(reader)], [tensors])
    )
    # Adam turns the rounding in a gradient of zero, as a bias before a batch norm has, into a whole step.
    torch.testing.assert_close(from_reader.predict(reader), from_tensors.predict(tensors[0]), atol=1e-3, rtol=0)
    from_reader, from_tensors = (SourceFreeAdapter(model, progress=False).fit(data) for data in (reader, tensors[0]))
    torch.testing.assert_close(from_reader.predict(reader), from_tensors.predict(tensors[0]))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("eth-xgaze", {}, "split must be given as one of .'train', 'test'"),
        ("eth-xgaze", {"split": "test_person_specific"}, "no samples"),
        ("gaze360", {}, "split must be given"),
        ("gazecapture", {}, "split must be given"),
        ("gazecapture", {"split": "train"}, "no samples"),
        ("rgbdgaze", {"activity": "lying"}, "no samples"),
        ("images", {"split": "test"}, "read as 'images'.* not .'split'"),
        ("images", {"format": "gaze361"}, "format must be"),
        ("images", {"format": "rt-gene"}, "no samples.*label_combined.txt"),
        ("images", {"size": 0}, "size must be"),
        ("images", {"size": (1, 2, 3)}, "size must be"),
        ("images", {"size": 10**6}, "limit"),
        ("faze", {"format": "eth-xgaze"}, "GazeCapture.h5 is corrupt or is not ETH-XGaze.*face_patch"),
        ("label unrega", {}, "no 3-D column to verify its angle order"),
        ("label eth-xgaze", {}, "no 3-D column to verify its angle order"),
        ("label pnp-ga", {"order": "pitch,yaw"}, "p01.label, line .: .* contradicts"),
        ("label gaze360", {"split": "test"}, "split must be given as one of .'train'"),
    ],
)
def test_ambiguous_or_invalid_options_raise(fixtures, name, options, message):
    with pytest.raises(ValueError, match=message):
        read(fixtures[name].path, **options)


def test_select_unknown_person_raises(fixtures):
    with pytest.raises(ValueError, match=r"p1.*The people are.*p01"):
        read(fixtures["mpiigaze"].path).select("p1")


def test_undetectable_paths_raise(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        read(tmp_path / "absent")
    with pytest.raises(ValueError, match="no samples"):
        read(tmp_path)
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(ValueError, match="Cannot detect the format"):
        read(tmp_path / "notes.txt")
    dataset_fixtures.write_rt_gene(tmp_path), dataset_fixtures.write_label_files(tmp_path)
    with pytest.raises(ValueError, match=r"one of \['label', 'rt-gene'\]"):
        read(tmp_path)


def test_eth_xgaze_subsets_and_single_files(fixtures, tmp_path):
    root = fixtures["eth-xgaze"].path
    assert set(read(root, split="test")[0]) == {"image", "head", "person", "name"}
    assert (len(read(root / "train")), len(read(root / "train/subject0002.h5"))) == (6, 3)
    shutil.copy(root / "test/subject0001.h5", tmp_path), shutil.copy(root / "train/subject0002.h5", tmp_path)
    with pytest.raises(ValueError, match="different labels"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("key", "array", "message"),
    [
        ("face_gaze", {"data": [[0, 0], [12, 25], [0, 0]]}, "face_gaze, row 1: .* cannot be radians"),
        ("face_gaze", {"data": np.zeros((2, 2))}, "expected the angles of 3 images"),
        ("face_patch", {"data": np.full((3, 4, 4, 3), 0.5)}, "expected 0..255"),
        ("face_patch", {"shape": (3, 10**5, 10**5, 3), "dtype": "u1", "chunks": True}, "limit"),
        ("face_patch", {"shape": (10**10, 4, 4, 3), "dtype": "u1", "chunks": True}, "limit of 10,000,000 images"),
    ],
)
def test_invalid_hdf5_array_raises(tmp_path, key, array, message):
    path = dataset_fixtures.write_eth_xgaze(tmp_path, people=1).path / "train/subject0001.h5"
    with h5py.File(path, "r+") as file:
        del file[key]
        file.create_dataset(key, **array)
    with pytest.raises(ValueError, match=f"subject0001.h5.*{message}"):
        read(path)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("eth-xgaze", "train/subject0002.h5"),
        ("eth-xgaze", "train_test_split.json"),
        ("gaze360", "metadata.mat"),
        ("mpiifacegaze", "p02/p02.txt"),
        ("mpiigaze", "Data/Normalized/p01/day02.mat"),
        ("gazecapture", "00002/dotInfo.json"),
        ("eyediap", "Data/1_A_CS_S/head_pose.txt"),
        ("eyediap", "Data/1_A_CS_S/rgb_vga.mov"),
        ("rt-gene", "s001_glasses/label_combined.txt"),
        ("rgbdgaze", "P1/decoded/sitting/label.csv"),
    ],
)
def test_truncated_file_error_names_file(fixtures, tmp_path, name, file):
    root = shutil.copytree(fixtures[name].path, tmp_path / "copy")
    (root / file).write_bytes((root / file).read_bytes()[:20])
    with pytest.raises(ValueError, match=file):
        read(root, **fixtures[name].options)


def test_empty_shard_warns(tmp_path):
    (dataset_fixtures.write_rt_gene(tmp_path).path / "s001_glasses/label_combined.txt").write_text("")
    with pytest.warns(UserWarning, match="no usable sample in .*s001_glasses"):
        assert set(read(tmp_path).people) == {"s002"}


def test_gaze360_subsets(fixtures):
    root = fixtures["gaze360"].path
    counts = [len(read(root, split="train", subset=subset)) for subset in ("faces", "front", "heads")]
    assert counts == [6, 6, 7]
    assert read(root, split="train", subset="heads")[-1]["gaze"].tolist() == pytest.approx([0.1, 2.8])
    assert read(root, split="test")[0]["name"].endswith("000012.jpg")
    assert len(read(root, split="all")) == 18


def test_mpiigaze_subset_all(fixtures):
    assert len(read(fixtures["mpiigaze"].path, subset="all")) == 12


def test_face_box_is_padded_outside_frame(tmp_path):
    """The frames are 96 x 144, with the 48-pixel face at (5, 11)."""
    fixture = dataset_fixtures.write_gazecapture(tmp_path, people=1)
    path = tmp_path / "00001/appleFace.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"X": [0, -19, 500, 72], "Y": [0, -13, 0, 132]}))
    reader = read(tmp_path, split="test", size=48)
    top_left, bottom_right = reader[0]["image"], reader[2]["image"]
    assert not top_left[:, :13].any() and not top_left[:, :, :19].any()
    assert (top_left[:, 24:, 24:] - to_images(fixture.pixels)[0, :, :24, :24]).abs().max() < 0.03
    assert not bottom_right[:, 12:].any() and not bottom_right[:, :, 24:].any() and bottom_right[:, :12, :24].all()
    with pytest.raises(ValueError, match=r"is outside .*00002\.jpg"):
        reader[1]


def test_label_file_splits_are_not_joined(tmp_path):
    dataset_fixtures.write_label_files(tmp_path, "gaze360")
    lines = (tmp_path / "Label/train.label").read_text().splitlines()
    dataset_fixtures.write_lines(tmp_path / "Label/test.label", lines[:3])
    with pytest.raises(ValueError, match="split must be given"):
        read(tmp_path)
    assert len(read(tmp_path, split="test")) == len(read(tmp_path / "Label/test.label")) == 2


def test_columbia_crops_keep_size_and_csv_takes_precedence(tmp_path):
    dataset_fixtures.save_image(tmp_path / (name := "0001_2m_0P_10V_5H.png"), np.zeros((12, 20, 3), np.uint8))
    assert read(tmp_path).size == (12, 20)
    (tmp_path / "labels.csv").write_text(f"file,pitch_rad,yaw_rad\n{name},0.25,0.5\n")
    assert read(tmp_path)[0]["gaze"].tolist() == [0.25, 0.5]


def test_real_columbia_crops(real_data, tmp_path):
    with ZipFile(real_data / "columbia_eyes.zip") as archive:
        archive.extractall(tmp_path, [name for name in archive.namelist() if name.startswith("0001_2m_-15P_10V")])
    sample = next(sample for sample in read(tmp_path) if sample["name"].endswith("_-5H_L.jpg"))
    assert sample["person"] == "0001"
    assert torch.cat([sample["gaze"], sample["head"]]).rad2deg().tolist() == pytest.approx([10, 5, 0, 15])
    assert torch.equal(sample["image"], read(sample["name"])[0]["image"])
    assert torch.equal(read(tmp_path, signs=(-1, 1))[0]["gaze"], -read(tmp_path)[0]["gaze"])


def test_real_eyediap_labels(real_data, tmp_path):
    path = real_data / "formats/eyediap_p1.label"
    rows = [line.split() for line in path.read_text().splitlines()[1:]]
    with pytest.raises(ValueError, match=r"line 2: 'p1/face/1\.jpg' is in none of"):
        read(path)
    for row in rows:
        dataset_fixtures.save_image(tmp_path / row[0], np.zeros((4, 4, 3), np.uint8))
    batch = collate_all(read(path, images=tmp_path))
    vectors = np.array([row[4].split(",") for row in rows], float)
    np.testing.assert_allclose(dataset_fixtures.to_direction(batch["gaze"].numpy()), vectors, atol=1e-5)
    assert batch["head"][0].tolist() == pytest.approx([0.26808, 0.07355], abs=1e-4)
    assert set(batch["person"]) == {"p1"}


def test_real_unknown_header_raises(real_data):
    for options in ({}, {"order": "yaw,pitch"}):
        with pytest.raises(ValueError, match=r"are_p00\.label, line 1: 'RightEye LeftEye.* not a known header"):
            read(real_data / "formats/mpiigaze_are_p00.label", **options)
