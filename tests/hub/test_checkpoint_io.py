"""The reader of torch's two file formats and of safetensors."""

import argparse
import collections
import datetime
import functools
import io
import os
import pickle
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from gazeadapt import CheckpointEnsemble
from gazeadapt.errors import FileFormatError, LimitError
from gazeadapt.hub import pickles
from gazeadapt.hub.checkpoint_io import read_checkpoint
from tests.helpers.models import build_cnn, has_same_weights

both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "pre-zip"])


class AttributeDict(dict):
    """Like the config classes of yacs, EasyDict and Lightning."""


class Call:
    def __init__(self, function, *args):
        self.function, self.args = function, args

    def __reduce__(self):
        return self.function, self.args


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def save(value, path, is_zip=True, **options):
    torch.save(value, path, _use_new_zipfile_serialization=is_zip, **options)
    return path


def rewrite_zip(path, changes, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, changes.get(name.partition("/")[2], old.read(name)))


def make_unknown_objects():
    config = AttributeDict(lr=0.1)
    config["root"] = config.parent = config
    return {
        "optimizer": functools.partial(torch.optim.Adam, lr=0.1),
        "config": config,
        "args": argparse.Namespace(directory=Path("runs"), start=datetime.datetime(2020, 1, 1), steps=range(3)),
        "losses": collections.deque([1.0, 2.0], 5),
        "counts": collections.defaultdict(list, {(1, 2): [3], None: {4}, 5: frozenset("a")}),
        "numpy": [np.float64(1), np.ones(3), np.random.get_state(), np.array([{}, None])],
        "criterion": nn.L1Loss(),
        "other": [b"\xff", bytearray(3), 2**80, 1j, torch.device("cpu"), torch.float16, torch.Size([2])],
    }


@both_formats
@pytest.mark.parametrize("protocol", range(2, 6))
def test_unknown_objects_are_skipped(is_zip, protocol, path):
    model = build_cnn()
    save(AttributeDict(model=model.state_dict(), **make_unknown_objects()), path, is_zip, pickle_protocol=protocol)
    assert has_same_weights(CheckpointEnsemble.from_checkpoints(build_cnn, path, device="cpu")[0], model)


@both_formats
@pytest.mark.parametrize("function", [os.mkdir, os.makedirs, Path.touch])
def test_functions_are_not_called(function, is_zip, path):
    marker = path.with_name("called")
    save({"weight": torch.ones(2), "extra": Call(function, marker)}, path, is_zip)
    assert read_checkpoint(path)["weight"].tolist() == [1, 1]
    assert not marker.exists()


@both_formats
def test_cuda_storages_load_on_cpu(is_zip, path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    assert b"cuda:3" in save({"weight": torch.ones(2)}, path, is_zip).read_bytes()
    assert read_checkpoint(path)["weight"].tolist() == [1, 1]


def test_python_2_pickle():
    """Python 2.7's cPickle wrote this file in torch 0.3's layout, with a storage view and an old-style instance."""
    [model] = CheckpointEnsemble.from_checkpoints(nn.Linear(2, 2), Path(__file__).with_name("python2.pth"))
    assert (model.weight.tolist(), model.bias.tolist()) == ([[1, 3], [2, 4]], [5, 6])


@both_formats
def test_tensor_variants(is_zip, path):
    tagged, parameter = torch.rand(2), nn.Parameter(torch.rand(2))
    tagged.tag = parameter.tag = "attribute"
    expected = {"tagged": tagged, "with state": parameter, "parameter": nn.Parameter(torch.rand(2))}
    expected |= {"sparse": torch.eye(3).to_sparse(), "buffer": nn.Buffer(torch.rand(2))}
    torch.testing.assert_close(dict(read_checkpoint(save(expected, path, is_zip))), expected)


def test_conjugate_view_is_skipped(path):
    assert read_checkpoint(save({"view": torch.tensor([1j]).conj()}, path))["view"] is None


@st.composite
def draw_views(draw):
    dtypes = "float16 bfloat16 float32 float64 complex64 int8 uint8 int16 uint16 int32 int64 bool"
    base = (torch.arange(600) % 100).to(getattr(torch, draw(st.sampled_from(dtypes.split()))))
    layouts = st.tuples(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 40)), max_size=4), st.integers(0, 100))
    return {
        f"view{index}": base.as_strided([size for size, _ in axes], [stride for _, stride in axes], offset)
        for index, (axes, offset) in enumerate(draw(st.lists(layouts, min_size=1, max_size=3)))
    }


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(views=draw_views(), is_zip=st.booleans(), protocol=st.integers(2, 5))
def test_strided_views_round_trip(views, is_zip, protocol, tmp_path_factory):
    path = save(views, tmp_path_factory.getbasetemp() / "views.pt", is_zip, pickle_protocol=protocol)
    torch.testing.assert_close(dict(read_checkpoint(path)), views, rtol=0, atol=0, check_stride=True)


@both_formats
def test_mutated_file_loads_or_raises_typed_error(is_zip, path):
    original = save({"model": nn.BatchNorm1d(2).state_dict(), "numpy": np.ones(2)}, path, is_zip).read_bytes()
    generator, rejected_count = random.Random(0), 0
    for _ in range(200):
        mutated = bytearray(original)
        for _ in range(generator.randint(1, 3)):
            mutated[generator.randrange(len(mutated))] = generator.randrange(256)
        path.write_bytes(mutated)
        try:
            read_checkpoint(path)
        except (FileFormatError, LimitError):
            rejected_count += 1
    assert 0 < rejected_count < 200


@both_formats
@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize(
    "layout",
    [(3, (2,), (1,)), (0, (5,), (1,)), (0, (2,), (4,)), (-1, (2,), (1,)), (2, (2,), (-1,)), (0, (2**62, 8), (8, 1))],
)
def test_view_outside_storage_raises(layout, is_zip, path):
    save({"weight": Call(torch._utils._rebuild_tensor, torch.ones(4).storage(), *layout)}, path, is_zip)
    with pytest.raises(FileFormatError):
        read_checkpoint(path)


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.999])
@pytest.mark.parametrize("kind", ["zip", "pre-zip", "safetensors"])
def test_truncated_file_raises(kind, fraction, tmp_path):
    state, path = build_cnn().state_dict(), tmp_path / f"model.{kind}"
    save_file(state, path) if kind == "safetensors" else save(state, path, kind == "zip")
    os.truncate(path, int(fraction * path.stat().st_size))
    with pytest.raises(FileFormatError, match=f"model.{kind} cannot be read.*truncated"):
        read_checkpoint(path)


def test_zip_checksums_are_verified_where_present(path):
    weight = torch.rand(8)
    content = save({"weight": weight}, path).read_bytes()
    path.write_bytes(content.replace(weight.numpy().tobytes(), bytes(32)))
    with pytest.raises(FileFormatError, match="corrupt"):
        read_checkpoint(path)
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        save({"weight": weight}, path)
    assert torch.equal(read_checkpoint(path)["weight"], weight)


def test_deflated_big_endian_archive(path):
    changes = {"byteorder": b"big", "data/0": np.array([1, 2], ">f4").tobytes()}
    rewrite_zip(save({"weight": torch.zeros(2)}, path), changes, zipfile.ZIP_DEFLATED)
    assert read_checkpoint(path)["weight"].tolist() == [1, 2]


def test_decompression_bomb_raises(path):
    rewrite_zip(save({"weight": torch.zeros(2**20)}, path), {}, zipfile.ZIP_DEFLATED)
    with pytest.raises(LimitError, match="100 times"):
        read_checkpoint(path)


def test_exponential_references_raise(path):
    value = 0
    for _ in range(3):
        value = dict.fromkeys(range(1000), value)
    with pytest.raises(LimitError, match="shared references"):
        read_checkpoint(save(value, path))


def test_opcode_limit(path, monkeypatch):
    monkeypatch.setattr(pickles, "MAX_OPCODES", 1000)
    with pytest.raises(LimitError, match=r"model\.pt.*1,000 opcodes"):
        read_checkpoint(save({"losses": [0.5] * 1000}, path))


def test_declared_length_is_not_allocated(path):
    path.write_bytes(pickle.BINBYTES8 + (2**60).to_bytes(8, "little"))
    with pytest.raises(FileFormatError):
        read_checkpoint(path)
