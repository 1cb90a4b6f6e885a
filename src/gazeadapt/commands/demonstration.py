"""The demo command: adaptation, calibration and a stream, on simulated eyes."""

from typing import Any

import torch
from torch import Tensor, nn

from gazeadapt._extras import import_extra
from gazeadapt._files import write_bytes_atomically
from gazeadapt.commands.outputs import check_output_file
from gazeadapt.datasets import cheap_camera, render_eyes
from gazeadapt.ensemble import train_source
from gazeadapt.gaze import angular_error
from gazeadapt.hub.remote import PathLike
from gazeadapt.reporting import evaluate, plots, write_report
from gazeadapt.reporting.gallery import Gallery
from gazeadapt.reporting.predictions import Predictions, collect_predictions
from gazeadapt.source_free import SourceFreeAdapter

EPOCHS, SHOWN_IMAGE_COUNT, DIM_GAIN = 16, 6, 0.4
USER_GAIN, USER_OFFSET = (1.2, 0.85), (0.07, -0.09)  # the simulated user's true gaze, from the apparent one
SEGMENT_LENGTH, WINDOW = 300, 20  # in frames


def demo(output: PathLike = "demo.png", *, overwrite: bool = False) -> None:
    """Train on simulated eyes; adapt to a new camera, calibrate a user, follow a change of light; print the errors.

    Args:
        output: The PNG to write. The HTML report goes beside it.
        overwrite: Whether to replace those two files.
    """
    import_extra("matplotlib", "vision")
    image_path = check_output_file(output, [".png"], [], overwrite)
    report_path = check_output_file(image_path.with_suffix(".html"), [".html"], [], overwrite)
    print("All data in this demo is simulated. Errors are in degrees.")
    ensemble = train_source(_build_network, render_eyes(3000), EPOCHS, keep=5, lr=1e-3, batch_size=50)
    images, gaze = render_eyes(500, seed=1)
    print(f"On the training camera: {evaluate(ensemble.merge(), (images, gaze), metric='angular').error:.2f}")

    target = cheap_camera(images), gaze
    adapter = SourceFreeAdapter(ensemble).fit(cheap_camera(render_eyes(100, seed=2)[0], seed=1))
    title = "Demo: simulated eyes, simulated change of camera"
    write_report(adapter, target, report_path, images=10, overwrite=overwrite, title=title, metric="angular")
    gallery = Gallery(SHOWN_IMAGE_COUNT, seed=0)
    [adapted] = collect_predictions([adapter], target, "angular", gallery=gallery)
    calibrated, streamed = _calibrate_user(adapter, *target), _stream_frames(SourceFreeAdapter(ensemble))
    panels = {"New camera, no labels": adapted, "New user, nine labels": calibrated, "Changing light": streamed}

    with plots.create_figure(10.4, 4.8) as figure:
        figure.suptitle("Simulated eyes: the mean error before and after", fontsize="x-large")
        top, bottom = figure.subfigures(2, height_ratios=(1, 2.4))
        for axes, thumbnail in zip(top.subplots(1, SHOWN_IMAGE_COUNT), gallery.list_thumbnails(), strict=True):
            plots.draw_sample(axes, thumbnail, adapted)
        top.legend(*axes.get_legend_handles_labels(), loc="outside right center")
        for axes, (name, predictions) in zip(bottom.subplots(1, 3), panels.items(), strict=True):
            assert predictions.before is not None and predictions.labels is not None
            errors = [angular_error(values, predictions.labels) for values in (predictions.before, predictions.after)]
            if predictions is streamed:
                _draw_stream(axes, *errors)
            else:
                plots.draw_predictions(axes, predictions, column=1)
                axes.set(xlabel="true yaw, degrees", ylabel="predicted yaw")
            before, after = (float(values.mean()) for values in errors)
            axes.set_title(f"{name}: {before:.1f}° to {after:.1f}°", fontsize="medium")
            print(f"{name}: {before:.2f} before, {after:.2f} after")
        write_bytes_atomically(image_path, plots.encode_png(figure, dpi=100), overwrite)
    print(f"Wrote {image_path} and {report_path}")


def _build_network() -> nn.Module:
    model = nn.Sequential()
    for inputs, outputs in [(3, 16), (16, 32), (32, 32), (32, 32)]:
        stride = 2 if inputs != outputs else 1
        model.extend([nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()])
    return model.extend([nn.AdaptiveAvgPool2d((3, 5)), nn.Flatten(), nn.Linear(32 * 15, 2)])


def _calibrate_user(adapter: SourceFreeAdapter, images: Tensor, apparent_gaze: Tensor) -> Predictions:
    """Calibrate on the first nine samples, and predict the others."""
    gaze = apparent_gaze * torch.tensor(USER_GAIN) + torch.tensor(USER_OFFSET)
    before = adapter.predict(images[9:])
    after = adapter.calibrate((images[:9], gaze[:9])).predict(images[9:])
    return Predictions("angular", [], after, before, gaze[9:])


def _stream_frames(adapter: SourceFreeAdapter) -> Predictions:
    """Predict one frame at a time, while the light dims for the middle third of the frames."""
    frames, gaze = render_eyes(3 * SEGMENT_LENGTH, seed=3)
    frames[SEGMENT_LENGTH:-SEGMENT_LENGTH] *= DIM_GAIN
    return Predictions("angular", [], adapter.stream().predict(list(frames.split(1))), adapter.predict(frames), gaze)


def _draw_stream(axes: Any, before: Tensor, after: Tensor) -> None:
    axes.axvspan(SEGMENT_LENGTH, 2 * SEGMENT_LENGTH, color="0.92", label="dim light")
    for name, colour, errors in [("fixed model", plots.BEFORE, before), ("stream", plots.AFTER, after)]:
        means = errors.view(-1, WINDOW).mean(1).numpy()
        axes.plot(range(WINDOW // 2, len(errors), WINDOW), means, color=colour, label=name)
    axes.set(xlabel="frame", ylabel="error, degrees", ylim=(0, 1.45 * axes.get_ylim()[1]))
    axes.legend(loc="upper center", ncols=3, fontsize="small", columnspacing=0.8, handlelength=1.2)
