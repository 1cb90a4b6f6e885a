"""Pushing to the Hub and loading from it, against a local fake server."""

import json
import time

import pytest
import torch
from huggingface_hub import ModelCard, constants, hf_hub_download

from gazeadapt import CheckpointEnsemble, SourceFreeAdapter
from gazeadapt.errors import ArgumentError, FileFormatError, OutputExistsError
from gazeadapt.hub.remote import download_file
from tests.helpers.models import build_mlp, has_same_weights

REPO = "lab/model"


@pytest.fixture(autouse=True)
def skip_retry_delays(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


def push_model(repo=REPO, **options):
    ensemble = CheckpointEnsemble(build_mlp())
    return ensemble, ensemble.push_to_hub(repo, **options)


def load_model(repo=REPO, **options):
    return CheckpointEnsemble.from_pretrained(repo, build_mlp, **options)


def test_load_by_id_and_by_revision(hub):
    (first, commit), (second, _) = push_model(), push_model()
    assert has_same_weights(load_model(), second)
    assert has_same_weights(load_model(revision=commit), first)
    assert len(hub.get_files(REPO)) == 3
    assert ModelCard(hub.get_files(REPO)["README.md"].decode()).data.library_name == "gazeadapt"


def test_new_repository_is_private_by_default(hub):
    push_model("lab/closed"), push_model("lab/open", private=False)
    assert hub.private == {"lab/closed": True, "lab/open": False}


def test_commit_between_downloads_does_not_break_load(hub):
    expected, _ = push_model()

    def delete_weights(method, path):
        if path.endswith(".safetensors"):
            hub.commit(REPO, dict.fromkeys(hub.get_files(REPO)))

    hub.intercept = delete_weights
    assert has_same_weights(load_model(), expected)
    assert not hub.get_files(REPO)


def test_commit_during_push_is_not_overwritten(hub):
    push_model()
    hub.intercept = lambda method, path: "/preupload/" in path and hub.commit(REPO, {"README.md": b"edited"})
    with pytest.raises(ConnectionError, match="another commit came first"):
        push_model()
    assert hub.get_files(REPO)["README.md"] == b"edited"


def test_edited_card_survives_push_and_rate_limit(hub):
    push_model()
    hf_hub_download(REPO, "README.md")  # the cache now holds the unedited card
    edited = hub.get_files(REPO)["README.md"].replace(b"tags:", b"license: mit\ntags:")
    commit = hub.commit(REPO, {"README.md": edited})
    hub.intercept = lambda method, path: method == "HEAD" and (429, "")
    with pytest.raises(ConnectionError, match="429"):
        push_model()
    assert hub.repos[REPO]["main"][0] == commit
    hub.intercept = lambda method, path: None
    push_model()
    assert hub.get_files(REPO)["README.md"] == edited


def test_push_deletes_only_its_predecessor(hub):
    others = {f"{directory}weights-{'0' * 16}.safetensors": b"other" for directory in ("", "variant/")}
    hub.commit(REPO, others | {"README.md": b"mine"})
    push_model(), push_model()
    files = hub.get_files(REPO)
    assert set(files) == {*others, "README.md", "config.json", json.loads(files["config.json"])["weights"]}
    assert files["README.md"] == b"mine"


def test_push_of_unchanged_or_missing_weights(hub):
    ensemble, _ = push_model()
    ensemble.push_to_hub(REPO)
    assert has_same_weights(load_model(), ensemble)
    hub.commit(REPO, {json.loads(hub.get_files(REPO)["config.json"])["weights"]: None})
    assert has_same_weights(push_model()[0], load_model())


def test_push_over_other_class_or_library_raises(hub):
    push_model()
    with pytest.raises(OutputExistsError, match=r"lab/model holds.*overwrite=True"):
        SourceFreeAdapter(build_mlp()).push_to_hub(REPO)
    SourceFreeAdapter(build_mlp()).push_to_hub(REPO, overwrite=True)
    assert len(hub.get_files(REPO)) == 3
    hub.commit("lab/bert", {"config.json": b"{}"})
    with pytest.raises(OutputExistsError, match="lab/bert holds"):
        push_model("lab/bert", overwrite=True)
    assert hub.get_files("lab/bert") == {"config.json": b"{}"}


@pytest.mark.parametrize("later_download", [None, "config.json", "README.md"])
def test_cache_serves_offline_after_later_pushes(later_download, hub, monkeypatch, caplog):
    expected, commit = push_model()
    load_model()
    push_model("lab/experiment")
    hub.commit(REPO, hub.get_files("lab/experiment"), branch="experiment")
    load_model(revision="experiment")
    push_model(), push_model()
    if later_download:  # moves the cached `main` to a commit whose weights are not cached
        hf_hub_download(REPO, later_download)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert has_same_weights(load_model(), expected)
    assert (commit in caplog.text) == bool(later_download)
    for repo, revision in [("lab/other", None), (REPO, hub.repos[REPO]["main"][0])]:
        with pytest.raises(ConnectionError, match="not in the cache"):
            load_model(repo, revision=revision)


def test_token_is_sent_with_every_request(hub):
    push_model(token="secret"), push_model(token="secret"), load_model(token="secret")
    assert {token for *_, token in hub.requests} == {"Bearer secret"}
    hub.requests.clear()
    load_model(token=False)
    assert {token for *_, token in hub.requests} == {None}


def test_cache_dir_local_files_only_and_force_download(hub, tmp_path):
    (expected, _), cache = push_model(), tmp_path / "own"
    load_model(cache_dir=cache)
    hub.requests.clear()
    assert has_same_weights(load_model(cache_dir=cache, local_files_only=True), expected)
    with pytest.raises(ConnectionError, match="not in the cache"):
        load_model(local_files_only=True)
    assert not hub.requests
    [weights] = cache.glob("*/snapshots/*/*.safetensors")
    weights.resolve().chmod(0o600)
    weights.write_bytes(b"corrupt")
    with pytest.raises(FileFormatError, match="force_download=True"):
        load_model(cache_dir=cache)
    assert has_same_weights(load_model(cache_dir=cache, force_download=True), expected)


def test_arguments_are_checked_before_weights_download(hub):
    push_model()
    with pytest.raises(ArgumentError, match="saved with model"):
        CheckpointEnsemble.from_pretrained(REPO)
    assert not any(path.endswith(".safetensors") for _, path, _ in hub.requests)


@pytest.mark.parametrize("status", [401, 403])
def test_gated_repository_is_named(status, hub):
    hub.intercept = lambda method, path: (status, "GatedRepo")
    with pytest.raises(PermissionError, match="lab/model is a gated repository"):
        load_model()


@pytest.mark.parametrize(
    ("repo", "revision", "message"),
    [
        ("lab/absent", None, "neither a directory nor a Hub repository"),
        (REPO, "v2", "no revision 'v2'"),
        (REPO, None, "has no config.json"),
    ],
)
def test_missing_repository_revision_or_file_is_named(repo, revision, message, hub):
    hub.commit(REPO, {})
    with pytest.raises(FileNotFoundError, match=message):
        load_model(repo, revision=revision)


@pytest.mark.parametrize("status", [401, 403, 500, None])
def test_server_failure_raises_connection_error(status, hub):
    _, commit = push_model()
    hub.intercept = lambda method, path: (status or method != "HEAD") and (status, "")
    for call in (load_model, push_model):
        with pytest.raises(ConnectionError, match=f"lab/model.*{status or ''}"):
            call()
    assert hub.repos[REPO]["main"][0] == commit


def test_published_weights_from_real_hub():
    import timm

    repo = "timm/resnet18.a1_in1k"
    try:
        path = download_file(repo, "model.safetensors")
    except ConnectionError:
        pytest.skip("the Hub is unreachable")
    ensemble = CheckpointEnsemble.from_checkpoints(timm.create_model("resnet18"), path, device="cpu")
    image, reference = torch.rand(1, 3, 64, 64), timm.create_model(f"hf-hub:{repo}", pretrained=True).eval()
    torch.testing.assert_close(ensemble.predict(image), reference(image))
    with pytest.raises(FileFormatError, match=r"not saved by gazeadapt.*from_checkpoints"):
        CheckpointEnsemble.from_pretrained(repo, reference)
