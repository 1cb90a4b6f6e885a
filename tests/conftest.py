import os
import threading
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from tests.helpers.fake_hub import FakeHub

START = Path.cwd()  # tests change folder
# An inherited timeout may overflow the HTTP client. The variable is for subprocesses.
os.environ["HF_HUB_ETAG_TIMEOUT"], constants.HF_HUB_ETAG_TIMEOUT = "600", 600


@pytest.fixture(autouse=True)
def same_random_numbers():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    return request.param


@pytest.fixture(scope="session")
def real_data():
    if "GAZEADAPT_DATA" not in os.environ:
        pytest.skip("set GAZEADAPT_DATA to the folder of real data")
    return START / os.environ["GAZEADAPT_DATA"]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with FakeHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_TOKEN", "stand-in")
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        yield server
        server.shutdown()
