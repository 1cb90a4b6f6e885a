"""Seeding, interruption and resuming."""

import os
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler, TensorDataset

from gazeadapt._files import create_lock
from gazeadapt._torch.tensors import select_by_prefix
from gazeadapt._training import resume
from gazeadapt.errors import FileFormatError
from tests._training.stored_runs import RUNS
from tests.helpers.models import build_cnn, build_mlp, copy_state, has_same_weights, make_images, make_rows
from tests.helpers.training import interrupt_at, train

STORED = Path(__file__).with_name("state_format_1")
WORKERS = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}


class Augmented(Dataset):
    def __init__(self):
        self.images = torch.rand(21, 3, 8, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return 21

    def __getitem__(self, index):
        return self.images[index] + random.random() + np.random.rand() + torch.rand(()), torch.ones(2) * index


class Stream(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return iter(DataLoader(self.dataset, 8, shuffle=True))


LOADERS = {
    "shuffled": lambda data: DataLoader(data, 8, shuffle=True),
    "generator argument": lambda data: DataLoader(data, 8, shuffle=True, generator=torch.Generator()),
    "sampler": lambda data: DataLoader(data, 8, sampler=SubsetRandomSampler(range(21))),
    "stream": Stream,
    "data set": lambda data: data,
}


@pytest.mark.parametrize("length", [{"epochs": 3}, {"steps": 9}], ids=str)
@pytest.mark.parametrize("build_loader", LOADERS.values(), ids=LOADERS)
def test_run_resumed_at_any_step_equals_an_uninterrupted_one(build_loader, length, tmp_path, monkeypatch, caplog):
    options, loader = {"keep": 2, "batch_size": 8} | length, build_loader(Augmented())
    expected = train(build_cnn, loader, **options)
    for step in (1, 3, 4, 8, 9):  # within an epoch, at its end, and at the end of the run
        interrupt_at(step, monkeypatch)
        with pytest.raises(KeyboardInterrupt):
            train(build_cnn, loader, folder=tmp_path, **options)
    for _ in range(2):
        actual = train(build_cnn, loader, folder=tmp_path, **options)
        assert has_same_weights(actual, expected)
        assert actual.history == expected.history
    assert [record.args[0] for record in caplog.records if "Resuming" in record.msg] == [1, 3, 4, 8, 9, 9]


@pytest.fixture
def default_sigint_handler():
    """A process that was started in the background inherits an ignored SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("default_sigint_handler")
@pytest.mark.parametrize("moment", ["reading", "forward", "optimizer", "validation"])
def test_sigint_saves_a_consistent_state(moment, tmp_path, monkeypatch, caplog):
    def count_call(name):
        calls.append(name)
        if name == moment and calls.count(name) == interrupted_call:
            signal.raise_signal(signal.SIGINT)

    model, data = build_cnn().to(memory_format=torch.channels_last), (make_images(), make_rows()[:, :2])
    model.register_forward_hook(lambda layer, *_: count_call("forward" if layer.training else "validation"))
    step = torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: (step(self), count_call("optimizer"))[0])
    options = {"batch_size": 8, "validation": data, "label_fn": lambda batch: count_call("reading") or batch[1]}
    calls, interrupted_call = [], None
    expected = train(model, data, **options)
    calls, interrupted_call = [], 4
    with pytest.raises(KeyboardInterrupt):
        train(model, data, folder=tmp_path, **options)
    actual = train(model, data, folder=tmp_path, **options)
    assert "Resuming from step" in caplog.text
    assert has_same_weights(actual, expected)
    assert actual.history == expected.history
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_worker_count_does_not_change_the_result():
    with_workers = DataLoader(Augmented(), 8, shuffle=True, **WORKERS | {"num_workers": 2})
    assert has_same_weights(train(build_cnn, with_workers), train(build_cnn, LOADERS["shuffled"](Augmented())))


def test_iterable_dataset_with_persistent_workers_repeats():
    loader = DataLoader(Stream(Augmented()), None, **WORKERS)
    assert has_same_weights(train(build_cnn, loader, epochs=2), train(build_cnn, loader, epochs=2))
    assert loader.persistent_workers


def test_seed_changes_the_result_and_the_callers_generators_are_unchanged(tmp_path):
    loader = LOADERS["generator argument"](Augmented())
    before = torch.get_rng_state(), loader.generator.get_state()
    assert not has_same_weights(train(build_cnn, loader, seed=1), train(build_cnn, loader, folder=tmp_path))
    assert all(map(torch.equal, before, (torch.get_rng_state(), loader.generator.get_state())))


def test_checksum_consumes_no_batch_of_a_generator(tmp_path):
    batches = [(make_rows(), make_rows()[:, :2]) for _ in range(20)]
    assert has_same_weights(*(train(build_mlp, iter(batches), epochs=1, folder=path) for path in (None, tmp_path)))


@pytest.mark.parametrize("column", ["inputs", "labels"])
@pytest.mark.parametrize("form", [*LOADERS, "list", "generator"])
def test_one_changed_sample_raises(form, column, tmp_path):
    build_loader = (
        LOADERS | {"list": lambda data: list(DataLoader(data, 8)), "generator": lambda data: iter(DataLoader(data, 8))}
    )[form]
    tensors = {"inputs": make_rows(), "labels": make_rows()[:, :2]}
    train(build_mlp, build_loader(TensorDataset(*tensors.values())), epochs=1, folder=tmp_path)
    tensors[column][13] *= -1
    with pytest.raises(FileFormatError, match=f"other source {column}"):
        train(build_mlp, build_loader(TensorDataset(*tensors.values())), epochs=1, folder=tmp_path)


def test_other_output_fn_raises(tmp_path):
    data = make_rows(), make_rows()[:, :2]
    expected = train(build_mlp, data, folder=tmp_path, output_fn=lambda output: output.flip(1))
    assert has_same_weights(train(build_mlp, data, folder=tmp_path, output_fn=torch.fliplr), expected)
    for output_fn in (None, lambda output: 2 * output.flip(1)):
        with pytest.raises(FileFormatError, match="other output_fn results"):
            train(build_mlp, data, folder=tmp_path, output_fn=output_fn)


def test_data_with_its_own_generator_is_compared_by_scale(tmp_path, caplog):
    x, y, rng = make_rows(), make_rows()[:, :2], np.random.default_rng(0)
    options = {"folder": tmp_path, "input_fn": lambda batch: batch[0] + 0.1 * rng.random()}
    assert has_same_weights(train(build_mlp, (x, y), **options), train(build_mlp, (x, y), **options))
    assert "source inputs differ on each read" in caplog.text
    for data in ((5 * x, y), (x, -y)):
        with pytest.raises(FileFormatError, match="other source"):
            train(build_mlp, data, **options)


def test_other_starting_weights_raise_unless_forced(tmp_path, monkeypatch):
    model, data = build_mlp(), (make_rows(), make_rows()[:, :2])
    interrupt_at(2, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        train(model, data, folder=tmp_path)
    with pytest.raises(FileFormatError, match=r"other starting weights.*force_resume=True"):
        train(build_mlp(), data, folder=tmp_path)
    expected = train(model, data)
    assert has_same_weights(train(build_mlp(), data, folder=tmp_path, force_resume=True), expected)
    model[0].weight.data *= 1 + 2e-7  # as another machine may round
    assert has_same_weights(train(model, data, folder=tmp_path), expected)


def test_mismatched_or_corrupt_state_raises_and_is_kept(tmp_path):
    data, path = [(make_rows(), make_rows()[:, :2])], tmp_path / "train_source.state"
    train(build_mlp, data, folder=tmp_path)
    saved = path.read_bytes()
    for message, model, options in [
        ("lr=0.01", build_mlp, {"lr": 0.1}),
        ("architecture=", lambda: nn.Sequential(build_mlp()[0], nn.ReLU(), build_mlp()[2]), {}),
    ]:
        with pytest.raises(FileFormatError, match=f"belongs to a run with {message}"):
            train(model, data, folder=tmp_path, force_resume=True, **options)
    assert path.read_bytes() == saved
    os.truncate(path, len(saved) // 2)
    with pytest.raises(FileFormatError, match="truncated"):
        train(build_mlp, data, folder=tmp_path)


def test_locked_directory_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(resume, "LOCK_TIMEOUT", 0)
    with create_lock(tmp_path / "train_source.state"), pytest.raises(TimeoutError, match="Another run"):
        train(build_mlp, (make_rows(), make_rows()[:, :2]), folder=tmp_path)


def test_format_1_autoencoder_state_resumes_under_the_present_defaults(tmp_path, caplog):
    shutil.copy(STORED / "autoencoder-fit.state", tmp_path)
    model = RUNS["autoencoder-fit"](folder=tmp_path, reconstruction_weight=None, domain_weight=None)
    assert "Resuming from step 5" in caplog.text
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


@pytest.mark.parametrize("name", RUNS)
def test_format_1_state_resumes_to_its_recorded_result(name, tmp_path, caplog):
    shutil.copy(STORED / f"{name}.state", tmp_path)
    actual = copy_state(RUNS[name](folder=tmp_path))
    assert "Resuming from step 5" in caplog.text
    expected = select_by_prefix(load_file(STORED / "expected.safetensors"), f"{name}.")
    assert actual.keys() == expected.keys()
    # A bias before a batch norm has a gradient of zero, so Adam steps on rounding noise, which depends on the machine.
    # The running mean follows that bias.
    determined = [key for key in expected if not key.endswith(("0.bias", "1.running_mean"))]
    torch.testing.assert_close({key: actual[key] for key in determined}, {key: expected[key] for key in determined})
