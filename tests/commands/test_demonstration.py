import re
import runpy
from pathlib import Path


def test_demo_reduces_each_error(capsys):
    Path("demo.png").write_text("from an earlier run")
    runpy.run_path(str(Path(__file__).parents[2] / "examples/demo.py"))  # torch inspects __file__, which must be a str
    output = capsys.readouterr().out
    errors = re.findall(r"([\d.]+) before, ([\d.]+) after", output)
    assert "simulated" in output
    assert [float(after) < 2 / 3 * float(before) for before, after in errors] == [True] * 3
    assert Path("demo.png").read_bytes().startswith(b"\x89PNG")
    assert "<td>{}</td><td>{}</td>".format(*errors[0]) in Path("demo.html").read_text(encoding="utf-8")
