"""Failures that users have reported against similar projects, where no other file's subject covers them."""

import ast
import inspect
import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gazeadapt
from gazeadapt import SourceFreeAdapter, commands
from gazeadapt.cli.parser import build_parser
from tests.helpers.models import build_mlp, has_same_weights, make_checkpoints, make_rows

SOURCE = {path: path.read_text(encoding="utf-8") for path in Path(gazeadapt.__file__).parent.rglob("*.py")}


class Branches(nn.Module):
    """vmap can run neither a branch on values nor `item`."""

    def __init__(self):
        super().__init__()
        self.net = build_mlp()

    def forward(self, x):
        y = self.net(x)
        return y if y.abs().max().item() < 1e6 else -y


@pytest.mark.parametrize("method", ["unrega", "unrega-released"])
def test_model_incompatible_with_vmap_adapts_every_member(method):
    branching, x = make_checkpoints(Branches()), make_rows()
    with pytest.raises(RuntimeError, match="vmap"):
        torch.vmap(branching[0])(x)
    actual, plain = (
        SourceFreeAdapter(models, method, steps=3, lr=1e-3, progress=False).fit(x)
        for models in (branching, [each.net for each in branching])
    )
    assert_close(actual.predict(x), plain.predict(x))
    assert not any(map(has_same_weights, actual.members, branching))


def test_basicsr_is_neither_imported_nor_installed():
    imported = set()
    for text in SOURCE.values():
        imported |= set(re.findall(r'import_extra\("(\w+)', text))
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported |= {(getattr(node, "module", None) or each.name).split(".")[0] for each in node.names}
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    declared = str([project["dependencies"], project["optional-dependencies"]])
    assert {"torch", "cv2"} <= imported - sys.stdlib_module_names
    assert not re.search("basicsr|realesrgan|gfpgan", f"{declared} {imported}")  # the last two import the first


def test_nothing_opens_a_window():
    windows = re.compile(r"pyplot|tkinter|cv2\.(imshow|namedWindow|waitKey)|image_window|\.show\(")
    assert len(SOURCE) > 50 and not [path for path, text in SOURCE.items() if windows.search(text)]


def test_every_command_and_option_is_in_the_python_api():
    [subcommands] = build_parser()._subparsers._group_actions
    for name, parser in subcommands.choices.items():
        assert name in commands.__all__
        parameters = inspect.signature(getattr(commands, name)).parameters
        shared = parameters["options"].annotation.__args__[0].__annotations__ if "options" in parameters else ()
        assert {action.dest for action in parser._actions} - {"help", "traceback"} == {*parameters, *shared} - {
            "options",
            *(("camera", "smallest_face", "region") if name in ("train", "evaluate") else ()),
        }
