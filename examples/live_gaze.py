"""Show nine points, calibrate to them, and then draw where you look. Escape quits.

    python examples/live_gaze.py                       # the default camera and a pretrained model from the Hub
    python examples/live_gaze.py --model my-model --source recording.mp4

Needs the `faces` extra and Tk. Look at each point while it is shown.
"""

import argparse
import tkinter as tk
from itertools import islice, product

from PIL import Image, ImageTk

from gazeadapt.commands import open_model
from gazeadapt.datasets import Video, Webcam
from gazeadapt.gaze import Camera, GazeTracker, draw_gaze

GRID = list(product([0.1, 0.5, 0.9], repeat=2))  # (y, x), as fractions of the window
PREVIEW_SIZE = (320, 240)


class Window:
    """A full-screen canvas. `is_open` becomes False when the user quits."""

    def __init__(self):
        self.root, self.is_open = tk.Tk(), True
        self.width, self.height = self.root.winfo_screenwidth(), self.root.winfo_screenheight()
        self.root.attributes("-fullscreen", True)
        self.root.bind("<Escape>", self.request_close)
        self.root.protocol("WM_DELETE_WINDOW", self.request_close)
        # A mid-grey background keeps the light on the face the same during and after calibration.
        self.canvas = tk.Canvas(self.root, width=self.width, height=self.height, bg="grey40", highlightthickness=0)
        self.canvas.pack()
        self.targets = [(x * self.width, y * self.height) for y, x in GRID]
        self.preview = None  # Tk does not keep a reference to an image

    def request_close(self, event=None):
        self.is_open = False

    def draw(self, message, point=None, radius=20, colour="white", frame=None):
        self.canvas.delete("all")
        for x, y in self.targets:
            self.canvas.create_text(x, y, text="+", fill="grey70")
        if frame is not None:
            image = Image.fromarray(frame)
            image.thumbnail(PREVIEW_SIZE)
            self.preview = ImageTk.PhotoImage(image)
            self.canvas.create_image(0.3 * self.width, 0.7 * self.height, image=self.preview)
        if point is not None:
            x, y = point
            self.canvas.create_oval(x - radius, y - radius, x + radius, y + radius, fill=colour, width=0)
        self.canvas.create_text(self.width / 2, 0.3 * self.height, text=message, fill="white", font=("", 16))
        self.root.update()


def generate_samples(window, frames, frames_per_point):
    """Show each target, and yield (frame, point). The first third has no point, because the eyes are still moving."""
    for number, target in enumerate(window.targets, 1):
        for index, frame in enumerate(islice(frames, frames_per_point)):
            window.draw(f"Look at the dot ({number} of 9)", target, radius=24 - 18 * index / frames_per_point)
            if not window.is_open:
                raise SystemExit
            yield frame, target if index >= frames_per_point // 3 else None


def show_gaze(window, frames, tracker):
    for frame in frames:
        faces = tracker(frame)
        nearest = min(faces, key=lambda face: face.head.centre[2], default=None)
        message = f"Held-out error: {tracker.screen.error:.0f} pixels. Escape quits." if faces else "No face"
        window.draw(message, nearest.point if faces else None, colour="orange", frame=draw_gaze(frame, faces))
        if not window.is_open:
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ptgaze-eth-xgaze-resnet18", help="a reference model or a saved model")
    parser.add_argument("--source", default="0", help="a camera index or a video file")
    parser.add_argument("--camera", help="the camera's calibration file")
    parser.add_argument("--frames-per-point", type=int, default=45)
    parser.add_argument("--smoothing", type=float, default=0.7)
    arguments = parser.parse_args()

    camera = Camera.load(arguments.camera) if arguments.camera else None
    tracker = GazeTracker(open_model(arguments.model), camera, smoothing=arguments.smoothing)
    frames = iter(Webcam(int(arguments.source)) if arguments.source.isdecimal() else Video(arguments.source))
    window = Window()
    try:
        tracker.calibrate(generate_samples(window, frames, arguments.frames_per_point))
        print(f"Held-out error: {tracker.screen.error:.0f} pixels")
        show_gaze(window, frames, tracker)
    finally:
        window.root.destroy()


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as error:
        raise SystemExit(str(error)) from error
