"""Readers beside plain loops over the same files, the frame pipeline, and starting up. The files are made here."""

import json
import os
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import h5py
import numpy as np
import timm
import torch
from torchvision import datasets, transforms

from benchmarks.speed.timing import compare_times, format_duration, measure_seconds, print_cells, resize_images
from gazeadapt.datasets import pixels, read, render_eyes
from gazeadapt.gaze import GazeTracker

COUNT = 500


def read_all(data: object) -> None:
    for index in range(COUNT):
        data[index]


def read_unchecked(reader: object) -> None:
    pixels._checked_jpegs.clear()
    read_all(reader)


def read_hdf5(path: Path) -> None:
    with h5py.File(path) as file:
        images, gaze = file["face_patch"], file["face_gaze"]
        for row in range(COUNT):
            transforms.functional.to_tensor(images[row][..., ::-1].copy()), torch.from_numpy(gaze[row])


def time_readers(root: Path) -> None:
    eyes, gaze = render_eyes(COUNT)
    images = (255 * resize_images(eyes)).byte().permute(0, 2, 3, 1).contiguous().numpy()
    (directory := root / "images/all").mkdir(parents=True)
    for index, image in enumerate(images):
        cv2.imwrite(str(directory / f"{index}.jpg"), image)
    plain = datasets.ImageFolder(directory.parent, transforms.ToTensor())
    reader = read(directory)
    reads = {"JPEGs, first epoch": partial(read_unchecked, reader), "JPEGs, later epochs": partial(read_all, reader)}
    compare_times(partial(read_all, plain), reads)

    (root / "xgaze/train").mkdir(parents=True)
    (root / "xgaze/train_test_split.json").write_text(json.dumps({"train": ["subject0000.h5"]}))
    with h5py.File(path := root / "xgaze/train/subject0000.h5", "w") as file:
        file.create_dataset("face_patch", data=images, chunks=(1, 224, 224, 3), compression="lzf")
        file["face_gaze"] = file["face_head_pose"] = gaze.numpy()
    reader = read(root / "xgaze", "eth-xgaze", split="train")
    compare_times(partial(read_hdf5, path), {"HDF5 rows": partial(read_all, reader)})


def time_tracker(archive: Path) -> None:
    with zipfile.ZipFile(archive) as files:
        small = [
            cv2.imdecode(np.frombuffer(files.read(name), np.uint8), cv2.IMREAD_COLOR_RGB)
            for name in files.namelist()[::3]
        ]
    tracker = GazeTracker(timm.create_model("resnet18", num_classes=2))
    for size in ((384, 288), (1440, 1080)):
        clip = [cv2.resize(frame, size) for frame in small]
        tracker(clip[0])
        time = measure_seconds(lambda clip=clip: [tracker(frame) for frame in clip])
        print_cells(f"`GazeTracker`, {size[0]}x{size[1]}", "", format_duration(time / len(clip)), "")


def time_files() -> None:
    with TemporaryDirectory() as directory:
        time_readers(Path(directory))
    if "GAZEADAPT_DATA" in os.environ:
        time_tracker(Path(os.environ["GAZEADAPT_DATA"], "pointing04_frames.zip"))

    def make_python_call(*arguments: str) -> partial[object]:
        return partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)

    import_all = {"Importing every public name": make_python_call("-c", "from gazeadapt import *")}
    compare_times(make_python_call("-c", "import torch"), import_all, 2)
    compare_times(make_python_call("-c", ""), {"`gazeadapt --help`": make_python_call("-m", "gazeadapt", "--help")})
