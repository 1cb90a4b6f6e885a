"""Collecting checkpoints and averaging their weights."""

import copy

import pytest
import torch
from torch import nn

from gazeadapt import CheckpointEnsemble, SourceFreeAdapter
from gazeadapt._torch.modules import clone_layers
from gazeadapt.source_free.method import AdaptationResult
from tests.helpers.models import (
    Head,
    build_cnn,
    build_mlp,
    make_checkpoints,
    make_images,
    make_rows,
)


def test_add_takes_snapshots_and_keeps_the_newest():
    model, ensemble = nn.Linear(1, 1, bias=False), CheckpointEnsemble(keep=2)
    for value in (1.0, 2.0, 6.0):
        nn.init.constant_(model.weight, value)
        ensemble.add(model)
    assert [member.weight.item() for member in ensemble] == [2, 6]
    assert ensemble.merge().weight.item() == ensemble(torch.ones(1, 1)).item() == 4
    assert ensemble.predict(torch.ones(1, 1), return_std=True)[1].item() == pytest.approx(8**0.5)
    assert model.training


def test_float_buffers_are_averaged_and_integer_ones_keep_their_type():
    models = make_checkpoints(build_cnn(), 2)
    for model, value in zip(models, (1, 4), strict=True):
        model[1].running_mean.fill_(value)
        model[1].num_batches_tracked.fill_(value)
    norm = CheckpointEnsemble(models).merge()[1]
    assert norm.running_mean.tolist() == [2.5] * 4
    assert (norm.num_batches_tracked.item(), norm.num_batches_tracked.dtype) == (4, torch.int64)


def test_permuted_units_do_not_merge():
    model = build_mlp()
    equivalent, order = copy.deepcopy(model), torch.arange(8).roll(1)
    with torch.no_grad():
        equivalent[0].weight.copy_(model[0].weight[order])
        equivalent[0].bias.copy_(model[0].bias[order])
        equivalent[2].weight.copy_(model[2].weight[:, order])
    for data in (None, make_rows()):
        with pytest.raises(ValueError, match="cannot be averaged"):
            CheckpointEnsemble([model, equivalent]).merge(data)


def test_samples_detect_invalid_average_of_similar_weights():
    model = build_cnn()
    equivalent = copy.deepcopy(model)
    with torch.no_grad():  # the same function, as batch norm undoes the scale
        equivalent[0].weight *= 100
        equivalent[0].bias *= 100
        equivalent[1].running_var *= 100**2
    adapter = SourceFreeAdapter([model, equivalent], "unrega", steps=1, progress=False).fit(10 * make_images())
    with pytest.raises(ValueError, match="their average predicts"):
        _ = adapter.model
    assert "cannot be averaged" in str(adapter.report)


def test_average_within_two_deviations_merges():
    models = [nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)) for _ in range(2)]
    for model, values in zip(models, [(1, 2.5), (2, 1)], strict=True):
        for layer, value in zip(model, values, strict=True):
            nn.init.constant_(layer.weight, value)
    # They predict 2.5 and 2, and their average 2.625: 1.5 standard deviations from their mean
    assert CheckpointEnsemble(models, device="cpu").merge(torch.ones(4, 1))(torch.ones(1)).item() == 2.625


def test_unrelated_unused_weights_merge_with_samples():
    models = make_checkpoints(Head(torch.clone))
    for model in models:
        model.unused = nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 9))
    assert type(CheckpointEnsemble(models).merge(make_rows())) is Head


def test_model_containing_its_ensemble_raises():
    model = build_mlp()
    model.kept = CheckpointEnsemble()
    with pytest.raises(ValueError, match="holds the ensemble"):
        model.kept.add(model)


@pytest.mark.parametrize("index", range(6))
def test_any_one_member_can_invalidate_the_average(index):
    models = make_checkpoints(build_cnn(), 6)
    with torch.no_grad():  # the same function, as batch norm undoes the scale
        models[index][0].weight *= 100
        models[index][0].bias *= 100
        models[index][1].running_var *= 100**2
    assert not SourceFreeAdapter(models).fit(10 * make_images()).report.averaged


def test_sound_average_is_probed_on_three_members():
    models, sizes = make_checkpoints(build_mlp(), 10), []
    for model in models:
        model.register_forward_hook(lambda layer, args, output: sizes.append(len(output)))
    assert SourceFreeAdapter(models, "adabn").fit(make_rows()).report.averaged
    assert sizes == [4] * 4


def test_large_layers_from_different_seeds_are_unrelated():
    models = [nn.Sequential(nn.Linear(400, 400), nn.Linear(400, 1)) for _ in range(2)]
    CheckpointEnsemble(make_checkpoints(models[0])).merge()
    with pytest.raises(ValueError, match="unrelated"):
        CheckpointEnsemble(models).merge()


@pytest.mark.parametrize("is_mergeable", [True, False])
def test_members_that_share_source_weights_are_cloned_before_exposure(is_mergeable):
    class SharingMethod:
        def adapt(self, data):
            members = [clone_layers(member, ["2"]) for member in data.source_members]
            for member in members:
                member[2].bias += 1
            return AdaptationResult(members)

    models, rows = make_checkpoints(build_mlp()) if is_mergeable else [build_mlp(), build_mlp()], make_rows()
    adapter = SourceFreeAdapter(models, SharingMethod())
    expected = adapter.predict(rows)
    torch.testing.assert_close(adapter.fit(rows).predict(rows), expected + 1)
    assert adapter.report.averaged == is_mergeable
    assert adapter.members is adapter.members
    for weight in (*adapter.members.parameters(), *adapter.pipeline.parameters()):
        nn.init.zeros_(weight)
    torch.testing.assert_close(adapter.create_baseline().predict(rows), expected)
