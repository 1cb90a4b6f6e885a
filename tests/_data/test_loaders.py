import itertools
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler, TensorDataset

from gazeadapt import CheckpointEnsemble
from gazeadapt._data import sampling
from gazeadapt._data.batches import Record
from gazeadapt._torch.options import RuntimeOptions
from tests.helpers.models import TwoInputs, build_cnn

BINDER = RuntimeOptions().create_binder(nn.Identity())


def bind(model, item, input_fn=None):
    return RuntimeOptions(input_fn).create_binder(model)(item).inputs


def draw_values(data, count=10, seed=0):
    return sorted(
        int(row.tensors()[0]) for row in sampling.draw_sample(data, BINDER, count, seed, False).split_inputs(1)
    )


def make_column(count):
    return torch.arange(count, dtype=torch.float32)[:, None]


class Counting(Dataset):
    reads = 0

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        self.reads += 1
        return torch.tensor([float(index)]), "label"


class Streamed(IterableDataset):
    def __iter__(self):
        return iter(make_column(150))


class Indexed:
    def __len__(self):
        return 150

    def __getitem__(self, index):
        return torch.tensor([float(index)])


FORMS = {
    "tensor": lambda x: x,
    "array": lambda x: x.numpy(),
    "tuple": lambda x: (x, -x),
    "mapping": lambda x: {"input": x, "label": -x},
    "mapping with metadata": lambda x: {"units": ["pitch", "yaw"], "input": x},
    "data set of no base class": lambda x: Indexed(),
    "list of batches": lambda x: list(x.split(7)),
    "generator": lambda x: ((part, None) for part in x.split(7)),
    "mapping and label": lambda x: [({"input": part}, -part) for part in x.split(7)],
    "empty batches": lambda x: [x[:0], x, x[:0]],
    "data set": lambda x: TensorDataset(x, -x),
    "loader": lambda x: DataLoader(TensorDataset(x, -x), 7),
    "loader of batches": lambda x: DataLoader(list(x.split(7)), batch_size=None),
    "loader of a stream": lambda x: DataLoader(Streamed(), 7),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_is_read_whole_and_in_order(form):
    assert draw_values(form(make_column(150)), 200) == list(range(150))
    assert torch.equal(CheckpointEnsemble([nn.Identity()]).predict(form(make_column(150))), make_column(150))


def test_million_samples_cost_only_those_drawn():
    data = Counting()
    chosen = draw_values(DataLoader(data, 64, shuffle=True), 100)
    assert data.reads == len(set(chosen)) == 100
    assert min(chosen) < 100_000 < 900_000 < max(chosen)


def test_sampler_that_holds_samples_back_is_respected():
    loader = DataLoader(Counting(), 8, sampler=SubsetRandomSampler(range(0, 500, 5)))
    assert draw_values(loader, 200) == list(range(0, 500, 5))


def test_loaders_collate_fn_and_workers_are_used():
    loader = DataLoader(
        range(50),
        4,
        collate_fn=lambda items: torch.tensor(items)[:, None] + 1000,
        num_workers=1,
        multiprocessing_context="fork",
    )
    assert draw_values(loader, 50) == list(range(1000, 1050))


@settings(deadline=None, derandomize=True, max_examples=30)
@given(st.integers(1, 300), st.integers(1, 40), st.integers(1, 64), st.integers(0, 9))
def test_draw_does_not_depend_on_the_batch_size(population, count, size, seed):
    data = make_column(population)
    streamed = draw_values(iter(data.split(size)), count, seed)
    assert streamed == draw_values([data], count, seed)
    assert len(set(streamed)) == min(count, population)
    assert draw_values(DataLoader(data, size), count, seed) == draw_values(data, count, seed)


def test_reservoir_is_uniform():
    picks = np.concatenate([draw_values(iter(make_column(100).split(9)), 10, seed) for seed in range(200)])
    assert np.bincount(picks // 25) == pytest.approx([500] * 4, abs=70)


def test_endless_stream_is_read_up_to_the_limit_and_not_held():
    alive = weakref.WeakSet()

    def camera():
        for start in itertools.count(0, 1000):
            assert len(alive) <= 2
            alive.add(batch := make_column(1000) + start)
            yield batch

    sample = sampling.draw_sample(camera(), BINDER, 50, 0, False)
    assert sample.population == sampling.MAX_STREAM_SAMPLES
    assert sample.batches[0].inputs.args[0].untyped_storage().nbytes() == 4 * 50


def test_stream_may_reuse_its_buffer():
    buffer = torch.zeros(1, 1)
    assert draw_values((buffer.fill_(value) for value in range(5)), 5) == [0, 1, 2, 3, 4]


def test_labels_are_never_passed_and_optional_inputs_are():
    class Labelled(nn.Module):
        def forward(self, x, mask=None, labels=None, target=None): ...

    x = make_column(2)
    assert list(bind(Labelled(), {"x": x, "mask": x, "labels": x, "target": x, "other": x}).kwargs) == ["x", "mask"]
    assert len(bind(TwoInputs(), (x, x, x)).args) == 2
    assert len(bind(TwoInputs(), (x, x, x), lambda batch: batch).args) == 3


def test_every_key_from_input_fn_reaches_a_forward_that_takes_any():
    class Open(nn.Module):
        def forward(self, x, **options): ...

    batch = {"x": make_column(2), "mask": make_column(2)}
    assert list(bind(Open(), batch).kwargs) == ["x"]
    assert list(bind(Open(), batch, dict).kwargs) == ["x", "mask"]


def test_record_fits_any_parameter_names_and_keeps_its_label_out():
    records = [Record(image=torch.rand(3, 8, 8), gaze=torch.rand(2), head=torch.rand(2), person="a") for _ in range(4)]
    [batch] = DataLoader(records, 4)
    alone, both = bind(build_cnn(), batch), bind(TwoInputs(), batch)
    assert (alone.args[0].tolist(), alone.kwargs) == (batch["image"].tolist(), {})
    assert both.kwargs["pose"].tolist() == batch["head"].tolist()
    del batch["head"]
    with pytest.raises(ValueError, match=r"needs \['pose'\] after the image"):
        bind(TwoInputs(), batch)
