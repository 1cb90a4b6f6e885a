import copy

import pytest
import torch
from torch import nn

from gazeadapt._data.batches import Inputs
from gazeadapt._torch.activations import SiteRunner
from gazeadapt._torch.moments import Affine
from gazeadapt._torch.sites import fold_affine, list_candidate_layers, recover_affine, trace_sites
from tests.helpers.models import Transformer, TwoInputs, make_images, make_rows, make_tokens

LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(4),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "instance norm": lambda: nn.InstanceNorm1d(4, affine=True),
    "tracked instance norm": lambda: nn.InstanceNorm1d(4, track_running_stats=True),
    "layer norm": lambda: nn.LayerNorm(4),
    "convolution": lambda: nn.Conv1d(4, 4, 1),
    "linear": lambda: nn.Linear(4, 6),
}


def create_runner(model, *args):
    return SiteRunner(model, trace_sites(model.eval(), list_candidate_layers(model), Inputs(args, {}), None), None)


@pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)
def test_folded_correction_equals_hooked_correction(build):
    x = torch.randn(5, 4, 4).double()
    runner, batches = create_runner(nn.Sequential(build()).double(), x), [Inputs((x,), {})]
    assert runner.sites["0"].is_foldable
    affine = Affine(0.5 + torch.rand(4).double(), torch.randn(4).double())
    folded = copy.deepcopy(runner.model)
    fold_affine(folded[0], affine)
    expected = runner.predict(batches, {"0": affine})[0]
    torch.testing.assert_close(create_runner(folded, x).predict(batches, {})[0], expected)
    assert not torch.allclose(runner.predict(batches, {})[0], expected)
    torch.testing.assert_close(vars(recover_affine(runner.model[0], folded[0])), vars(affine))


def test_moments_over_uneven_batches_equal_those_of_the_whole():
    x = 1000 + 2 * torch.randn(9, 4, 6)
    runner = create_runner(nn.Sequential(nn.BatchNorm1d(4)), x)
    moments = runner.measure(["0"], [Inputs((part,), {}) for part in x.split(7)], {})["0"]
    expected = torch.stack([x.mean((0, 2)), x.var((0, 2), correction=0)])
    torch.testing.assert_close(moments.pool().float(), expected, rtol=1e-4, atol=0)


def test_pass_ends_at_the_last_measured_site():
    x, calls = torch.randn(3, 4, 6), []
    runner = create_runner(nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4)), x)
    runner.model[1].register_forward_pre_hook(lambda *args: calls.append(args))
    assert list(runner.measure(["0"], [Inputs((x,), {})], {})) == ["0"]
    assert not calls


def test_depth_follows_the_data_flow():
    class Branches(nn.ModuleList):
        def forward(self, eye, face):
            stem = self[0](eye)
            return self[5](self[2](self[1](stem)) + self[3](stem) + self[4](face))

    x = torch.randn(3, 4, 6)
    sites = create_runner(Branches(nn.BatchNorm1d(4) for _ in range(6)), x, x.clone()).sites
    assert {name: site.depth for name, site in sites.items()} == {"0": 0, "1": 1, "2": 2, "3": 1, "4": 0, "5": 3}
    assert (sites["3"].roots, sites["5"].roots) == ({"0"}, {"0", "4"})


def test_side_inputs_and_tokens_have_no_sites():
    sites = create_runner(TwoInputs(), make_images(), make_rows()[:, :2]).sites
    assert {name: site.is_head for name, site in sites.items()} == {"eye.1": False, "eye.4": False, "head": True}
    assert not create_runner(Transformer(), make_tokens()).sites


def test_only_the_last_linear_layers_are_heads():
    class TwoHeads(nn.ModuleList):
        def forward(self, x):
            hidden = self[2](self[1](self[0](x)).mean(2))
            return torch.cat([self[3](hidden), self[4](hidden)], 1)

    model = TwoHeads([nn.BatchNorm1d(4), nn.BatchNorm1d(4), nn.Linear(4, 3), nn.Linear(3, 1), nn.Linear(3, 1)])
    sites = create_runner(model, torch.randn(3, 4, 6)).sites
    assert [name for name, site in sites.items() if site.is_head] == ["3", "4"]
    assert "2" not in sites


def test_layers_on_which_folding_is_inexact_are_not_foldable():
    from timm.layers import Conv2dSame, GroupNormAct, StdConv2d

    model = nn.Sequential(Conv2dSame(2, 2, 3), GroupNormAct(2, 1), StdConv2d(2, 2, 3, bias=True), nn.GroupNorm(1, 2))
    sites = create_runner(model, torch.randn(2, 2, 5, 5)).sites
    assert [name for name, site in sites.items() if site.is_foldable] == ["0", "3"]
