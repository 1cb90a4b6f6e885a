"""The saved format: round trips, replacement, concurrency, corruption and earlier formats."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from gazeadapt import CheckpointEnsemble, GazeKeepingEnhancer, Preprocessing, SourceFreeAdapter, export, profile_source
from gazeadapt.errors import OutputExistsError
from gazeadapt.hub import store
from gazeadapt.hub.card import render_model_card
from tests.helpers.models import build_cnn, build_mlp, has_same_weights, make_checkpoints, make_images, make_rows


def fit_adapter(**options):
    return SourceFreeAdapter(
        make_checkpoints(build_mlp()), "unrega-released", **{"steps": 2, "progress": False} | options
    ).fit(make_rows())


def load_adapter(directory, model=build_mlp, **options):
    return SourceFreeAdapter.from_pretrained(directory, model, progress=False, **options)


def edit_config(directory, **changes):
    config = json.loads((directory / "config.json").read_text()) | changes
    (directory / "config.json").write_text(
        json.dumps({key: value for key, value in config.items() if value is not ...})
    )


@pytest.fixture
def saved_directory(tmp_path):
    fit_adapter().save_pretrained(tmp_path)
    return tmp_path


def test_loaded_adapter_keeps_report_and_refits_from_source(tmp_path):
    adapter, other = fit_adapter(seed=np.int64(3), lr=np.float32(1e-3), samples=np.int64(9)), make_rows()
    adapter.save_pretrained(tmp_path)
    loaded = load_adapter(tmp_path)
    assert loaded.report == adapter.report
    torch.testing.assert_close(loaded.fit(other).model.state_dict(), adapter.fit(other).model.state_dict())


def test_modified_model_is_saved(tmp_path):
    adapter = fit_adapter()
    nn.init.constant_(adapter.model[2].bias, 7)
    adapter.save_pretrained(tmp_path)
    assert has_same_weights(load_adapter(tmp_path).model, adapter.model)


def test_custom_enhancer_is_saved_and_required(tmp_path):
    data = make_images()
    adapter = SourceFreeAdapter(make_checkpoints(build_cnn()), enhancer=nn.Conv2d(3, 3, 1), progress=False)
    adapter.save_pretrained(tmp_path)
    assert torch.equal(
        load_adapter(tmp_path, build_cnn, enhancer=nn.Conv2d(3, 3, 1)).predict(data), adapter.predict(data)
    )
    with pytest.raises(ValueError, match=r"enhancer=\.\.\."):
        load_adapter(tmp_path, build_cnn)
    with pytest.raises(ValueError, match="saved enhancer does not fit"):
        load_adapter(tmp_path, build_cnn, enhancer=nn.Conv2d(3, 3, 3))


@pytest.mark.parametrize("omitted", ["model", "input_fn", "output_fn"])
def test_omitted_argument_raises(omitted, tmp_path):
    functions = {"input_fn": torch.abs, "output_fn": torch.tanh}
    fit_adapter(**functions).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"saved with {omitted}"):
        load_adapter(tmp_path, **functions | {omitted: None})


def list_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.suffix != ".lock"}


def test_only_config_weights_and_card_are_written(saved_directory):
    config = json.loads((saved_directory / "config.json").read_text())
    assert set(list_files(saved_directory)) == {"config.json", "README.md", config["weights"]}
    assert len({(saved_directory / name).stat().st_mode for name in list_files(saved_directory)}) == 1
    assert (config["format_version"], config["class"], config["settings"]["steps"]) == (3, "SourceFreeAdapter", 2)
    names = {name.split(".", 2)[2] for name in store.load_file(saved_directory / config["weights"])}
    assert names == set(build_mlp().state_dict())


def test_saving_again_replaces_own_model(tmp_path):
    adapter, rows = fit_adapter(), make_rows()
    adapter.save_pretrained(tmp_path)
    adapter.fit(rows).save_pretrained(tmp_path)
    calibrated = load_adapter(tmp_path).calibrate((rows, adapter.predict(rows) + 1))
    calibrated.save_pretrained(tmp_path)
    assert len(list_files(tmp_path)) == 3
    assert torch.equal(load_adapter(tmp_path).predict(rows), calibrated.predict(rows))


def test_other_model_of_same_architecture_is_kept(tmp_path, caplog):
    first, second = fit_adapter(), fit_adapter()
    first.save_pretrained(tmp_path)
    second.save_pretrained(tmp_path)
    [backup] = tmp_path.glob("config-*.json")
    assert str(backup) in caplog.text
    assert has_same_weights(load_adapter(backup).model, first.model)
    assert has_same_weights(load_adapter(tmp_path).model, second.model)
    first.save_pretrained(tmp_path)  # `first` has saved here, but not the current model
    [backup] = tmp_path.glob("config-*.json")
    assert has_same_weights(load_adapter(backup).model, second.model)


def test_same_weights_with_other_config_are_kept(tmp_path):
    model, preprocessings = build_cnn(), [Preprocessing(bgr=True), Preprocessing(degrees=True), Preprocessing(size=8)]
    ensembles = [CheckpointEnsemble(model, input_fn=preprocessing) for preprocessing in preprocessings]
    for ensemble in [*ensembles, CheckpointEnsemble(model, input_fn=preprocessings[-1])]:  # the last one is identical
        ensemble.save_pretrained(tmp_path)
    backups = list(tmp_path.glob("config-*.json"))
    CheckpointEnsemble(build_cnn()).save_pretrained(tmp_path, overwrite=True)  # the backups still need the weights
    loaded = [CheckpointEnsemble.from_pretrained(path, build_cnn) for path in backups]
    assert len(loaded) == 2 and {ensemble.options.input_fn for ensemble in loaded} == set(preprocessings[:2])
    assert all(has_same_weights(ensemble[0], model) for ensemble in loaded)


@pytest.mark.parametrize("other", [CheckpointEnsemble(build_mlp()), SourceFreeAdapter(nn.Linear(4, 2))])
def test_other_class_or_architecture_requires_overwrite(other, saved_directory):
    before = list_files(saved_directory)
    with pytest.raises(OutputExistsError, match=r"holds a SourceFreeAdapter of Sequential.*overwrite=True"):
        other.save_pretrained(saved_directory)
    assert list_files(saved_directory) == before
    other.save_pretrained(saved_directory, overwrite=True)
    assert len(list_files(saved_directory)) == 3
    assert get_weights_path(saved_directory).name not in before


def test_subclass_and_base_open_each_others_files(tmp_path):
    class Subclass(CheckpointEnsemble): ...

    Subclass(build_mlp()).save_pretrained(tmp_path)
    CheckpointEnsemble.from_pretrained(tmp_path, build_mlp).save_pretrained(tmp_path)
    assert type(Subclass.from_pretrained(tmp_path, build_mlp)) is Subclass


@pytest.mark.parametrize("edit", ["mine", "{}More text.", "A title\n{}"])
def test_edited_card_is_kept(edit, saved_directory):
    edited = edit.format((saved_directory / "README.md").read_text())
    (saved_directory / "README.md").write_text(edited)
    load_adapter(saved_directory).save_pretrained(saved_directory)
    assert (saved_directory / "README.md").read_text() == edited


def test_generated_card_is_updated(tmp_path):
    (tmp_path / "README.md").write_bytes((Path(__file__).parents[1] / "format_1/ensemble/README.md").read_bytes())
    ensemble = CheckpointEnsemble()
    for count in range(1, 3):
        ensemble.add(build_cnn()).save_pretrained(tmp_path)
        assert f"{count} x Sequential" in (tmp_path / "README.md").read_text()


def test_foreign_config_is_never_replaced(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(OutputExistsError, match="another directory"):
        fit_adapter().save_pretrained(tmp_path, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


@pytest.mark.parametrize("rename_count", range(3))
@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_interrupted_save_leaves_complete_model(rename_count, failure, tmp_path, monkeypatch):
    old, new = fit_adapter(), fit_adapter()
    old.save_pretrained(tmp_path)
    remaining = iter([True] * rename_count)

    def fail_fsync(descriptor):
        if not next(remaining, False):
            raise failure

    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(failure):
        new.save_pretrained(tmp_path, overwrite=True)
    assert has_same_weights(load_adapter(tmp_path).model, (new if rename_count == 2 else old).model)


def test_process_killed_while_saving_leaves_previous_model(saved_directory):
    before = load_adapter(saved_directory).model
    script = (
        "import os, sys, torch, gazeadapt; os.fsync = lambda _: os._exit(9);"
        "gazeadapt.CheckpointEnsemble([torch.nn.Linear(1, 1)]).save_pretrained(sys.argv[1], overwrite=True)"
    )
    assert subprocess.run([sys.executable, "-c", script, saved_directory]).returncode == 9
    assert has_same_weights(load_adapter(saved_directory).model, before)


def test_concurrent_saves_and_loads(tmp_path):
    ensembles = [CheckpointEnsemble(nn.Linear(4, 2), device="cpu") for _ in range(3)]
    ensembles[0].save_pretrained(tmp_path)

    def save_and_load(ensemble):
        for _ in range(8):
            ensemble.save_pretrained(tmp_path, overwrite=True)
            loaded = CheckpointEnsemble.from_pretrained(tmp_path, ensemble[0], device="cpu")
            assert any(has_same_weights(loaded, expected) for expected in ensembles)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(save_and_load, ensembles))
    assert len(list_files(tmp_path)) == 3


def test_load_retries_when_save_deletes_its_weights(saved_directory, monkeypatch):
    new, read_weights = fit_adapter(), store._read_weights

    def save_first(path):
        monkeypatch.setattr(store, "_read_weights", read_weights)
        new.save_pretrained(saved_directory, overwrite=True)
        return read_weights(path)

    monkeypatch.setattr(store, "_read_weights", save_first)
    assert has_same_weights(load_adapter(saved_directory).model, new.model)


def test_lock_excludes_other_processes_until_its_holder_dies(saved_directory):
    script = "import sys, filelock; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    [lock_path], before = saved_directory.glob(".*.lock"), (saved_directory / "config.json").read_bytes()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ThreadPoolExecutor(1) as pool, subprocess.Popen([sys.executable, "-c", script, lock_path], **pipes) as holder:
        holder.stdout.readline()
        saving = pool.submit(fit_adapter().save_pretrained, saved_directory)
        with pytest.raises(TimeoutError):
            saving.result(0.3)
        assert (saved_directory / "config.json").read_bytes() == before
        holder.kill()
        saving.result()
    assert (saved_directory / "config.json").read_bytes() != before


@contextmanager
def limit_file_size():
    resource = pytest.importorskip("resource")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


WRITERS = {
    "model": lambda path: CheckpointEnsemble(build_mlp()).save_pretrained(path),
    "profile": lambda path: profile_source(build_cnn(), make_images(), progress=False).save(path),
    "model.pt2": lambda path: export(build_mlp(), path, make_rows(), overwrite=True),
}


@pytest.mark.parametrize(("name", "write"), WRITERS.items(), ids=WRITERS)
def test_full_disk_is_named_and_keeps_previous_file(name, write, tmp_path):
    write(tmp_path / name)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    with pytest.raises(OSError, match=f"{name}.*too large"), limit_file_size():
        write(tmp_path / name)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_ensemble_is_saved_as_format_1(tmp_path):
    CheckpointEnsemble(build_mlp()).save_pretrained(tmp_path)
    assert store.read_config(tmp_path / "config.json")["format_version"] == 1


def get_weights_path(directory):
    return next(directory.glob("*.safetensors"))


CORRUPTIONS = {
    "fails its checksum": lambda directory: os.truncate(get_weights_path(directory), 500),
    "has no weights-": lambda directory: get_weights_path(directory).unlink(),
    "has no config.json": lambda directory: (directory / "config.json").unlink(),
    "truncated or is not JSON": lambda directory: os.truncate(directory / "config.json", 50),
    "over 64 MB": lambda directory: os.truncate(directory / "config.json", 2**27),
    "format version 4.*Upgrade": lambda directory: edit_config(directory, format_version=4),
    "not a weights file name": lambda directory: edit_config(directory, weights="../other.safetensors"),
    "lists 1000000000 members": lambda directory: edit_config(directory, members=10**9),
    "lacks 'settings'": lambda directory: edit_config(directory, settings=...),
    "holds a CheckpointEnsemble": lambda directory: edit_config(directory, **{"class": "CheckpointEnsemble"}),
}


@pytest.mark.parametrize(("message", "corrupt"), CORRUPTIONS.items(), ids=CORRUPTIONS)
def test_corrupt_model_raises(message, corrupt, saved_directory):
    corrupt(saved_directory)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_adapter(saved_directory)


@pytest.mark.parametrize("key", ["needs", "activations", "settings", "report"])
def test_config_value_of_wrong_type_raises(key, saved_directory):
    edit_config(saved_directory, **{key: 10**12})
    with pytest.raises((TypeError, ValueError), match="corrupt"):
        load_adapter(saved_directory)


def test_config_with_bom_and_crlf_loads(saved_directory):
    before = load_adapter(saved_directory).model
    (saved_directory / "config.json").write_text(
        (saved_directory / "config.json").read_text(), encoding="utf-8-sig", newline="\r\n"
    )
    assert has_same_weights(load_adapter(saved_directory).model, before)


@pytest.mark.parametrize(
    "model",
    [
        lambda: build_mlp(3),
        build_cnn,
        lambda: nn.Linear(4, 8),
        lambda: nn.Sequential(build_mlp()[0], nn.ReLU(), build_mlp()[2]),
    ],
)
def test_wrong_architecture_raises(model, saved_directory):
    with pytest.raises(ValueError, match="does not fit"):
        load_adapter(saved_directory, model)


def test_missing_directory_is_not_a_hub_id(tmp_path):
    for source in (tmp_path / "absent", "absent", "./runs/absent"):
        with pytest.raises(FileNotFoundError, match="neither a directory nor a Hub id"):
            load_adapter(source)


def test_card_escapes_summary():
    card = render_model_card(
        {"class": "CheckpointEnsemble", "needs": ["model"]}, "layer\n```\r<script>x</script>\n\n# Title"
    )
    assert all(
        line.startswith("    ") for line in card.split("\n") if "script" in line or "Title" in line or "`" in line
    )


def test_format_1_still_opens():
    directory, x = Path(__file__).parents[1] / "format_1", torch.tensor([[1.0, -2.0, 0.5, 3.0]])
    expected = json.loads((directory / "expected.json").read_text())
    for name, model_class in [("ensemble", CheckpointEnsemble), ("unrega", SourceFreeAdapter)]:
        predicted = torch.cat(model_class.from_pretrained(directory / name, build_mlp).predict(x, return_std=True))
        torch.testing.assert_close(predicted, torch.tensor(expected[name]))
    assert load_adapter(directory / "unrega").report.method == "unrega-released"


def test_format_1_with_a_profile_and_an_enhancer_still_opens():
    directory, x = Path(__file__).parents[1] / "format_1", torch.linspace(0, 1, 192).view(1, 3, 8, 8)
    adapter = load_adapter(directory / "auto", build_cnn, enhancer=nn.Conv2d(3, 3, 1), device="cpu")
    expected = json.loads((directory / "expected.json").read_text())["auto"]
    torch.testing.assert_close(adapter.predict(x), torch.tensor(expected))
    assert adapter.report.method == "auto"
    assert list(adapter.members.profile.moments) == ["1", "4"]


def test_format_1_of_an_enhancer_still_opens():
    directory, x = Path(__file__).parents[1] / "format_1", torch.linspace(0, 1, 192).view(1, 3, 8, 8)
    enhancer = GazeKeepingEnhancer.from_pretrained(
        directory / "enhancer", build_cnn, network=nn.Conv2d(3, 3, 1), device="cpu"
    )
    expected = json.loads((directory / "expected.json").read_text())["enhancer"]
    torch.testing.assert_close(enhancer(x).mean((2, 3)), torch.tensor(expected))
    assert enhancer.report.samples == 21


def test_format_2_with_a_calibration_still_opens():
    directory, x = Path(__file__).parents[1] / "format_2", torch.tensor([[1.0, -2.0, 0.5, 3.0]])
    adapter = load_adapter(directory / "calibrated")
    predicted = torch.cat(adapter.predict({"input": x, "face_size": [110.0]}, return_std=True))
    expected = json.loads((directory / "expected.json").read_text())["calibrated"]
    torch.testing.assert_close(predicted, torch.tensor(expected), atol=0.01, rtol=0)
    assert adapter.calibration.report.kind == "linear with features"


def test_calibration_round_trip_saves_only_its_map(tmp_path):
    adapter, x = fit_adapter(), make_rows()
    adapter.calibrate((x, adapter.predict(x) + 1)).save_pretrained(tmp_path)
    stored = store.load_file(get_weights_path(tmp_path))
    sizes = {name: value.numel() for name, value in stored.items() if not name.startswith(("members.", "source."))}
    expected = {"weight": 4, "offset": 2, "feature_range": 0, "activation_weight": 0, "activation_range": 4}
    expected |= {"error_std": 2, "fingerprint": 10}
    assert sizes == {f"calibration.{name}": size for name, size in expected.items()}
    assert "an offset" in (tmp_path / "README.md").read_text()
    assert torch.equal(load_adapter(tmp_path).predict(x), adapter.predict(x))
    edit_config(tmp_path, calibration=...)
    with pytest.raises(ValueError, match="lacks 'calibration'"):
        load_adapter(tmp_path)
