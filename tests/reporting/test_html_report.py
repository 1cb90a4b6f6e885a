import base64
import os
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from gazeadapt import AdaptationResult, SourceFreeAdapter
from gazeadapt._data.batches import Inputs, Record
from gazeadapt.commands import demo
from gazeadapt.reporting import evaluate, plots, write_report
from gazeadapt.reporting.gallery import Gallery, Thumbnail
from gazeadapt.reporting.predictions import Predictions
from tests.helpers.models import build_cnn, build_mlp, make_checkpoints

MARKUP = '<b class="x">$\\frac{$ & 目</b>'


class Page(HTMLParser):
    def __init__(self, path="report.html"):
        super().__init__()
        self.tags, self.texts = [], {}
        self.feed(Path(path).read_text(encoding="utf-8"))
        self.images = [attributes for tag, attributes in self.tags if tag == "img"]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if text.strip():
            self.texts.setdefault(self.tags[-1][0], []).append(text)


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def skip_rendering(monkeypatch):
    """The charts are built, but not rendered, which is the slow part."""
    monkeypatch.setattr(plots, "encode_png", lambda figure, dpi: b"")


class MeasureShifts:
    def adapt(self, data):
        shifts = [{MARKUP: 0.1 * index, "last": 0.5} for index in range(1, 3)]
        return AdaptationResult(None, notes=[MARKUP], layer_shifts=shifts)


def fit_adapter(outputs=1):
    return SourceFreeAdapter(build_mlp(outputs)).fit(torch.randn(20, 4))


def test_report_is_self_contained_and_escapes_names(device):
    images = torch.rand(12, 3, 8, 8)
    adapter = SourceFreeAdapter(make_checkpoints(build_cnn()), MeasureShifts(), device=device).fit(images)
    samples = [
        Record(image=image, gaze=torch.rand(2), person=[MARKUP, "p2"][row % 2], name=MARKUP + os.fsdecode(b"\xff"))
        for row, image in enumerate(images)
    ]
    result = write_report(adapter, iter(DataLoader(samples, 5)), "report.html", images=2, title=MARKUP)
    page = Page()
    assert result == evaluate(adapter, DataLoader(samples, 5))
    assert page.texts["h2"][1:] == [
        "Error",
        "Shift by layer",
        "Predictions before and after",
        "Uncertainty against error",
        "Samples",
    ]
    assert page.texts["li"] == adapter.report.notes and page.texts["h1"] == [MARKUP]
    assert {MARKUP, "1", "0.150", "last", "2"} <= set(page.texts["td"])
    assert [caption.startswith(MARKUP) for caption in page.texts["figcaption"]] == [True, True]
    assert not {"b", "script", "link", "a"} & {tag for tag, _ in page.tags}
    assert len(page.images) == 7
    for image in page.images:
        assert base64.b64decode(image["src"].removeprefix("data:image/png;base64,")).startswith(b"\x89PNG")


def test_images_and_file_names_are_omitted_by_default(skip_rendering):
    batch = Record(image=torch.rand(12, 3, 8, 8), name=["private.png"] * 12)
    assert write_report(SourceFreeAdapter(build_cnn()).fit(batch), batch, "report.html") is None
    assert "Samples" not in Page().texts["h2"] and "private" not in Path("report.html").read_text(encoding="utf-8")


def test_reloaded_unrega_adapter_shows_its_history(skip_rendering):
    x, model = torch.randn(3, 4), build_mlp(1)
    SourceFreeAdapter(make_checkpoints(model), "unrega", steps=2, progress=False).fit(x).save_pretrained("saved")
    write_report(SourceFreeAdapter.from_pretrained("saved", model), (x, x[:, 0]), "report.html")
    assert Page().texts["h2"][2:] == ["Loss by step", "Predictions before and after", "Uncertainty against error"]


def test_mismatched_labels_are_omitted_without_error_text(skip_rendering):
    adapter, x = fit_adapter(2), torch.randn(8, 4)
    assert write_report(adapter, [(x, x[:, :2]), (x, x[:, 0]), (x, x[:, :2])], "report.html") is None
    assert "Without labels" in Page().texts["p"][1] and "label_fn" not in Path("report.html").read_text()
    with pytest.raises(ValueError, match="shapes must agree"):
        write_report(adapter, x, "other.html", label_fn=lambda batch: batch[:, 0])


def test_many_samples_people_and_outputs_make_a_small_page():
    x = torch.randn(5000, 4)
    batch = Record(image=x, label=torch.randn(5000, 30), person=[f"p{row % 500}" for row in range(5000)])
    assert len(write_report(fit_adapter(30), [batch], "report.html").people) == 500
    assert len(Page().images) == 4 and len(Page().texts["td"]) == 61 * 7
    assert Path("report.html").stat().st_size < 600_000


def test_constant_prediction_can_be_drawn():
    write_report(fit_adapter(), torch.zeros(1, 4), "report.html")
    assert len(Page().images) == 1


def test_existing_file_needs_overwrite(skip_rendering):
    Path("report.html").write_text("mine")
    data = iter([torch.randn(5, 4)])
    with pytest.raises(FileExistsError, match=r"report\.html"):
        write_report(fit_adapter(), data, "report.html")
    with pytest.raises(FileExistsError, match=r"report\.html"):
        demo("report.png")
    with pytest.raises(ValueError, match="empty"):
        write_report(fit_adapter(), [], "report.html", overwrite=True)
    assert Path("report.html").read_text() == "mine"
    write_report(fit_adapter(), data, "report.html", overwrite=True)
    assert Page().texts["h1"] == ["Adaptation report"] and [each.name for each in Path().iterdir()] == ["report.html"]


def test_groups_are_ranked_by_the_spread_before_adapting():
    ranks = torch.randperm(20).float()
    predictions = Predictions(
        "absolute", [], 20 - ranks[:, None], 2 * ranks[:, None], torch.zeros(20, 1), ranks, 1 / ranks
    )
    before, after = plots.group_by_uncertainty(predictions)["Mean absolute error"]
    assert before[2].tolist() == [1 + 4 * group for group in range(10)]
    assert after[2].tolist() == [19.5 - 2 * group for group in range(10)]


def test_positive_angles_point_up_and_left():
    gaze = torch.tensor([[0.0, 0.0], [0.3, 0.5]])
    with plots.create_figure(2, 2) as figure:
        axes = figure.add_subplot()
        plots.draw_sample(axes, Thumbnail(1, "", torch.zeros(8, 8, 3)), Predictions("angular", [], gaze, labels=gaze))
        [arrow], [ring] = axes.patches, axes.lines
        centre, tip, label = axes.transData.transform([(0, 0), arrow.get_xy()[0], ring.get_xydata()[0]])
    assert tip[0] < centre[0] and tip[1] > centre[1] and tip == pytest.approx(label)


def test_thumbnails_are_sampled_from_all_batches():
    gallery = Gallery(8, seed=0)
    for rows in torch.arange(200).split(7):
        images = rows.byte().view(-1, 1, 1, 1).expand(-1, 1, 4, 256)
        gallery.add_batch(Inputs((images,), {}), [f"{row}.png" for row in rows.tolist()])
    thumbnails = gallery.list_thumbnails()
    assert len(thumbnails) == 8 and thumbnails[0].row < 100 < thumbnails[-1].row
    for each in thumbnails:
        assert each.name == f"{each.row}.png" and each.pixels.shape == (2, 128, 3)
        assert float(each.pixels.mean()) == pytest.approx(each.row / 255, abs=1e-5)


@pytest.mark.parametrize("directory", ["/home/private/", "C:\\private\\", "\\\\private\\share\\"])
def test_absolute_paths_are_shortened(directory, skip_rendering):
    batch = Record(
        image=torch.rand(4, 3, 8, 8), gaze=torch.rand(4, 2), name=f"{directory}a.png", person=f"{directory}p"
    )
    write_report(build_cnn(), batch, "report.html", images=1)
    assert "private" not in Path("report.html").read_text(encoding="utf-8")
    assert Page().texts["figcaption"][0].startswith("a.png") and "p" in Page().texts["td"]


def test_other_predictors_have_no_fit_section(skip_rendering):
    x, members = torch.randn(20, 4), make_checkpoints(build_mlp())
    assert write_report(members, (x, x[:, :2]), "report.html", metric="rmse") == evaluate(
        members, (x, x[:, :2]), metric="rmse"
    )
    assert Page().texts["h2"] == ["Error", "Predictions"]


INVALID_CALLS = {
    "Call adapter.fit": lambda x: write_report(SourceFreeAdapter(build_mlp()), x, "report.html"),
    "images= needs an input": lambda x: write_report(fit_adapter(), x, "report.html", images=1),
    "at most 48": lambda x: write_report(fit_adapter(), x, "report.html", images=49),
    "is a directory": lambda x: write_report(fit_adapter(), x, ".", overwrite=True),
    "cannot be angles": lambda x: write_report(fit_adapter(2), Record(image=x, gaze=90 * x[:, :2]), "report.html"),
    r"must end in \.png": lambda x: demo("demo.html"),
}


@pytest.mark.parametrize(("message", "call"), INVALID_CALLS.items(), ids=INVALID_CALLS)
def test_invalid_input_raises_and_writes_nothing(message, call):
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        call(torch.randn(5, 4))
    assert not list(Path().iterdir())
