import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

SCRIPT = """
import sys
sys.path.insert(0, sys.argv[1])
for extra in ("timm", "torchvision", "cv2", "av", "h5py", "scipy", "matplotlib", "lightning", "transformers"):
    sys.modules[extra] = None

import torch, gazeadapt
assert gazeadapt.__file__.startswith(sys.argv[1])
assert "huggingface_hub" not in sys.modules

x, models = torch.randn(30, 3), [torch.nn.Linear(3, 1) for _ in range(2)]
for method in ("auto", "unrega"):
    adapter = gazeadapt.SourceFreeAdapter(models, method).fit(x)
    adapter.save_pretrained(method)
    assert torch.equal(gazeadapt.SourceFreeAdapter.from_pretrained(method, models[0]).predict(x), adapter.predict(x))
"""


def test_wheel_works_without_extras(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=Path(__file__).parent.parent,
        check=True,
    )
    [wheel] = tmp_path.glob("*.whl")
    with ZipFile(wheel) as files:
        assert "gazeadapt/py.typed" in files.namelist()
    subprocess.run([sys.executable, "-c", SCRIPT, wheel], cwd=tmp_path, check=True)
