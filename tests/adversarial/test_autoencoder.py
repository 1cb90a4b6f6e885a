import json
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gazeadapt import CheckpointEnsemble, DomainAdversarialAE, SourceFreeAdapter, load_model, train_source
from gazeadapt._data.batches import Batch, Inputs
from gazeadapt._torch.options import RuntimeOptions
from gazeadapt._training import trainer
from gazeadapt._training.loader import LocalBatch
from gazeadapt.adversarial.losses import ImportanceWeights
from gazeadapt.adversarial.networks import Heads, ImageDecoder
from gazeadapt.adversarial.training import AutoencoderTask, Objective
from gazeadapt.datasets import cheap_camera, render_eyes
from gazeadapt.ensemble.supervised import Learner
from gazeadapt.errors import DivergenceError, FileFormatError
from gazeadapt.gaze import angular_error
from tests.helpers.models import (
    CASES,
    TwoInputs,
    build_cnn,
    build_mlp,
    copy_state,
    has_same_weights,
    make_checkpoints,
    make_images,
    make_rows,
)
from tests.helpers.state import snapshot_module, snapshot_rngs
from tests.helpers.training import interrupt_at

build_autoencoder = partial(DomainAdversarialAE, progress=False, device="cpu")
methods = pytest.mark.parametrize("method", ["auto", "paper"])


def make_labelled():
    return make_images(), make_rows()[:, :2]


def compute_plain_terms(domain_weight=0.2):
    model, source, target = build_mlp(), make_rows(), make_rows()[:5] + 1
    learner = Learner(model, RuntimeOptions(), None, None)
    task = AutoencoderTask(
        "test", learner, lambda inputs: inputs, "1", Heads(8, [4]), Objective(0.1, domain_weight), None, 1e-3
    )
    label = make_rows()[:, :2]
    terms = task.compute_terms(
        LocalBatch(Batch(Inputs((source,), {}), label), 21, 1), LocalBatch(Batch(Inputs((target,), {})), 5, 1)
    )
    return learner.model, task.heads, terms, (source, label, target)


def test_terms_match_the_papers_equations():
    model, heads, terms, (source, label, target) = compute_plain_terms()
    encode = model[:2]
    reconstruction = [(x - heads.decoder(encode(x))).abs().mean() for x in (source, target)]
    as_target = [heads.classifier(encode(x)).sigmoid() for x in (source, target)]
    torch.testing.assert_close(terms["label"], (model(source) - label).abs().mean())
    torch.testing.assert_close(terms["reconstruction"], 0.1 * sum(reconstruction) / 2)
    torch.testing.assert_close(terms["domain"], -((1 - as_target[0]).log().mean() + as_target[1].log().mean()) / 2)


@pytest.mark.parametrize(
    ("term", "reached"),
    [
        ("label", {"encoder", "head"}),
        ("reconstruction", {"encoder", "decoder"}),
        ("domain", {"encoder", "classifier"}),
        ("domain_accuracy", set()),
    ],
)
def test_each_loss_reaches_only_its_parts(term, reached):
    model, heads, terms, _ = compute_plain_terms()
    parts = {"encoder": model[0], "head": model[2], "decoder": heads.decoder, "classifier": heads.classifier}
    if terms[term].requires_grad:
        terms[term].backward()
    moved = {
        name for name, part in parts.items() if any(w.grad is not None and w.grad.any() for w in part.parameters())
    }
    assert moved == reached


@pytest.mark.parametrize("weight", [0, 0.2])
def test_domain_gradient_is_reversed_at_the_encoder_only(weight):
    model, heads, terms, (source, _, target) = compute_plain_terms(weight)
    weights = [model[0].weight, heads.classifier[0].weight]
    logits = [heads.classifier(model[:2](x)) for x in (source, target)]
    plain = (nn.functional.softplus(logits[0]).mean() + nn.functional.softplus(-logits[1]).mean()) / 2
    encoder, classifier = torch.autograd.grad(plain, weights)
    torch.testing.assert_close(torch.autograd.grad(terms["domain"], weights), (-weight * encoder, classifier))


def test_matched_source_samples_have_the_targets_labels():
    source, target = torch.randn(500, 2), 0.4 * torch.randn(300, 2) + torch.tensor([0.8, 0])
    fresh = torch.randn(5000, 2)
    weights = ImportanceWeights(source, target)(fresh)
    mean = weights @ fresh / weights.sum()
    assert weights.mean() == pytest.approx(1, abs=0.25)
    assert mean.tolist() == pytest.approx([0.8, 0], abs=0.1)
    assert (weights @ (fresh - mean) ** 2 / weights.sum()).sqrt().tolist() == pytest.approx([0.4, 0.4], abs=0.1)
    assert ImportanceWeights(source, target + 1000)(fresh).isfinite().all()


@pytest.mark.parametrize(("size", "millions"), [("small", 6.2), ("medium", 9.2), ("large", 13.4)])
def test_sizes_match_the_paper(size, millions):
    model = load_model(f"autoencoder-{size}", pretrained=False)
    assert sum(weight.numel() for weight in model.parameters()) / 1e6 == pytest.approx(millions, rel=0.02)


def test_reference_network_reads_only_the_gaze_part_and_reloads(tmp_path):
    eyes, gaze = render_eyes(6)
    with pytest.raises(ValueError, match="Train it first"):
        (dae := build_autoencoder(load_model("autoencoder-small", pretrained=False))).fit(eyes, source=(eyes, gaze))
    dae.pretrain((eyes, gaze), steps=2).save_pretrained(tmp_path)
    latents, head = dae.latents(eyes).requires_grad_(), dae.model.network.classifier
    head.gaze(head.gaze_part(latents)).sum().backward()
    assert latents.grad.any(0).tolist() == [True] * 32 + [False] * 96
    assert torch.equal(DomainAdversarialAE.from_pretrained(tmp_path, device="cpu").predict(eyes), dae.predict(eyes))


@pytest.mark.parametrize("shape", [(3, 224, 224), (1, 36, 60), (3, 5, 131), (4, 1, 1)])
def test_image_decoder_fits_any_size(shape):
    features = torch.rand(2, 16)
    for layer in ImageDecoder(16, *shape):
        before, features = features.shape, layer(features)
        assert not isinstance(layer, nn.ConvTranspose2d) or features.shape[2:] == (2 * before[2], 2 * before[3])
    assert Heads(16, shape).reconstruct(torch.rand(2, 16), torch.rand(2, *shape)).shape == (2, *shape)


def find_feature_layer(model):
    """The layer that runs before the last linear one."""
    leaves = [name for name, layer in model.named_modules() if not list(layer.children())]
    return {"Recurrent": "lstm", "Transformer": "encoder", "BertForSequenceClassification": "bert"}.get(
        type(model).__name__, leaves[-2]
    )


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_any_model_adapts_and_reloads(case, device, tmp_path):
    model, source, target = case.build(), case.batch(), case.batch()
    shape = CheckpointEnsemble(model, **case.options).predict(source).shape[1:]

    def make_label(batch):
        first = next(iter(batch.values())) if isinstance(batch, dict) else batch[0] if type(batch) is tuple else batch
        return torch.rand(len(first), *shape)

    before = snapshot_module(model), snapshot_rngs()
    dae = build_autoencoder(model, find_feature_layer(model), device=device, **case.options)
    dae.pretrain(source, 1, batch_size=10, label_fn=make_label).fit(
        target, source=source, epochs=1, batch_size=10, label_fn=make_label
    )
    assert (snapshot_module(model), snapshot_rngs()) == before
    assert type(dae.model) is type(model)
    assert not any(layer.training or layer._forward_hooks for layer in dae.model.modules())
    assert not has_same_weights(dae.model, model)
    for ours, theirs in zip(dae.model.parameters(), model.parameters(), strict=True):
        assert ours.dtype == theirs.dtype
        assert theirs.requires_grad or torch.equal(ours.cpu(), theirs)

    dae.save_pretrained(tmp_path)
    loaded = DomainAdversarialAE.from_pretrained(tmp_path, case.build, device=device, **case.options)
    assert torch.equal(loaded.predict(target), dae.predict(target))
    assert loaded.domain_accuracy(target, source) == dae.domain_accuracy(target, source)
    assert (loaded.history, loaded.report) == (dae.history, dae.report)
    assert torch.equal(SourceFreeAdapter(dae.model, device=device, **case.options).predict(target), dae.predict(target))


@methods
def test_target_labels_are_never_read(method):
    source, target = make_labelled(), make_images()
    runs = [
        build_autoencoder(build_cnn, "7", method=method).fit(data, source=source, epochs=2)
        for data in (target, (target, torch.full((21,), math.nan)))
    ]
    assert has_same_weights(runs[0].model, runs[1].model)


class ReadsMapping(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 6)

    def forward(self, batch):
        return self.head(self.body(batch["x"]))


def test_whole_mapping_model_gets_no_labels():
    x, joints, target = make_rows(), torch.rand(21, 6), make_rows() + 1
    first, *others = (
        build_autoencoder(ReadsMapping, "body").fit(
            data, source={"x": x, "j": joints}, steps=3, label_fn=lambda b: 2 * b["j"]
        )
        for data in ({"x": target}, {"j": joints, "x": target}, {"x": target.double().numpy(), "j": -joints})
    )
    assert all(has_same_weights(first.model, other.model) for other in others)
    assert first.reconstruct({"x": x, "j": joints}).shape == x.shape


def test_domains_may_differ_in_form_and_a_generator_repeats():
    (x, y), target = make_labelled(), make_images()
    expected = build_autoencoder(build_cnn, "7").fit([target], source=(x, y), steps=3)
    assert has_same_weights(
        build_autoencoder(build_cnn, "7").fit(iter([target]), source={"input": x, "y": y}, steps=3).model,
        expected.model,
    )


def test_average_keeps_infinite_buffers_and_is_validated():
    model, (x, y) = build_mlp(), (make_rows(), make_rows()[:, :2])
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    dae = build_autoencoder(model, "1").fit(x + 1, source=(x, y), steps=6, validation=(x, y))
    assert dae.model.mask.tolist() == [0, -math.inf]
    assert dae.history[-1]["validation"] == pytest.approx((dae.predict(x) - y).abs().mean().item())


@pytest.mark.parametrize(
    ("layer", "shape", "positions"),
    [(nn.LayerNorm(6), (5, 5, 6), (1, 2)), (nn.Conv2d(6, 6, 1), (6, 6, 6), (2, 3)), (nn.Conv1d(2, 6, 1), (2, 1500), 2)],
    ids=["channels last", "channels first", "long sequence"],
)
def test_feature_map_is_averaged_over_positions(layer, shape, positions):
    model, x = nn.Sequential(layer, nn.ReLU(), nn.Flatten()), torch.randn(3, *shape)
    torch.testing.assert_close(build_autoencoder(model, "1").latents(x), model[:2](x).mean(positions))


def test_each_step_has_both_domains_whatever_their_lengths():
    model, seen = build_mlp(), []
    model.register_forward_pre_hook(lambda layer, args: seen.append(args[0][:, 0] > 50) if layer.training else None)
    many = DataLoader(TensorDataset(torch.randn(80, 4), torch.randn(80, 2)), 8)
    build_autoencoder(model, "1", method="paper").fit([make_rows()[:3] + 100], source=many, epochs=2)
    assert [(int((~is_target).sum()), int(is_target.sum())) for is_target in seen] == [(8, 3)] * 20


def test_paper_lr_decays_linearly_through_pretrain_and_fit(monkeypatch):
    rates, real, source = [], torch.optim.Adam.step, (make_rows(), make_rows()[:, :2])
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: rates.append(self.param_groups[0]["lr"]) or real(self))
    build_autoencoder(build_mlp, "1", method="paper").pretrain(source, steps=3).fit(make_rows(), source=source, steps=3)
    assert rates == pytest.approx([1e-3, 7e-4, 4e-4, 1e-4, 7e-5, 4e-5])


def test_report_measures_the_source_error_of_merged_checkpoints():
    checkpoints, (x, y) = make_checkpoints(build_mlp()), (make_rows(), make_rows()[:, :2])
    dae = build_autoencoder(checkpoints, "1").fit(x + 1, source=(x, y), steps=6)
    errors = [(model(x) - y).abs().mean().item() for model in (CheckpointEnsemble(checkpoints).merge(), dae.model)]
    assert list(dae.report.figures.values()) == pytest.approx([*errors, dae.history[-1]["domain_accuracy"]])
    assert (dae.report.status, dae.report.reason, dae.report.samples) == ("adapted", "adversarial_training", 21)


@methods
def test_diverging_fit_raises_and_keeps_the_weights(method):
    model, x = build_mlp(), make_rows()
    dae = build_autoencoder(model, "1", method=method)
    with pytest.raises(DivergenceError, match="error on the source rose"):
        dae.fit(x + 1, source=(x, model(x).detach() + 0.01), steps=4, lr=10)
    assert has_same_weights(dae.model, model)


@methods
@pytest.mark.parametrize("mixed", [False, True])
def test_resumed_fit_equals_an_uninterrupted_one(method, mixed, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "MIXED_PRECISION_DEVICES", ("cpu",))
    source, target, options = (
        make_labelled(),
        make_images()[:13],
        {"steps": 8, "batch_size": 8, "mixed_precision": mixed},
    )
    uninterrupted, dae = (
        build_autoencoder(build_cnn, "7", method=method).fit(target, source=source, **options),
        build_autoencoder(build_cnn, "7", method=method),
    )
    untouched = copy_state(dae.model)
    for step in (2, 7):
        interrupt_at(step, monkeypatch)
        with pytest.raises(KeyboardInterrupt):
            dae.fit(target, source=source, folder=tmp_path, **options)
        assert has_same_weights(dae.model, untouched)
    with pytest.raises(FileFormatError, match="other target inputs"):
        dae.fit(target.flip(1), source=source, folder=tmp_path, **options)
    dae.fit(target, source=source, folder=tmp_path, **options)
    assert has_same_weights(dae.model, uninterrupted.model)
    assert torch.equal(dae.reconstruct(target), uninterrupted.reconstruct(target))


def test_camera_that_the_model_tolerates_changes_no_weight():
    images, model = torch.rand(64, 3, 8, 8), nn.Sequential(nn.InstanceNorm2d(3), nn.Flatten(), nn.Linear(192, 2))
    dae = build_autoencoder(model, "1")
    dae.fit(torch.rand(64, 3, 8, 8) / 4, source=(images, dae.predict(images) + 0.2), steps=2)
    assert dae.report.status == "no_shift"
    assert has_same_weights(dae.model, model)


def test_translated_fit_trains_on_source_rows_alone_with_dropout():
    images, passes = torch.rand(64, 3, 8, 8), []
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.Dropout(), nn.Linear(8, 2)).eval()
    labels = model(images).detach()
    model[2].register_forward_hook(lambda layer, _, output: passes.append(len(output)) if layer.training else None)
    build_autoencoder(model, "1").fit(torch.rand(9, 3, 8, 8) / 4, source=(images, labels), steps=3, batch_size=16)
    assert passes == [16, 16, 16]


def test_translated_fit_resumes_exactly(tmp_path, monkeypatch):
    images, target = torch.rand(64, 3, 8, 8), torch.rand(9, 3, 8, 8) / 4
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.Linear(8, 2))
    labels = model(images).detach()
    fit = partial(DomainAdversarialAE.fit, target=target, source=(images, labels), steps=4)
    expected = fit(build_autoencoder(model, "1"))
    assert expected.report.changed
    assert "anchor" not in expected.history[-1]
    interrupt_at(3, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        fit(build_autoencoder(model, "1"), folder=tmp_path)
    assert has_same_weights(fit(build_autoencoder(model, "1"), folder=tmp_path).model, expected.model)


@pytest.mark.parametrize("term", ["reconstruction", "domain"])
@pytest.mark.parametrize(("weight", "is_reached"), [(None, False), (0.1, True)])
def test_loss_of_a_head_reaches_the_default_encoder_only_on_request(term, weight, is_reached):
    fit = partial(DomainAdversarialAE.fit, target=make_rows() + 1, source=(make_rows(), make_rows()[:, :2]), steps=3)
    runs = [fit(build_autoencoder(build_mlp, "1"), **{f"{term}_weight": value}) for value in (weight, 0)]
    assert term in runs[0].history[-1]
    assert has_same_weights(runs[0].model, runs[1].model) != is_reached


def test_default_is_invariant_to_units():
    x, y, target = make_rows().double(), make_rows()[:, :2], make_rows().double() + 1
    plain = build_autoencoder(lambda: build_mlp().double(), "1").fit(target, source=(x, y), steps=20)
    scaled = build_autoencoder(lambda: build_mlp().double(), "1", output_fn=lambda out: 1000 * out).fit(
        target, source=(x, 1000 * y), steps=20
    )
    torch.testing.assert_close(scaled.predict(target) / 1000, plain.predict(target), atol=1e-4, rtol=0)


@pytest.fixture(scope="module", params=range(3))
def eye_model(request):
    def build_network():
        model = nn.Sequential()
        for before, after in [(3, 8), (8, 16), (16, 16)]:
            model.extend([nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()])
        return model.extend([nn.Flatten(), nn.Linear(240, 32), nn.ReLU(), nn.Linear(32, 2)])

    source, options = render_eyes(1000), {"seed": request.param, "progress": False}
    return train_source(build_network, source, steps=400, keep=3, lr=3e-3, batch_size=32, **options), source


def test_default_corrects_a_camera_and_learns_to_reconstruct(eye_model):
    (ensemble, source), (eyes, gaze) = eye_model, render_eyes(300, seed=1)
    dae, webcam = build_autoencoder(ensemble, "9"), cheap_camera(eyes)
    before = angular_error(dae.predict(webcam), gaze).mean()
    dae.fit(webcam, source=source, steps=150)
    assert angular_error(dae.predict(webcam), gaze).mean() < 0.6 * before
    assert (dae.reconstruct(webcam) - webcam).abs().mean() < 0.9 * (webcam - webcam.mean()).abs().mean()


def test_default_keeps_a_narrow_label_range_and_a_diverging_fit_raises(eye_model):
    (ensemble, source), (eyes, gaze) = eye_model, render_eyes(1000, seed=1)
    eyes, gaze = (tensor[(gaze > 0.05).all(1)] for tensor in (eyes, gaze))
    auto, paper = (build_autoencoder(ensemble, "9", method=method) for method in ("auto", "paper"))
    expected = paper.predict(eyes)
    assert torch.equal(auto.fit(eyes, source=source, steps=10, domain_weight=1).predict(eyes), expected)
    assert (auto.report.status, auto.report.reason) == ("no_shift", "no_sensor_shift")
    assert 0 <= auto.domain_accuracy(eyes, source) <= 1
    with pytest.raises(DivergenceError):  # near lr=1e-3, rounding decides whether a run diverges
        paper.fit(eyes, source=source, lr=1.0, steps=20, domain_weight=1)
    assert torch.equal(paper.predict(eyes), expected)


def test_classifier_separates_the_domains_at_zero_domain_weight():
    x, target = torch.randn(200, 4), torch.randn(200, 4) + torch.tensor([0, 0, 3, 3])
    dae = build_autoencoder(build_mlp, "1", method="paper").fit(
        target, source=(x, x[:, :2]), steps=150, domain_weight=0
    )
    assert dae.domain_accuracy(target, x) > 0.85
    assert dae.history[-1]["domain_accuracy"] > 0.85


INVALID_CALLS = {
    r"Did you mean one of \['eye.7'.*'head'\]": lambda: build_autoencoder(TwoInputs(), "eye7"),
    "got None.*Its layers are": lambda: build_autoencoder(build_mlp()),
    "'tiny'": lambda: build_autoencoder("tiny"),
    "method must be": lambda: build_autoencoder(build_mlp(), "1", method="dann"),
    "domain_weight must be": lambda: build_autoencoder(build_mlp(), "1").fit(
        make_rows(), source=(make_rows(), make_rows()), domain_weight=-1
    ),
    "decoder has not been trained": lambda: (
        build_autoencoder(build_cnn, "7")
        .pretrain(make_labelled(), 1, reconstruction_weight=0)
        .reconstruct(make_images())
    ),
    "classifier has not been": lambda: (
        build_autoencoder(build_cnn, "7").pretrain(make_labelled(), 1).domain_accuracy(make_images(), make_images())
    ),
    "Resize or pad them": lambda: build_autoencoder(build_cnn(), "7").fit(
        torch.rand(9, 3, 9, 9), source=make_labelled()
    ),
    "Expected one label": lambda: build_autoencoder(build_cnn(), "7").fit(make_labelled(), source=make_images()),
    "data is empty": lambda: build_autoencoder(build_cnn(), "7").fit([], source=make_labelled()),
    "labels contain NaN": lambda: build_autoencoder(build_cnn(), "7").pretrain(
        (make_images(), make_rows()[:, :2] * math.nan)
    ),
    "contain NaN": lambda: build_autoencoder(build_cnn(), "7").fit(make_images() * math.nan, source=make_labelled()),
    "did not run": lambda: build_autoencoder(
        nn.Sequential(nn.TransformerEncoderLayer(4, 1)), "0.self_attn.out_proj"
    ).latents(make_rows()),
}


@pytest.mark.parametrize(("message", "call"), INVALID_CALLS.items(), ids=list(INVALID_CALLS))
def test_invalid_call_raises(message, call):
    with pytest.raises(ValueError, match=message):
        call()


def test_oversized_decoder_config_raises(tmp_path):
    build_autoencoder(build_cnn, "7").pretrain(make_labelled(), 1).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"heads": {"latent": 10**11, "shape": [10**6]}}))
    with pytest.raises(ValueError, match="corrupt"):
        DomainAdversarialAE.from_pretrained(tmp_path, build_cnn)
