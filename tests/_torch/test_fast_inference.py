"""Each fast path equals the plain one, and is not taken where the model does not allow it."""

import copy
from collections import deque
from functools import partial

import pytest
import timm
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gazeadapt import CheckpointEnsemble, SourceFreeAdapter, load_model
from gazeadapt._data.batches import Inputs
from gazeadapt._torch import cuda_graphs, fast_inference
from gazeadapt._torch.fusion import FusionMode
from gazeadapt._torch.tracing import trace_model
from gazeadapt.errors import LimitError
from gazeadapt.source_free import ensemble_trainer, unrega
from gazeadapt.source_free.ensemble_trainer import Capabilities, detect_capabilities
from tests.helpers.models import Transformer, build_cnn, build_mlp, copy_state, make_checkpoints, make_images, make_rows


@pytest.fixture(autouse=True)
def treat_small_models_as_large(monkeypatch):
    for name in ("MIN_TRACED_VALUES", "CPU_ACTIVATION_BYTES", "CUDA_ACTIVATION_BYTES"):
        monkeypatch.setattr(fast_inference, name, 1)
    monkeypatch.setattr(ensemble_trainer, "MAX_CPU_ACTIVATION_BYTES", 1)


@pytest.fixture
def fused_pair_counts(monkeypatch):
    """For each run in fused mode that completed, its number of pairs."""
    counts = []

    class RecordingMode(FusionMode):
        def __exit__(self, error_type, *details):
            counts.extend([len(self._folded)] * (error_type is None))
            return super().__exit__(error_type, *details)

    monkeypatch.setattr(fast_inference, "FusionMode", RecordingMode)
    return counts


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.conv, self.other = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(3, 4, 3, padding=1, bias=False)
        self.norm, self.second = nn.BatchNorm2d(4), nn.BatchNorm2d(4, affine=False)
        self.head, self.wiring = nn.Linear(256, 2), wiring

    def forward(self, x):
        return self.head(self.wiring(self, x).flatten(1))


@torch.no_grad()
def randomize_batch_norms(model):
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            for tensor in (layer.running_mean, layer.running_var, layer.weight, layer.bias):
                if tensor is not None:
                    tensor.uniform_(0.5, 1.5)
    return model.eval()


# Each with the number of pairs that are fused, or None if the result of a fused run must not be used.
WIRINGS = {
    "plain": (1, lambda m, x: m.norm(m.conv(x)).relu_()),
    "two branches": (2, lambda m, x: m.norm(m.conv(x)) + m.second(m.other(x))),
    "two eyes": (1, lambda m, x: m.norm(m.conv(x)) * m.norm(m.conv(x.flip(3)))),
    "skip connection": (0, lambda m, x: m.norm(y := m.conv(x)) + y),
    "activation between": (0, lambda m, x: m.norm(m.conv(x).relu_())),
    "shared convolution": (0, lambda m, x: m.norm(m.conv(x)) + m.second(m.conv(x))),
    "shared norm": (0, lambda m, x: m.norm(m.conv(x)) + m.norm(m.other(x))),
    "once without the norm": (0, lambda m, x: m.norm(m.conv(x)) + m.conv(x)),
    "checkpointed": (1, lambda m, x: checkpoint(lambda x: m.norm(m.conv(x)).relu(), x, use_reentrant=False)),
    "view": (None, lambda m, x: m.norm(m.conv(x)).view(len(x), -1)),
    "batch mean": (None, lambda m, x: m.norm(m.conv(x - x.mean(0)))),
    "branch": (None, lambda m, x: m.conv(x) if x[:, 0, 0, 0].min() == 0 else m.norm(m.conv(x))),
    "branch in Python": (None, lambda m, x: m.conv(x) if 0 in x[:, 0, 0, 0].tolist() else m.norm(m.conv(x))),
    "branch on a mask": (None, lambda m, x: m.conv(x) if len(x[x == 0]) else m.norm(m.conv(x))),
    "branch on nonzero": (None, lambda m, x: m.conv(x) if len((x == 0).nonzero()) else m.norm(m.conv(x))),
    "branch in torch.where": (None, lambda m, x: m.norm(m.conv(torch.where(x.min() == 0, x, -x)))),
    "constant cast to the input": (1, lambda m, x: m.norm(m.conv(x - torch.ones(3, 1, 1).to(x)))),
    "scan along the batch": (1, lambda m, x: m.norm(m.conv(x)).cumsum(0)),
    "previous frame": (1, lambda m, x: m.norm(m.conv(x - x.roll(1, 0)))),
}
wirings = pytest.mark.parametrize(("pair_count", "wiring"), WIRINGS.values(), ids=WIRINGS)


def make_batch():
    """Only the last sample, which is not traced, has a pixel of zero."""
    images = 0.01 + make_images()
    images[-1, 0, 0, 0] = 0
    return images


@wirings
def test_fused_prediction_equals_plain(pair_count, wiring, device, fused_pair_counts):
    model, images = randomize_batch_norms(Wired(wiring)), make_batch()
    tolerance = 1e-5 if device == "cpu" else 5e-3
    predicted = CheckpointEnsemble(model, device=device).predict(images)
    torch.testing.assert_close(predicted, model(images).detach(), atol=tolerance, rtol=tolerance)
    assert fused_pair_counts == ([] if pair_count is None else [pair_count])


@pytest.mark.parametrize(("name", "pair_count"), [("resnet18", 20), ("tf_efficientnetv2_b0", 59)])
def test_real_networks_are_fused_and_split(name, pair_count, fused_pair_counts, monkeypatch):
    model, images = randomize_batch_norms(timm.create_model(name, num_classes=2)), torch.rand(16, 3, 32, 32)
    expected, forward, sizes = model(images), type(model).forward, []
    monkeypatch.setattr(type(model), "forward", lambda self, x: sizes.append(len(x)) or forward(self, x))
    torch.testing.assert_close(CheckpointEnsemble(model, device="cpu").predict(images), expected, atol=1e-4, rtol=1e-4)
    assert (fused_pair_counts, sizes) == ([pair_count], [5, 4, 4, 4, 4])


def test_single_frames_are_fused_until_weights_are_exposed(fused_pair_counts, device):
    model, frames = randomize_batch_norms(build_cnn()), make_images()[:3].split(1)
    adapter, tolerance = SourceFreeAdapter(model, device=device), 1e-5 if device == "cpu" else 5e-3
    assert_close = partial(torch.testing.assert_close, atol=tolerance, rtol=tolerance)
    for frame in frames:
        assert_close(copy.deepcopy(adapter).predict(frame), model(frame))
        assert_close(adapter.predict(frame), model(frame))
    assert fused_pair_counts == [2] * 6
    for module in (adapter.model, model):
        module[0].weight.data *= 3  # unseen by the tensor's version counter
    assert_close(adapter.predict(frames[0]), model(frames[0]))


def test_identical_frames_do_not_establish_separability():
    model = randomize_batch_norms(Wired(WIRINGS["previous frame"][1]))
    batches = [torch.ones(21, 3, 8, 8), make_images()]
    torch.testing.assert_close(
        SourceFreeAdapter(model, device="cpu").predict(batches), torch.cat([*map(model, batches)])
    )


def test_transformer_is_separable():
    model = Transformer().eval()
    assert trace_model(lambda x: [model(*x.args)], model, Inputs((torch.randint(10, (8, 6)),), {})).is_separable


def test_other_input_size_is_traced_again():
    class BySize(Wired):
        def forward(self, x):
            return (self.norm(self.conv(x)) if x.shape[2] == 8 else self.conv(x)).mean((2, 3))

    model, batches = randomize_batch_norms(BySize(None)), [make_images(), torch.rand(21, 3, 9, 9)]
    torch.testing.assert_close(
        CheckpointEnsemble(model, device="cpu").predict(batches), torch.cat([*map(model, batches)])
    )


@pytest.mark.parametrize("store", ["attribute", "buffer"])
def test_tracing_leaves_recurrent_state_unchanged(store):
    class Smoothing(nn.Module):
        def __init__(self):
            super().__init__()
            self.level = torch.zeros(()) if store == "attribute" else nn.Buffer(torch.zeros(()))

        def forward(self, x):
            if store == "attribute":
                self.level = self.level + x.mean()
            else:
                self.level.add_(1)
            return x + self.level

    model, batches = Smoothing(), [make_rows(), make_rows()]
    actual = CheckpointEnsemble(model, device="cpu").predict(batches)
    torch.testing.assert_close(actual, torch.cat([*map(model, batches)]))


class Window:
    def __init__(self):
        self.frames, self.count = deque(maxlen=3), 0


def smooth_in_list(state, x):
    state.append(x)
    return torch.stack(state[-3:]).mean(0)


def smooth_in_dict(state, x):
    state["level"] = (state.get("level", 0) + x) / 2
    return state["level"]


def smooth_in_object(state, x):
    state.frames.append(x)
    state.count += 1
    return torch.stack([*state.frames]).mean(0) / state.count


@pytest.mark.parametrize(
    ("create", "smooth"), [(list, smooth_in_list), (dict, smooth_in_dict), (Window, smooth_in_object)]
)
def test_tracing_leaves_state_in_containers_unchanged(create, smooth):
    class Smoothing(nn.Module):
        def __init__(self):
            super().__init__()
            self.state = create()

        def forward(self, x):
            return smooth(self.state, x)

    model, frames = Smoothing(), list(make_rows().split(1))
    actual = SourceFreeAdapter(model, device="cpu").predict(frames)
    torch.testing.assert_close(actual, torch.cat([*map(model, frames)]))


def test_long_clip_is_not_split_and_oversized_clip_raises(monkeypatch):
    class Clip(nn.GRU):
        def forward(self, frames):
            return super().forward(frames)[0]

    model, clip = Clip(4, 2), torch.randn(300, 4)
    torch.testing.assert_close(CheckpointEnsemble(model, device="cpu").predict(clip), model(clip))
    monkeypatch.setattr(fast_inference, "MAX_UNSPLIT_VALUES", 1000)
    with pytest.raises(LimitError, match="split"):
        CheckpointEnsemble(model, device="cpu").predict(clip)


def test_hook_sees_layer_output_once():
    model, images, outputs = randomize_batch_norms(build_cnn()), make_images(), []
    model[0].register_forward_hook(lambda layer, args, output: outputs.append(output))
    CheckpointEnsemble(model, device="cpu").predict(images)
    assert [output.tolist() for output in outputs] == [model[0].forward(images).tolist()]


def fit_unrega(models, data, device="cpu"):
    adapter = SourceFreeAdapter(models, "unrega", steps=5, lr=1e-3, progress=False, device=device).fit(data)
    return [copy_state(member) for member in adapter.members], adapter.report.history


def fit_plain_unrega(models, data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(unrega, "detect_capabilities", lambda *_: Capabilities())
        return fit_unrega(models, data)


@wirings
def test_fast_unrega_equals_plain(pair_count, wiring, device, monkeypatch):
    models, images = make_checkpoints(randomize_batch_norms(Wired(wiring)).double()), make_batch()
    expected = fit_plain_unrega(models, images, monkeypatch)
    torch.testing.assert_close(fit_unrega(models, images, device), expected, atol=1e-7, rtol=1e-6)


def test_detected_capabilities():
    def detect(model, data):
        return detect_capabilities([model.eval()] * 3, Inputs((data,), {}), None)

    assert detect(build_cnn(), make_images()) == Capabilities(True, True, micro_batch_size=4)
    assert detect(build_mlp(), make_rows()) == Capabilities(True, False, micro_batch_size=4)
    assert detect(Wired(WIRINGS["view"][1]), make_images()) == Capabilities(True, False, micro_batch_size=4)
    for name in ("batch mean", "branch", "scan along the batch", "previous frame"):
        assert detect(Wired(WIRINGS[name][1]), make_images()) == Capabilities()
    assert detect(Wired(lambda m, x: m.conv(x + torch.rand_like(x))), make_images()) == Capabilities()


class MemoryLimited(nn.Sequential):
    def forward(self, x):
        if len(x) > (3 if torch.is_grad_enabled() else 8):
            torch.empty(2**60, dtype=torch.uint8, device=x.device)
        return super().forward(x)


def test_out_of_memory_splits_batch(device, monkeypatch):
    monkeypatch.setattr(fast_inference, "MIN_TRACED_VALUES", 2**40)
    models, rows = make_checkpoints(build_mlp().double()), make_rows()
    limited = [MemoryLimited(*copy.deepcopy(model)) for model in models]
    torch.testing.assert_close(fit_unrega(limited, rows, device), fit_unrega(models, rows))
    assert not SourceFreeAdapter(limited, device=device).fit(rows).report.changed
    torch.testing.assert_close(*(CheckpointEnsemble(each, device=device).predict(rows) for each in (limited, models)))


def test_out_of_memory_does_not_split_inseparable_batch():
    class Centered(MemoryLimited):
        def forward(self, x):
            return super().forward(x - x.mean(0))

    with pytest.raises(RuntimeError, match="allocate"):
        CheckpointEnsemble(Centered(nn.Linear(4, 2)), device="cpu").predict(make_rows())


@pytest.fixture
def replays(monkeypatch):
    """Emulates CUDA graphs: a replay sees only the tensors that existed at the capture."""
    calls = []
    monkeypatch.setattr(ensemble_trainer, "MAX_CPU_ACTIVATION_BYTES", 2**40)
    monkeypatch.setattr(cuda_graphs, "GRAPH_DEVICES", ("cpu",))
    monkeypatch.setattr(cuda_graphs, "_capture", lambda function, stream: lambda: calls.append(1) or function())
    return calls


def test_replayed_steps_equal_plain(replays, monkeypatch):
    models, images = make_checkpoints(randomize_batch_norms(build_cnn()).double()), torch.rand(45, 3, 8, 8)
    torch.testing.assert_close(fit_unrega(models, images), fit_plain_unrega(models, images, monkeypatch))
    assert len(replays) == 3  # not the first step, nor the epoch's short last one


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: y if y.sum() > -1e9 else -y,
        lambda y: y[:, y[0] == y[0]],
        lambda y: y * float(y.detach().max() > -1e9),
        lambda y: y * y.new_tensor([2.0]),
        lambda y: y.clone().index_put_((y > 1e9,), y[0, 0]),
        lambda y: y * torch.linalg.inv(y.new_ones(1, 1)),
    ],
    ids=["branch", "mask", "number", "constant from the host", "masked assignment", "inverse"],
)
def test_model_that_reads_values_is_not_replayed(finish, replays):
    fit_unrega(make_checkpoints(Wired(lambda m, x: finish(m.conv(x).flatten(1)))), torch.rand(40, 3, 8, 8))
    assert not replays


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_graph_is_replayed(monkeypatch):
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(1) or replay(graph))
    fit_unrega(make_checkpoints(randomize_batch_norms(build_cnn())), torch.rand(40, 3, 8, 8), "cuda")
    assert len(calls) == 4


def test_reference_model_checks_allow_replay(replays):
    model = load_model("resnet18", pretrained=False)
    model.network.fc.reset_parameters()
    adapter = SourceFreeAdapter(make_checkpoints(model, 2), "unrega", steps=2, progress=False, device="cpu")
    adapter.fit(torch.rand(4, 3, 16, 16))
    assert replays
