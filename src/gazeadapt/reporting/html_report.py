"""write_report: one HTML page that shows what an adaptation did."""

from base64 import b64encode
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from statistics import fmean
from typing import Any

from gazeadapt._data.labels import LabelFn
from gazeadapt._extras import import_extra
from gazeadapt._files import check_output_path, write_bytes_atomically
from gazeadapt.ensemble.resolving import resolve_predictor
from gazeadapt.hub.remote import PathLike
from gazeadapt.reporting import plots
from gazeadapt.reporting.evaluation import score_predictions
from gazeadapt.reporting.gallery import Gallery, Thumbnail
from gazeadapt.reporting.metrics import Metric, compute_error, get_metric_name, get_title
from gazeadapt.reporting.predictions import Predictions, collect_predictions
from gazeadapt.reporting.scores import Evaluation, describe_evaluation, tabulate_people

MAX_OUTPUTS, MAX_LAYERS, MAX_NAME_LENGTH = 4, 400, 120


def write_report(
    adapter: Any,
    data: Any,
    path: PathLike,
    *,
    images: int = 0,
    overwrite: bool = False,
    title: str = "Adaptation report",
    metric: Metric | None = None,
    label_fn: LabelFn | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Evaluation | None:
    """Write one self-contained HTML page on what `adapter.fit` found and changed. Needs the `vision` extra.

    Args:
        adapter: A fitted adapter, or any other single model that `evaluate` takes.
        data: Target data, which is read once. If it has labels, the page shows errors too.
        path: The file to write.
        images: How many of the data's images to embed in the page, up to 48.
        overwrite: Whether to replace an existing file.
        title: The page's heading.
        metric: As for `evaluate`. Arrows are drawn only where it is `"angular"`.
        label_fn: Selects the label from a batch.
        seed: Seeds the choice of images, and the resampling for the intervals.
        progress: Whether a long call shows a progress bar.

    Returns:
        What `evaluate` would, or `None` if the data has no labels.
    """
    import_extra("matplotlib", "vision")
    predictor, path, gallery = resolve_predictor(adapter), Path(path).expanduser(), Gallery(images, seed)
    report = getattr(predictor, "report", None)
    check_output_path(path, overwrite)
    options: dict[str, Any] = {"require_labels": label_fn is not None, "gallery": gallery if images else None}
    has_std = hasattr(predictor, "create_baseline") and getattr(report, "members", 1) > 1
    [predictions] = collect_predictions(
        [predictor], data, metric, label_fn, seed, progress, return_std=has_std, **options
    )
    evaluation = None if predictions.labels is None else score_predictions(predictions, seed)
    samples = [_render_sample(thumbnail, predictions) for thumbnail in gallery.list_thumbnails()]
    charts = _render_fit(report) | _render_predictions(predictions)
    page = _render_page(title=title, report=report, evaluation=evaluation, samples=samples, **charts)
    # A file name that is not valid UTF-8 reaches Python with surrogates, which cannot be encoded.
    write_bytes_atomically(path, page.encode(errors="replace"), overwrite)
    return evaluation


def _render_page(**context: Any) -> str:
    import jinja2

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["shorten"] = _shorten_name
    environment.globals |= {"describe_evaluation": describe_evaluation, "tabulate_people": tabulate_people}
    template = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    return template.render(context, max_layers=MAX_LAYERS, max_points=plots.MAX_POINTS)


def _shorten_name(name: str) -> str:
    """Reduce an absolute path, of any platform, to its last component, and a long name to its end."""
    path = PureWindowsPath(name)
    name = path.name if path.root else name
    return name if len(name) <= MAX_NAME_LENGTH else f"…{name[-MAX_NAME_LENGTH:]}"


def _render_fit(report: Any) -> dict[str, Any]:
    shifts, history = getattr(report, "layer_shifts", []), getattr(report, "history", {})
    means = {name: fmean(member[name] for member in shifts if name in member) for layers in shifts for name in layers}
    return {
        "layer_rows": [[name, str(index), f"{mean:.3f}"] for index, (name, mean) in enumerate(means.items(), 1)],
        "shift_charts": {"Shift by layer": _render_chart(plots.draw_shifts, shifts)} if len(means) > 1 else {},
        "history_charts": {
            f"The {name} by step": _render_chart(plots.draw_history, name, values) for name, values in history.items()
        },
    }


def _render_predictions(predictions: Predictions) -> dict[str, Any]:
    after = predictions.after.flatten(1)
    changes = (after - (after.mean(0) if predictions.before is None else predictions.before.flatten(1))).abs().mean(0)
    columns = sorted(changes.argsort(descending=True, stable=True)[:MAX_OUTPUTS].tolist())
    return {
        "predictions": predictions,
        "metric_title": get_title(get_metric_name(predictions.metric)),
        "arrows": plots.list_arrows(predictions),
        "output_charts": {
            f"Predictions of output {column}": _render_chart(plots.draw_predictions, predictions, column)
            for column in columns
        },
        "uncertainty_charts": {
            f"{title}, by uncertainty": _render_chart(plots.draw_deciles, title, series)
            for title, series in plots.group_by_uncertainty(predictions).items()
        },
    }


def _render_sample(thumbnail: Thumbnail, predictions: Predictions) -> tuple[str, str, str]:
    """Return the sample's name, its error as text, and its image."""
    (height, width, _), rows, error = thumbnail.pixels.shape, [thumbnail.row], ""
    if predictions.labels is not None and isinstance(metric := predictions.metric, str):
        error = f", error {compute_error(predictions.after[rows], predictions.labels[rows], metric):.3g}"
        error += "°" * (metric == "angular")
    size = 2, 2 * min(max(height / width, 0.25), 2)
    image = _render_chart(plots.draw_sample, thumbnail, predictions, size=size, dpi=128)
    return thumbnail.name or f"sample {thumbnail.row}", error, image


def _render_chart(
    draw: Callable[..., None], *content: Any, size: tuple[float, float] = (4.2, 3), dpi: int = 180
) -> str:
    with plots.create_figure(*size) as figure:
        draw(figure.add_subplot(), *content)
        return f"data:image/png;base64,{b64encode(plots.encode_png(figure, dpi)).decode()}"
