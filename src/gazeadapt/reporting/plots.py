"""The charts. Each draws on the axes that it is given.

They hold no names from the data: matplotlib would read a `$` as maths, and its font lacks many scripts.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import torch
from torch import Tensor

from gazeadapt._extras import import_extra
from gazeadapt.gaze import to_vector
from gazeadapt.reporting.gallery import Thumbnail
from gazeadapt.reporting.metrics import compute_error, get_metric_name, get_title
from gazeadapt.reporting.predictions import Predictions

# Orange and blue stay distinct for colour-blind readers, and a label differs in shape.
BEFORE, AFTER, LABEL = "#e69f00", "#0072b2", "#2ee06f"
STYLE = {"axes.spines.top": False, "axes.spines.right": False, "legend.framealpha": 0.7, "legend.edgecolor": "none"}
MAX_POINTS = 1000
MAX_LEVELS = 15
MIN_EXTENT = 0.2  # so that tiny angles are not drawn as large ones
Series = list[tuple[str, str, Tensor]]  # a name, a colour and values


@contextmanager
def create_figure(width: float, height: float) -> Iterator[Any]:
    """Yield a figure, sized in inches, that needs no display and ignores the user's own matplotlib style."""
    with import_extra("matplotlib.style", "vision").context(["default", STYLE]):
        yield import_extra("matplotlib.figure", "vision").Figure(figsize=(width, height), layout="constrained")


def encode_png(figure: Any, dpi: int) -> bytes:
    figure.savefig(buffer := BytesIO(), format="png", dpi=dpi, metadata={"Software": None})
    return buffer.getvalue()


def draw_shifts(axes: Any, members: list[dict[str, float]]) -> None:
    for shifts in members:
        axes.plot(range(1, len(shifts) + 1), list(shifts.values()), "o-", color=BEFORE, markersize=4)
    axes.set(xlabel="layer, from the input", ylabel="shift from the source")
    axes.set_ylim(bottom=-0.03 * axes.get_ylim()[1])
    axes.locator_params(axis="x", integer=True)


def draw_history(axes: Any, name: str, values: list[float]) -> None:
    axes.plot(range(1, len(values) + 1), values, color=AFTER, marker="." if len(values) < 30 else None)
    axes.set(xlabel="step", ylabel=name.replace("_", "-"))
    axes.locator_params(axis="x", integer=True)


def draw_predictions(axes: Any, predictions: Predictions, column: int) -> None:
    """Draw one output before and after: against the label, or as two histograms if there is none."""
    is_angular, width = predictions.metric == "angular", predictions.after[0].numel()

    def select_column(outputs: Tensor) -> Tensor:
        values = outputs.flatten(1)[:, column].double()
        return values.rad2deg() if is_angular else values

    stages = _list_stages(predictions.before, predictions.after)
    series = [(name, colour, select_column(outputs)) for name, colour, outputs in stages]
    if predictions.labels is None:
        edges = torch.histogram(torch.cat([values for _, _, values in series]), 30).bin_edges.numpy()
        for name, colour, predicted in series:
            axes.hist(predicted.numpy(), edges, histtype="stepfilled", color=colour, alpha=0.55, label=name)
        axes.set(xlabel="prediction", ylabel="samples")
        axes.locator_params(axis="y", integer=True)
    else:
        rows = torch.randperm(len(predictions.after), generator=torch.Generator().manual_seed(0))[:MAX_POINTS]
        labels = select_column(predictions.labels)[rows].numpy()
        # Labels on a grid fall in columns, where one series would hide the other.
        offset = 0.012 * (labels.max() - labels.min()) * (len(series) > 1 and len(set(labels)) <= MAX_LEVELS)
        for shift, (name, colour, predicted) in zip((-offset, offset), series, strict=False):
            axes.scatter(labels + shift, predicted[rows].numpy(), 9, colour, alpha=0.6, linewidths=0, label=name)
        axes.plot(*[[labels.min(), labels.max()]] * 2, color="black", linewidth=0.8)
        axes.set(xlabel="label", ylabel="prediction")
    axes.set_title(("Pitch, degrees", "Yaw, degrees")[column] if is_angular and width == 2 else f"Output {column}")
    axes.legend(markerscale=2)


def group_by_uncertainty(predictions: Predictions) -> dict[str, Series]:
    """Return, by title, the deviation and the error in each decile of the members' deviation before adapting."""
    if (labels := predictions.labels) is None or predictions.std_before is None or predictions.std_after is None:
        return {}
    deciles = predictions.std_before.argsort(stable=True).tensor_split(min(10, len(labels)))
    metric, std_before = predictions.metric, None if predictions.before is None else predictions.std_before
    is_angular = metric == "angular"
    return {
        "Standard deviation" + ", degrees" * is_angular: [
            (name, colour, torch.stack([(std.rad2deg() if is_angular else std)[rows].mean() for rows in deciles]))
            for name, colour, std in _list_stages(std_before, predictions.std_after)
        ],
        get_title(get_metric_name(metric)): [
            (name, colour, torch.tensor([compute_error(values[rows], labels[rows], metric) for rows in deciles]))
            for name, colour, values in _list_stages(predictions.before, predictions.after)
        ],
    }


def draw_deciles(axes: Any, title: str, series: Series) -> None:
    """Draw one entry of `group_by_uncertainty`."""
    for name, colour, values in series:
        percentiles = (torch.arange(len(values)) + 0.5) * 100 / len(values)
        axes.plot(percentiles.numpy(), values.numpy(), "o-", color=colour, markersize=4, label=name)
    axes.set(title=title, xlabel="percentile of the deviation before adapting", xlim=(0, 100))
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.legend()


def draw_sample(axes: Any, thumbnail: Thumbnail, predictions: Predictions) -> None:
    """Draw the image, with an arrow for each prediction of gaze, and a ring where the label's arrow would end."""
    height, width = thumbnail.pixels.shape[:2]
    axes.imshow(thumbnail.pixels.numpy(), extent=(-width / 2, width / 2, height / 2, -height / 2))
    axes.set(autoscale_on=False)
    axes.set_axis_off()
    if not (tips := [(name, colour, to_vector(angles)[:, :2]) for name, colour, angles in list_arrows(predictions)]):
        return
    # One scale for all the samples, at which the longest arrow just fits.
    extent = torch.cat([vectors for _, _, vectors in tips]).abs().amax(0).clamp_min(MIN_EXTENT)
    scale, shaft = 0.46 * (torch.tensor([width, height]) / extent).min(), max(height, width) / 55
    shape = {"width": shaft, "head_width": 3.5 * shaft, "head_length": 3 * shaft, "length_includes_head": True}
    for name, colour, vectors in sorted(tips, key=lambda tip: -tip[2][thumbnail.row].norm()):  # the shortest on top
        x, y = (scale * vectors[thumbnail.row]).tolist()
        if name == "label":
            axes.plot(x, y, "o", color=colour, fillstyle="none", markersize=9, markeredgewidth=2, label=name)
        else:
            axes.arrow(0, 0, x, y, facecolor=colour, edgecolor="white", linewidth=0.5, label=name, **shape)


def list_arrows(predictions: Predictions) -> Series:
    """Return the angles to draw, which are none unless the output is one gaze."""
    if predictions.metric != "angular" or predictions.after.ndim != 2:
        return []
    labels = [] if predictions.labels is None else [("label", LABEL, predictions.labels)]
    return labels + _list_stages(predictions.before, predictions.after)


def _list_stages(before: Tensor | None, after: Tensor) -> Series:
    return ([] if before is None else [("before", BEFORE, before)]) + [("after", AFTER, after)]
