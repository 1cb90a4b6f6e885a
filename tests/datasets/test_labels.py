"""Label files as people save them: the correct values, or an error that names the line."""

import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gazeadapt.datasets import read
from gazeadapt.gaze import parsing
from tests.helpers import dataset_fixtures

GAZE = [[0.1, -0.25], [-0.5, 1.125]]
DEGREES = [[math.degrees(angle) for angle in pair] for pair in GAZE]
CLEAN = "file,pitch,yaw,person\na.png,{},{},p1\nsub/b c.png,{},{},p2\n"
RADIAN_TABLE, DEGREE_TABLE = CLEAN.format(*np.ravel(GAZE)), CLEAN.format(*np.ravel(DEGREES))
SEMICOLONS = re.sub(r"(\d)\.(\d)", r"\1,\2", RADIAN_TABLE.replace(",", ";"))
fast_settings = settings(max_examples=80, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module")
def open_text(tmp_path_factory):
    directory = tmp_path_factory.mktemp("labelled")
    for name in ("a.png", "sub/b c.png"):
        dataset_fixtures.save_image(directory / name, np.zeros((2, 2, 3), np.uint8))

    def open_text(text, name="labels.csv", **options):
        (directory / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return read(directory / name, **options)

    return open_text


def get_values(reader, key="gaze"):
    return np.array([sample[key].tolist() for sample in reader])


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (RADIAN_TABLE, {}),
        (SEMICOLONS, {}),
        (RADIAN_TABLE.replace(",", "\t").replace("\n", "\r\n"), {}),
        (RADIAN_TABLE.replace(",", " , ").replace("\n", ",,\r").replace("/", "\\"), {}),
        ("\ufeffsep=;\nFile; exported in May\n\n" + SEMICOLONS.replace("\n", "\n;;;\n\n"), {}),
        (
            ',Subject ID,Gaze Yaw,PITCH [rad],notes,File Name\n0,p1,"-0,25",.1,"a,\nb",a.png\n'
            "1,p2,1.125,-5e-1,,sub/b c.png",
            {},
        ),
        (DEGREE_TABLE.replace("pitch,yaw", "pitch_deg,Yaw (°)"), {}),
        (DEGREE_TABLE, {"unit": "degrees"}),
    ],
)
def test_table_variants_give_same_values(open_text, text, options):
    reader = open_text(text, **options)
    np.testing.assert_allclose(get_values(reader), GAZE, atol=1e-6)
    assert reader.people == ["p1", "p2"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (DEGREE_TABLE, {}, "line 2: .* cannot be radians.* pitch_deg"),
        ("file,pitch_deg,yaw_deg\na.png,120,0", {}, "line 2: .* converted from degrees"),
        ("file,pitch_deg,yaw\na.png,1,1", {}, "line 1: .* others are not"),
        ("file,pitch_rad,yaw_rad\na.png,1,1", {"unit": "degrees"}, "line 1: .* contradicts"),
        ("file,x,y\na.png,1,1", {}, "line 1: .* Name the gaze columns"),
        ("file,pitch\na.png,1", {}, "line 1: .* both a pitch and a yaw"),
        ("file,pitch,yaw,gaze_yaw\na.png,1,1,1", {}, "line 1: .* are synonyms"),
        ("a.png,0.1,0.2", {}, "line 1: .* names the image files"),
        ("", {}, "line 1: .* names the image files"),
        ("file,pitch,yaw\n\na.png,0,1,0,2", {}, "line 3: 5 cells"),
        ("file,pitch,yaw\na.png,0.1", {}, "line 2: 'yaw' is empty"),
        ("file,pitch,yaw\na.png,nan,0", {}, "line 2: expected 1 finite"),
        ("file,pitch,yaw\na.png,0_1,0", {}, "line 2: expected 1 finite"),
        ("file,pitch,yaw\nc.png,0,0", {}, "line 2: there is no file 'c.png'"),
        ("file,pitch,yaw\na.png,0,0\n./a.png,0,1", {}, "line 3: .* also on line 2"),
        ('file,pitch,yaw,notes\na.png,0,0,"open\nsub/b c.png,0,0,', {}, "line 2: .* quotes"),
        ("file,person\na.png,Zoë".encode("cp1252"), {}, "line 2: .* Save the file as UTF-8"),
        ("file;age\na.png;1,234", {"columns": "age"}, "line 2: .* thousands"),
        ("file;age\na.png;1.234\nsub/b c.png;2,5", {"columns": "age"}, "line 3: .* thousands"),
        ("file;x\na.png;1.200\nsub/b c.png;950", {"columns": "x"}, "line 2: .* thousands"),
        ("file,age\na.png,1", {"columns": "height"}, "line 1: .* no column 'height'"),
    ],
)
def test_ambiguous_table_error_names_line(open_text, text, options, message):
    with pytest.raises(ValueError, match=f"labels.csv, {message}"):
        open_text(text, **options)


def test_head_pose_and_selected_columns(open_text):
    text = "file;Age;head_yaw;head_pitch;yaw;pitch\na.png;1,234;0,4;0,3;0,2;0,1\nsub/b c.png;70,5;0;0;0;0"
    np.testing.assert_allclose(get_values(open_text(text), "head"), [[0.3, 0.4], [0, 0]])
    reader = open_text(text, columns=["yaw", "age"])
    assert set(reader[0]) == {"image", "head", "label", "person", "name"}
    np.testing.assert_allclose(get_values(reader, "head"), [[0.3, 0.4], [0, 0]])
    assert "head" not in open_text(text, columns=["head_yaw"])[0]  # the label must not become an input
    np.testing.assert_allclose(get_values(reader, "label"), [[0.2, 1.234], [0, 70.5]], 1e-6)


def test_directory_warns_about_omitted_labels(tmp_path):
    table = dataset_fixtures.write_csv_directory(tmp_path).path / "labels.csv"
    (tmp_path / "log.csv").write_text("time,temperature\n1,20")
    table = table.rename(tmp_path / "Gaze.CSV")
    assert "gaze" in read(tmp_path)[0]
    (tmp_path / "more.csv").write_text(table.read_text())
    with pytest.raises(ValueError, match=r"Gaze\.CSV.*more\.csv"):
        read(tmp_path)
    (tmp_path / "more.csv").unlink()
    dataset_fixtures.write_lines(table, table.read_text().splitlines()[:3])
    with pytest.warns(UserWarning, match="4 others"):
        assert len(read(tmp_path)) == 2
    assert len(read(tmp_path, "images")) == 6
    table.unlink()
    with pytest.warns(UserWarning, match=r"log\.csv.* without labels"):
        assert "gaze" not in read(tmp_path)[0]


def test_oversized_label_file_raises(open_text, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_TEXT_BYTES", 10)
    with pytest.raises(ValueError, match="exceeds the limit of 10 bytes"):
        open_text(RADIAN_TABLE)


def make_label_text(step=-1, scale=1):
    join, to_direction = dataset_fixtures.join_numbers, dataset_fixtures.to_direction
    head = join([0.3, 0.4][::step])
    rows = [f"a.png {join(scale * gaze[::step])} {head} x {join(to_direction(gaze))} 0,0,0" for gaze in np.array(GAZE)]
    return "\n".join([dataset_fixtures.HEADERS["pnp-ga"], *rows])


@pytest.mark.parametrize("step", [1, -1])
def test_vectors_determine_angle_order(open_text, step):
    reader = open_text(
        "\ufeffA title\n\n" + make_label_text(step).replace(" ", "\t").replace("\n", " \r\n\r\n"), "p1.label"
    )
    np.testing.assert_allclose(get_values(reader), GAZE, 1e-6)
    np.testing.assert_allclose(get_values(reader, "head"), [[0.3, 0.4]] * 2, 1e-6)


@pytest.mark.parametrize("scale", [-1, 180 / math.pi])
def test_vectors_expose_wrong_signs_and_units(open_text, scale):
    with pytest.raises(ValueError, match=r"p1\.label, line 2: .* contradicts"):
        open_text(make_label_text(scale=scale), "p1.label")


@fast_settings
@given(
    st.tuples(st.floats(-1.5, 1.5), st.floats(-3.1, 3.1)),
    st.permutations(["file", "pitch", "yaw", "notes"]),
    st.sampled_from(",;\t"),
    st.sampled_from(".,"),
    st.text(',;"\t\n é1', max_size=8),
)
def test_table_round_trip(open_text, gaze, order, separator, mark, notes):
    pitch, yaw = (repr(angle).replace(".", mark) for angle in gaze)
    cells = {"file": "a.png", "pitch": pitch, "yaw": yaw, "notes": notes.replace('"', '""')}
    text = separator.join(order) + "\n" + separator.join(f'"{cells[name]}"' for name in order)
    np.testing.assert_allclose(get_values(open_text(text)), [gaze], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "text"), [("labels.csv", RADIAN_TABLE), ("p1.label", make_label_text())], ids=["csv", "label"]
)
@fast_settings
@given(st.floats(0, 1), st.integers(0, 3), st.text(',;"\t\n\r \0_xé\\/', max_size=3))
def test_corruption_gives_correct_gaze_or_names_line(open_text, name, text, fraction, cut, inserted):
    start = int(fraction * len(text))
    corrupted = text[:start] + inserted + text[start + cut :]
    try:
        reader = open_text(corrupted, name)
    except ValueError as error:
        assert re.search(rf"{name}, line \d+: ", str(error))
        return
    gaze = [sample.tolist() for sample in reader._shards[0].values["gaze"]]  # a corrupted path fails only when read
    numbers = {float(number) for number in re.findall(r"-?(?:\d+\.?\d*|\.\d+)", corrupted)}
    assert set(np.ravel(gaze)) <= numbers
    if set(np.ravel(GAZE)) <= numbers:
        assert all(pair in GAZE for pair in gaze)
