"""The papers' recipes, on miniatures and with tiny networks and only some of the rows."""

import json
import re
import shutil
from contextlib import redirect_stdout
from io import StringIO
from itertools import product

import h5py
import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.recipes import autoencoder, screen, unrega
from benchmarks.recipes.work import read_angles
from gazeadapt import DomainAdversarialAE, GazeKeepingEnhancer, SourceFreeAdapter, load_model, train_source
from gazeadapt._training import loader, trainer
from gazeadapt.datasets import read
from gazeadapt.models.table import TABLE, Entry
from tests.helpers import dataset_fixtures

SIDE = 32
SHRUNK = ["--size", SIDE, "--steps", 2, "--trials", 2, "--no-pretrained", "--workers", 0]


def build_tiny_network(outputs):
    network = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
    network.classifier = nn.Sequential()
    network.classifier.latent, network.classifier.gaze = nn.Linear(64, 8), nn.Linear(8, outputs)
    return network


def build_small_enhancer(*arguments, **options):
    network = nn.Conv2d(3, 3, 1, bias=False)
    nn.init.constant_(network.weight, 0.2)
    return GazeKeepingEnhancer(*arguments, **options | {"network": network, "discriminator": None})


@pytest.fixture(scope="module", autouse=True)
def tiny_networks():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("resnet18", "autoencoder-small"):
            patch.setitem(TABLE, name, Entry(build_tiny_network))
        patch.setattr(unrega, "GazeKeepingEnhancer", build_small_enhancer)
        patch.setattr(unrega, "ROWS", [row for row in unrega.ROWS if row.name != "Auto"])
        patch.setattr(autoencoder, "TABLE_I", {("small", 0.1): autoencoder.TABLE_I["small", 0.1]})
        for target, rows in autoencoder.ADAPTED.items():
            patch.setitem(autoencoder.ADAPTED, target, {("small", 0.2): rows["small", 0.2]})
        yield


def run(recipe, work, *arguments, **data):
    """The printed tables, each as a list of rows of cells."""
    flags = [part for name, path in data.items() for part in (f"--{name.replace('_', '-')}", path)]
    with redirect_stdout(StringIO()) as printed:
        recipe.main([str(part) for part in (work, *SHRUNK, *flags, *arguments)])
    tables = printed.getvalue().split("## ")[1:]
    return [[row.split(" | ") for row in re.findall(r"^\| (?!---)(.*) \|$", table, re.MULTILINE)] for table in tables]


def read_errors(work):
    return {file.stem: json.loads(file.read_bytes())["errors"] for file in work.glob("*/figures/*.json")}


def read_states(work):
    return {file.relative_to(work): file.read_bytes() for file in work.rglob("*.state")}


@torch.no_grad()
def compute_degrees(model, reader):
    images, gaze = (torch.stack([sample[key] for sample in reader]) for key in ("image", "gaze"))
    predicted, true = (dataset_fixtures.to_direction(angles.double().numpy()) for angles in (model(images), gaze))
    return np.degrees(np.arccos((predicted * true).sum(1))).mean()


@pytest.fixture(scope="module")
def source_free(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unrega")
    data = {
        "gaze360": dataset_fixtures.write_gaze360(directory / "source").path,
        "mpiifacegaze": dataset_fixtures.write_mpiifacegaze_normalised(
            directory / "target", images=55, size=SIDE, seed=1
        ).path,
        "ffhq": dataset_fixtures.write_image_directory(directory / "faces", seed=2).path,
    }
    [table] = run(unrega, directory / "work", "--no-vgg19", **data)
    return directory / "work", data, table


def test_unrega_table_matches_the_library(source_free):
    work, data, table = source_free
    source = torch.utils.data.DataLoader(read(data["gaze360"], split="train", size=SIDE), 128, shuffle=True)
    target, faces = read(data["mpiifacegaze"]), read(data["ffhq"], size=SIDE)
    plain = train_source(load_model("resnet18", pretrained=False), source, steps=2)
    enhancer = build_small_enhancer(plain[-1], perceptual=None).pretrain(faces, steps=2)
    enhancer.fit(source.dataset, high_quality=faces, steps=2)
    enhanced = train_source(plain[-1], source, enhancer=enhancer, steps=2)

    def run_trials(ensemble, method, preprocessor=None):
        adapters = (SourceFreeAdapter(ensemble, method, preprocessor, seed=seed, steps=2) for seed in (0, 1))
        return [compute_degrees(adapter.fit(target).predict, target) for adapter in adapters]

    expected = {
        "Baseline": ([compute_degrees(plain[-1], target)], " (paper: 7.23)"),
        "ModelAvg": ([compute_degrees(plain.merge(), target)], " (paper: 6.90)"),
        "UnReGA without enhancer": (run_trials(plain, "unrega"), " (paper: 5.58)"),
        "Auto without enhancer": (run_trials(plain, "auto"), ""),
        "EnhanceFace": ([compute_degrees(nn.Sequential(enhancer, enhanced.merge()), target)], " (paper: 6.52)"),
        "UnReGA": (run_trials(enhanced, "unrega", enhancer), " (paper: 5.42)"),
    }
    assert table[0] == ["Method", "Gaze360 to MPIIFaceGaze"]
    saved = {name.split(", ")[1]: errors for name, errors in read_errors(work).items()}
    for row, (name, (errors, published)) in zip(table[1:], expected.items(), strict=True):
        spread = f" ± {np.std(errors, ddof=1):.2f}" if errors[1:] else ""
        assert row == [name, f"{np.mean(errors):.2f}{spread}{published}"]
        assert saved[name] == pytest.approx(errors, abs=2e-5)
    assert saved["UnReGA"][0] != saved["UnReGA"][1]


def test_target_labels_do_not_affect_unrega(source_free, tmp_path, monkeypatch):
    """Other labels in the files, and the true ones put back for scoring alone, must give the same figures."""
    work, data, _ = source_free
    relabelled = shutil.copytree(data["mpiifacegaze"], tmp_path / "target")
    for path in relabelled.iterdir():
        with h5py.File(path, "r+") as file:
            file["Data/label"][:, :2] = 1
    true, loader = read(data["mpiifacegaze"]), unrega.Workspace.create_loader
    monkeypatch.setattr(
        unrega.Workspace,
        "create_loader",
        lambda self, arguments, *size, **order: loader(self, arguments if order else true, *size, **order),
    )
    run(unrega, tmp_path / "work", gaze360=data["gaze360"], mpiifacegaze=relabelled)
    again = read_errors(tmp_path / "work")
    assert len(again) == 4
    assert again.items() <= read_errors(work).items()


def test_rerun_measures_only_what_is_missing_and_trains_nothing(source_free, tmp_path, monkeypatch):
    finished, data, table = source_free
    work = shutil.copytree(finished, tmp_path / "work")
    (work / "unrega/figures/gaze360 to mpiifacegaze, EnhanceFace.json").unlink()
    monkeypatch.setattr(trainer.Trainer, "_take_step", lambda *_: pytest.fail("a training step was taken"))
    monkeypatch.setattr(unrega, "SourceFreeAdapter", None)
    assert run(unrega, work, "--no-vgg19", **data) == [table]
    assert read_errors(work) == read_errors(finished)
    with pytest.raises(ValueError, match="with --steps 2, --pretrain-steps 2, and this one has --steps 3, --pre"):
        run(unrega, work, "--no-vgg19", "--steps", 3, **data)


def test_gazecapture_is_its_test_split(tmp_path):
    prepared, raw = (
        dataset_fixtures.write_faze(tmp_path / "sted", people=3).path,
        dataset_fixtures.write_gazecapture(tmp_path / "raw").path,
    )
    info = raw / "00001/info.json"
    info.write_text(info.read_text().replace("test", "train"))
    assert set(unrega.read_gazecapture(prepared, raw, SIDE).people) == {"00002"}
    with pytest.raises(ValueError, match="ST-ED's file first"):
        unrega.read_gazecapture(raw, prepared, SIDE)
    with pytest.raises(ValueError, match="nobody from the test split"):
        unrega.read_gazecapture(dataset_fixtures.write_faze(tmp_path / "other", people=1).path, raw, SIDE)


@pytest.mark.parametrize(
    ("write", "size", "problem"),
    [
        (dataset_fixtures.write_faze, (16, 64), "gives eyes"),
        (dataset_fixtures.write_mpiigaze, None, "gives eyes"),
        (dataset_fixtures.write_image_directory, SIDE, "without gaze angles"),
    ],
)
def test_data_other_than_labelled_faces_raises(tmp_path, write, size, problem):
    with pytest.raises(ValueError, match=problem):
        read_angles(write(tmp_path, size=size).path, SIDE)


def test_enhancer_options_are_never_ignored(capsys):
    arguments = ["work", "--gaze360", "source", "--eyediap", "target"]
    for flags, steps in [([], 1_400_000), (["--steps", "5"], 5), (["--steps", "5", "--pretrain-steps", "7"], 7)]:
        assert unrega.parse_arguments([*arguments, "--ffhq", "faces", *flags]).pretrain_steps == steps
    with pytest.raises(SystemExit):
        unrega.parse_arguments([*arguments, "--enhancer", "compact"])
    assert "need --ffhq" in capsys.readouterr().err


@pytest.fixture(scope="module")
def adversarial(tmp_path_factory):
    """Also the samples that any training step read, as (person, name)."""
    directory = tmp_path_factory.mktemp("autoencoder")
    data = {
        "eth_xgaze": dataset_fixtures.write_eth_xgaze(directory / "source", people=10, images=2).path,
        "gaze360": dataset_fixtures.write_gaze360(directory / "gaze360", seed=1).path,
        "rt_gene": dataset_fixtures.write_rt_gene(directory / "rt-gene", people=5, images=2, seed=2).path,
        "columbia": dataset_fixtures.write_columbia(directory / "columbia", seed=3).path,
        "rgbdgaze": dataset_fixtures.write_rgbdgaze(directory / "phones", people=1, images=155, size=16, seed=4).path,
    }
    seen, fetch = set(), loader._read_items

    def record_call(*arguments):
        batch = fetch(*arguments)
        seen.update(zip(batch["person"], batch["name"], strict=True))
        return batch

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loader, "_read_items", record_call)
        tables = run(autoencoder, directory / "work", "--models", "small", **data)
    return directory / "work", data, tables, seen


def test_scored_people_are_held_out_and_tables_match_the_library(adversarial):
    work, data, (before, _, adapted, _), seen = adversarial
    source, lab = read(data["eth_xgaze"], split="train", size=SIDE), read(data["rt_gene"], size=SIDE)
    people, names = map(set, zip(*seen, strict=True))
    held_out, tested = set(source.people) - people, read(data["gaze360"], split="test", size=SIDE)
    assert len(held_out) == 2
    assert set(lab.people) - people == {"s003", "s004"}
    assert not names & {sample["name"] for sample in tested}
    assert len(names) == 8 * 2 + 3 * 2 + 2 * len(tested)  # which leaves no room for Columbia or RGBDGaze

    scored = [source.select(held_out), tested, lab.select(["s003", "s004"]), read(data["columbia"], size=SIDE)]

    def format_cells(model, published):
        pairs = zip(scored[-len(published) :], published, strict=True)
        return [f"{compute_degrees(model.model, reader):.2f} (paper: {figure:.2f})" for reader, figure in pairs]

    training = source.select(set(source.people) - held_out)
    model = DomainAdversarialAE(load_model("autoencoder-small", pretrained=False), method="paper")
    assert ["small", "0.1", *format_cells(model.pretrain(training, steps=2), [4.95, 31.06, 17.48, 5.79])] in before
    model.fit(lab.select(["s001", "s002", "s005"]), source=training, steps=2, domain_weight=0.2)
    assert ["small", "paper", "0.2", *format_cells(model, [30.78, 13.02, 6.92])] in adapted
    saved = read_errors(work)["small to rt_gene, paper, domain 0.2, on rt_gene"]
    assert saved == pytest.approx([compute_degrees(model.model, scored[2])], abs=2e-5)


def test_target_labels_do_not_affect_the_autoencoder(adversarial, tmp_path):
    finished, data, *_ = adversarial
    relabelled = shutil.copytree(data["rt_gene"], tmp_path / "rt-gene")
    for file in relabelled.glob("*/label_combined.txt"):
        file.write_text(re.sub(r"\[.*\]", "[1, 1], [1, 1]", file.read_text()))
    work = shutil.copytree(finished, tmp_path / "work", ignore=shutil.ignore_patterns("*rt_gene*", "settings.json"))
    run(autoencoder, work, "--models", "small", eth_xgaze=data["eth_xgaze"], rt_gene=relabelled)
    assert read_states(work) == read_states(finished)
    assert read_errors(work)[name := "small to rt_gene, auto, domain 0.1, on rt_gene"] != read_errors(finished)[name]


def test_rerun_with_more_people_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(autoencoder, "TABLE_I", {})
    source = dataset_fixtures.write_eth_xgaze(tmp_path / "source", people=3, images=2).path
    run(autoencoder, tmp_path / "work", "--models", "small", eth_xgaze=source)
    dataset_fixtures.write_eth_xgaze(source, people=5, images=2)
    with pytest.raises(ValueError, match="on 4 images of 'eth_xgaze, training', and there are now 8"):
        run(autoencoder, tmp_path / "work", "--models", "small", eth_xgaze=source)


def test_screen_table_is_least_squares_on_the_saved_models_gaze(adversarial):
    work, data, (*_, table), _ = adversarial
    phones = read(data["rgbdgaze"], size=SIDE)
    gaze = DomainAdversarialAE.from_pretrained(work / "autoencoder/small-reconstruction-0.1").predict(phones)
    point, size = (torch.stack([sample[key] for sample in phones]).double() for key in ("point", "face_size"))

    def with_numpy(gaze, point, _):  # the miniature's faces have one size
        weights = np.linalg.lstsq(np.c_[gaze, np.ones(len(gaze))], point.numpy())[0]
        return lambda gaze, _: torch.tensor(np.c_[gaze, np.ones(len(gaze))] @ weights)

    figure = screen.measure_screen_error([screen.Person(gaze.double(), point, size)], with_numpy, 3, 2)
    assert table[2][:2] == ["3", f"{figure} (paper: 3.1)"]


def test_calibration_sees_the_corners_and_centre_and_is_scored_elsewhere():
    reference_points = [*product((-3.0, 3.0), (-12.0, 0.0)), (0.0, -6.0)]
    calibration_points = []

    def make_person(frames, miss):
        """The map is exact at the marks, and off by `miss` cm in the other frames."""
        point = torch.tensor(reference_points * screen.NEAREST + [(1.0, -3.0)] * frames).double()
        size = torch.rand(len(point)).double()
        gaze = point / 10 + size[:, None]
        gaze[-frames:, 0] += miss / 10
        return screen.Person(gaze, point, size)

    def record_call(gaze, point, size):
        calibration_points.append(sorted(map(tuple, point.tolist())))
        return screen.fit_least_squares(gaze, point, size)

    people = [make_person(1, 1), make_person(50, 4)]
    assert screen.measure_screen_error(people, record_call, 3, 2).errors == pytest.approx([2.5, 2.5])
    assert calibration_points == [sorted(reference_points * 3)] * 4
    assert screen.measure_screen_error(people, screen.fit_calibration, 3, 1).errors == pytest.approx([2.5], abs=0.05)
