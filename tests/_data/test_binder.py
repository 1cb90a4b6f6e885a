"""No item of a batch is dropped or guessed."""

import collections
import itertools

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from gazeadapt import CheckpointEnsemble, SourceFreeAdapter
from gazeadapt._data import loaders, sampling
from gazeadapt._data.batches import split_range
from gazeadapt._torch import prediction
from gazeadapt._torch.options import RuntimeOptions
from gazeadapt.errors import BatchError, LabelError, LimitError
from tests.helpers.models import TwoInputs, build_cnn, build_mlp, make_checkpoints, make_images, make_rows

ROWS, POSES, LABELS = torch.randn(6, 4), torch.randn(6, 2), torch.randn(6, 2)
INDICES = torch.arange(6)


class OptionalPose(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = build_mlp()

    def forward(self, x, pose=None):
        return self.net(x) if pose is None else self.net(x) + pose


def bind_labelled(model, item, label_fn=None, input_fn=None):
    return RuntimeOptions(input_fn).create_binder(model).with_labels(label_fn)(item)


@pytest.mark.parametrize("item", [(ROWS, POSES), (ROWS, POSES, LABELS), (ROWS, INDICES, POSES), ({"x": ROWS}, POSES)])
def test_possible_optional_input_raises(item):
    with pytest.raises(BatchError, match="optional input 'pose'") as error:
        CheckpointEnsemble(OptionalPose()).predict(item)
    assert error.value.arguments == ("input_fn", "label_fn")


class LaterOptionalPose(OptionalPose):
    def forward(self, x, unused=None, *, pose=None):
        return super().forward(x, pose)


class VariadicPose(OptionalPose):
    def forward(self, *pose):
        return super().forward(*pose)


@pytest.mark.parametrize("model_class", [LaterOptionalPose, VariadicPose])
def test_any_optional_parameter_counts(model_class):
    with pytest.raises(BatchError, match="optional input 'pose'"):
        CheckpointEnsemble(model_class()).predict((ROWS, POSES))


def test_optional_input_is_resolved_by_function_or_key():
    model = OptionalPose()
    assert bind_labelled(model, (ROWS, LABELS), lambda batch: batch[1]).inputs.args[1:] == ()
    for item, input_fn in [((ROWS, POSES, LABELS), lambda batch: batch[:2]), ({"x": ROWS, "pose": POSES}, None)]:
        assert_close(CheckpointEnsemble(model, input_fn=input_fn, device="cpu").predict(item), model(ROWS, POSES))


def test_label_that_cannot_be_the_optional_input_is_accepted():
    model = timm.models.VisionTransformer(8, 4, num_classes=2, embed_dim=8, depth=1, num_heads=2).eval()
    binder, images = RuntimeOptions().create_binder(model).with_labels(None), make_images()
    assert "attn_mask" in binder.signature.list_extensions(binder((images, images[:, 0, 0, :2])).inputs, LABELS)
    for count in (1, 2, 6):
        assert torch.equal(binder((images[:count], LABELS[:count])).label, LABELS[:count])


@pytest.mark.parametrize(
    "rest", [(INDICES, LABELS), (INDICES, LABELS[:, 0]), (POSES, LABELS), (LABELS[:, 0], POSES[:, :1])]
)
def test_ambiguous_label_raises(rest):
    with pytest.raises(LabelError, match="several candidates"):
        bind_labelled(build_mlp(), (ROWS, *rest))


@pytest.mark.parametrize("extra", [INDICES, list("abcdef"), torch.randn(6, 3)])
def test_label_before_metadata_is_found(extra):
    assert torch.equal(bind_labelled(build_mlp(), (ROWS, LABELS[:, :1], extra)).label, LABELS[:, :1])


def test_item_taken_by_input_fn_is_not_the_label():
    with pytest.raises(LabelError):
        bind_labelled(OptionalPose(), (ROWS, POSES), input_fn=tuple)


def test_whole_mapping_holds_no_label():
    item = {"face": ROWS, "gaze": LABELS, "point": POSES, "y": LABELS, "angles": LABELS + 1}
    batch = bind_labelled(nn.Identity(), item, lambda batch: batch["angles"])
    assert (list(batch.inputs.args[0]), batch.label_key) == (["face"], "angles")


def test_required_parameter_named_gaze_is_an_input():
    class Refiner(nn.Module):
        def forward(self, x, gaze): ...

    batch = bind_labelled(Refiner(), {"x": ROWS, "gaze": POSES, "point": LABELS})
    assert (list(batch.inputs.kwargs), batch.label_key) == (["x", "gaze"], "point")


def test_input_fn_runs_once_for_each_batch():
    calls = []
    ensemble = CheckpointEnsemble(build_mlp(), input_fn=lambda batch: calls.append(1) or batch[0])
    ensemble.predict(ensemble.binder((ROWS, LABELS)))
    assert calls == [1]


def test_two_batches_of_images_in_a_tuple_raise():
    with pytest.raises(BatchError, match=r"list\(data\)"):
        CheckpointEnsemble(build_cnn()).predict(make_images()[:20].split(10))


@pytest.mark.parametrize("container", [list, collections.deque])
@pytest.mark.parametrize(("build", "make_data"), [(build_cnn, make_images), (build_mlp, make_rows)])
def test_list_of_single_samples_names_torch_stack(container, build, make_data):
    with pytest.raises(ValueError, match=r"torch\.stack"):
        CheckpointEnsemble(build()).predict(container(make_data()))


def test_split_range_is_even_and_has_no_single_row():
    for row_count, max_size in itertools.product(range(2, 70), range(2, 22)):
        parts = split_range(row_count, max_size)
        assert [row for part in parts for row in part] == list(range(row_count))
        assert 2 <= min(map(len, parts)) <= max(map(len, parts)) <= max(max_size, 3)


@pytest.mark.parametrize("method", ["auto", "adabn", "unrega"])
@pytest.mark.parametrize("count", [21, 65, 101])
def test_no_batch_of_one_is_created(method, count):
    class Squeezing(TwoInputs):
        def forward(self, image):
            return self.eye(image).squeeze().softmax(1)

    data = TensorDataset(torch.rand(count, 3, 8, 8))
    adapter = SourceFreeAdapter(make_checkpoints(Squeezing(), 2), method, samples=count, steps=7, progress=False)
    assert adapter.fit(data).predict(data).shape == (count, 2)


class EndlessRows(IterableDataset):
    def __iter__(self):
        return itertools.repeat(ROWS[0])


@pytest.mark.parametrize(
    ("module", "limit"), [(loaders, "MAX_SAMPLES"), (prediction, "MAX_RESULT_BYTES")], ids=["samples", "bytes"]
)
def test_endless_loader_reaches_limit_and_sized_loader_does_not(module, limit, monkeypatch):
    monkeypatch.setattr(module, limit, 50)
    ensemble = CheckpointEnsemble(build_mlp())
    for loader in (itertools.repeat(ROWS), DataLoader(EndlessRows(), 4)):
        with pytest.raises(LimitError, match=r"stream\(\).*steps="):
            ensemble.predict(loader)
    assert len(ensemble.predict(DataLoader(torch.randn(100, 4), 4))) == 100


@pytest.mark.parametrize(("frames_per_second", "expected"), [(30, 301), (4, 100), (1, 61)])
def test_live_source_is_read_for_bounded_time(frames_per_second, expected, monkeypatch):
    frame_counts = [0]

    def generate_frames():
        while True:
            frame_counts[0] += 1
            yield ROWS[:1]

    monkeypatch.setattr(sampling.time, "monotonic", lambda: frame_counts[0] / frames_per_second)
    binder = RuntimeOptions().create_binder(build_mlp())
    assert sampling.draw_sample(generate_frames(), binder, 100, 0, False).population == expected
