"""Small data sets in the real layouts. The images are simulated eyes, even where the layout holds faces.

Each writer takes a directory, `people=`, `images=` (per person), `size=` and `seed=`, and returns a `DatasetFixture`.
The conventions are implemented here independently of the readers.
"""

import json
import sys
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat
from scipy.spatial.transform import Rotation

from gazeadapt.datasets import render_eyes

FRAME = (320, 240)
CAMERA = np.array([[420.0, 0, 158], [0, 425, 123], [0, 0, 1]])


@dataclass
class DatasetFixture:
    """`read(path, **options)` gives these samples in this order. Pixels are (N, H, W, 3) RGB."""

    path: Path
    pixels: np.ndarray
    people: list
    values: dict
    options: dict = field(default_factory=dict)

    def group_rows(self):
        """Each person's name and row indices."""
        return [(person, np.flatnonzero(np.array(self.people) == person)) for person in dict.fromkeys(self.people)]


def simulate_samples(directory, person, keys=("gaze", "head"), *, people=2, images=3, size=48, seed=0):
    eyes, gaze = render_eyes(people * images, seed)
    shape = (size, size) if isinstance(size, int) else size[::-1]
    pixels = np.stack([cv2.resize(eye, shape) for eye in (eyes * 255).round().byte().permute(0, 2, 3, 1).numpy()])
    gaze = gaze.double().numpy()
    head = np.random.default_rng(seed).uniform(-0.3, 0.3, gaze.shape)
    values = {"gaze": gaze, "head": head, "point": gaze[:, ::-1] * (-6, 12) - (0, 7)}
    Path(directory).mkdir(parents=True, exist_ok=True)
    names = [person.format(index + 1) for index in range(people) for _ in range(images)]
    return DatasetFixture(Path(directory), pixels, names, {key: values[key] for key in keys})


def make_parent(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def save_image(path, pixels):
    Image.fromarray(np.ascontiguousarray(pixels)).save(make_parent(path), quality=100, subsampling=0)


def write_lines(path, lines):
    make_parent(path).write_text("\n".join(lines), encoding="utf-8")


def write_video(path, frames, fps=25, codec="png", configure=None, container_options=None, **options):
    """The default codec is lossless. `configure` may set the stream's metadata before the first frame."""
    av = pytest.importorskip("av")
    with av.open(make_parent(path), "w", container_options=container_options) as container:
        stream = container.add_stream(codec, Fraction(fps), options=options)
        context = stream.codec_context
        context.height, context.width = frames[0].shape[:2]
        context.pix_fmt = {"png": "rgb24", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        if configure:
            configure(stream)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        container.mux(stream.encode())
    return path


def join_numbers(numbers, separator=","):
    return separator.join(map(str, np.ravel(numbers)))


def to_direction(angles):
    pitch, yaw = np.transpose(angles)
    return -np.stack([np.cos(pitch) * np.sin(yaw), np.sin(pitch), np.cos(pitch) * np.cos(yaw)], -1)


def to_head_rotation(angles):
    return Rotation.from_euler("YX", [angles[1], -angles[0]])


def paste_in_frame(face, x, y, height, width):
    frame = np.full((height, width, 3), 90, np.uint8)
    frame[y : y + face.shape[0], x : x + face.shape[1]] = face
    return frame


def write_image_directory(directory, **options):
    fixture = simulate_samples(directory, "person{}", (), **options)
    for row, person in enumerate(fixture.people):
        save_image(fixture.path / f"{person}/{row}.png", fixture.pixels[row])
    return fixture


def write_csv_directory(directory, **options):
    fixture = write_image_directory(directory, **options)
    fixture.values = simulate_samples(directory, "", ["gaze"], **options).values
    rows = [
        f"{person}/{row}.png,{join_numbers(fixture.values['gaze'][row])},{person}"
        for row, person in enumerate(fixture.people)
    ]
    write_lines(fixture.path / "labels.csv", ["file,pitch,yaw,person", *rows, ""])
    return fixture


def write_video_dataset(directory, **options):
    fixture = simulate_samples(directory, "clip", (), **options)
    fixture.path = write_video(fixture.path / "clip.mov", fixture.pixels)
    return fixture


def write_eth_xgaze(directory, **options):
    """The subset `test` holds the first person again, without gaze."""
    fixture = simulate_samples(directory, "subject{:04}", **options)
    subsets = {"train": fixture.group_rows(), "test": fixture.group_rows()[:1], "test_person_specific": []}
    for subset, people in subsets.items():
        for person, rows in people:
            with h5py.File(make_parent(fixture.path / subset / f"{person}.h5"), "w") as file:
                faces = fixture.pixels[rows][..., ::-1]
                file.create_dataset("face_patch", data=faces, chunks=(1, *faces.shape[1:]), compression="lzf")
                file["face_head_pose"] = fixture.values["head"][rows]
                file["cam_index"] = rows[:, None] % 18
                if subset == "train":
                    file["face_gaze"] = fixture.values["gaze"][rows]
    split_files = {subset: [f"{person}.h5" for person, _ in people] for subset, people in subsets.items()}
    write_lines(fixture.path / "train_test_split.json", [json.dumps(split_files)])
    fixture.options = {"split": "train"}
    return fixture


def write_mpiifacegaze_normalised(directory, **options):
    fixture = simulate_samples(directory, "p{:02}", **options)
    for person, rows in fixture.group_rows():
        with h5py.File(fixture.path / f"{person}.mat", "w", userblock_size=512) as file:
            file["Data/data"] = fixture.pixels[rows][..., ::-1].transpose(0, 3, 1, 2).astype(np.float32)
            file["Data/label"] = np.hstack(
                [fixture.values["gaze"][rows], fixture.values["head"][rows], np.ones((len(rows), 12))]
            )
    return fixture


def write_mpiifacegaze_repacked(directory, **options):
    fixture = simulate_samples(directory, "p{:02}", **options)
    fixture.path /= "MPIIFaceGaze.h5"
    with h5py.File(fixture.path, "w") as file:
        for person, rows in fixture.group_rows():
            for index, row in enumerate(rows):
                file[f"{person}/image/{index:04}"] = fixture.pixels[row, :, :, ::-1]
                file[f"{person}/gaze/{index:04}"] = fixture.values["gaze"][row]
                file[f"{person}/pose/{index:04}"] = fixture.values["head"][row]
    return fixture


def write_faze(directory, **options):
    """GazeCapture as ST-ED prepares it."""
    fixture = simulate_samples(directory, "{:05}", **options)
    fixture.path /= "GazeCapture.h5"
    with h5py.File(fixture.path, "w") as file:
        for person, rows in fixture.group_rows():
            file[f"{person}/pixels"] = fixture.pixels[rows]
            labels = [fixture.values["gaze"][rows], fixture.values["head"][rows], np.zeros((len(rows), 4))]
            file[f"{person}/labels"] = np.hstack(labels).astype(np.float32)
    return fixture


def write_gaze360(directory, **options):
    """Each sample occurs in every split, as another frame. One more training row is a head seen from behind."""
    fixture = simulate_samples(directory, "rec_{:03}/000007", ["gaze"], **options)
    side, count = fixture.pixels.shape[1], len(fixture.people)
    recordings = [person[:7] for person, _ in fixture.group_rows()]
    rows = [*range(count)] * 3 + [0]
    for frame, row in enumerate(rows):
        head = paste_in_frame(fixture.pixels[row], side // 4, side // 2, 2 * side, 2 * side)
        save_image(fixture.path / f"imgs/{fixture.people[row][:7]}/head/000007/{frame:06}.jpg", head)
    head_box = np.array([0.3, 0.2, 0.12, 0.1])
    # Narrower than it is tall, so the square around it is the face.
    inside = np.array([side // 4 + 0.1 * side, side // 2, 0.8 * side, side]) / (2 * side)
    face_box = inside * np.tile(head_box[2:], 2) + [*head_box[:2], 0, 0]
    table = {
        "recordings": np.array(recordings, object),
        "splits": np.array(["train", "val", "test", "unused"], object),
        "recording": [recordings.index(fixture.people[row][:7]) for row in rows],
        "person_identity": [7] * len(rows),
        "frame": np.arange(len(rows)),
        "split": [*np.repeat([0, 1, 2], count), 0],
        "gaze_dir": to_direction([*fixture.values["gaze"][rows[:-1]], (0.1, 2.8)]) * (-1, -1, 1),
        "person_head_bbox": [head_box] * len(rows),
        "person_face_bbox": [face_box] * (len(rows) - 1) + [[-1] * 4],
    }
    savemat(fixture.path / "metadata.mat", table)
    fixture.options = {"split": "train"}
    return fixture


def render_frame(fixture, row):
    """A frame whose normalised patch is that row's, with the head's rotation, its centre and the target in mm."""
    virtual_rotation = Rotation.from_euler("zyx", np.random.default_rng(row).uniform(-0.1, 0.1, 3)).as_matrix()
    side, distance = fixture.pixels.shape[1], 700
    focal, principal_point = 960 * distance / 600 * side / 224, 112.5 * side / 224 - 0.5
    warp = (
        np.array([[focal, 0, principal_point], [0, focal, principal_point], [0, 0, 1]])
        @ virtual_rotation
        @ np.linalg.inv(CAMERA)
    )
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    frame = cv2.warpPerspective(fixture.pixels[row], warp, FRAME, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    centre = distance * virtual_rotation[2]
    target = centre + 500 * virtual_rotation.T @ to_direction(fixture.values["gaze"][row])
    return frame, virtual_rotation.T @ to_head_rotation(fixture.values["head"][row]).as_matrix(), centre, target


def write_mpiifacegaze(directory, **options):
    fixture = simulate_samples(directory, "p{:02}", **options)
    for person, rows in fixture.group_rows():
        lines = []
        for row in rows:
            frame, rotation, centre, target = render_frame(fixture, row)
            save_image(fixture.path / f"{person}/day01/{row:04}.jpg", frame)
            numbers = [*[100] * 14, *Rotation.from_matrix(rotation).as_rotvec(), *centre - 20, *centre, *target]
            lines.append(f"day01/{row:04}.jpg {join_numbers(numbers, ' ')} {['left', 'right'][row % 2]}")
        write_lines(fixture.path / f"{person}/{person}.txt", lines)
        camera = {"cameraMatrix": CAMERA, "distCoeffs": np.zeros((1, 5))}
        savemat(make_parent(fixture.path / f"{person}/Calibration/Camera.mat"), camera)
    return fixture


def write_eyediap(directory, target="CS", **options):
    """Samples are every third frame from frame 9. Frames 0, 3 and 6 have no target, no head pose and a blink."""
    fixture = simulate_samples(directory, "p{}", **options)
    flip, shift = np.diag([1.0, -1, -1]), np.array([0, 0, 1.0])

    def to_world(point):
        return flip @ (point / 1000 - shift)

    for person, rows in fixture.group_rows():
        session = fixture.path / f"Data/{person[1:]}_A_{target}_S"
        renders = [render_frame(fixture, row) for row in [rows[0]] * 3 + [*rows]]
        heads, eyes, targets, states = ["Frame;R;T"], ["Frame;eyes"], ["Frame;target"], []
        for frame in range(3 * len(renders)):
            _, rotation, centre, point = renders[frame // 3]
            pose = [*(flip @ rotation @ flip).ravel(), *to_world(centre) - (0, 0.02, 0)]
            heads.append(f"{frame}" if frame == 3 else f"{frame};{join_numbers(pose, ';')}")
            balls = [to_world(centre) + np.array([x, 0.02, 0]) for x in (0.03, -0.03)]
            eyes.append(f"{frame};{join_numbers([100] * 12, ';')};{join_numbers(balls, ';')}")
            point = (to_world(point) if target == "FT" else point / 1000) * (frame > 0)
            targets.append(
                f"{frame};{join_numbers([100] * (6 if target == 'FT' else 2), ';')};{join_numbers(point, ';')}"
            )
            states.append(f"{frame}\t{'BK' if frame == 6 else 'OK'}")
        blank = np.zeros_like(renders[0][0])
        write_video(session / "rgb_vga.mov", [frame for render in renders for frame in (render[0], blank, blank)], 30)
        write_lines(session / "head_pose.txt", heads)
        write_lines(session / "eye_tracking.txt", eyes)
        write_lines(session / ("ball_tracking.txt" if target == "FT" else "screen_coordinates.txt"), targets)
        write_lines(fixture.path / f"Annotations/GazeState/GazeStateExport/Data/{session.name}/gaze_state.txt", states)
        blocks = {"resolution": [FRAME], "intrinsics": CAMERA, "R": flip, "T": shift}
        lines = [
            line for name, block in blocks.items() for line in [f"[{name}]", *(join_numbers(row, ";") for row in block)]
        ]
        write_lines(session / "rgb_vga_calibration.txt", lines)
    fixture.options = {"every": 3} | ({"sessions": "ball"} if target == "FT" else {})
    return fixture


def write_mpiigaze(directory, **options):
    """Always 36 x 60 and grey. Odd rows are right eyes, and each person's last sample is alone in its day."""
    fixture = simulate_samples(directory, "p{:02}", **options | {"size": (36, 60)})
    fixture.pixels = fixture.pixels[..., 1:2].repeat(3, 3)
    for person, rows in fixture.group_rows():
        listed = []
        for day, day_rows in [
            (day, day_rows) for day, day_rows in [("day01", rows[:-1]), ("day02", rows[-1:])] if len(day_rows)
        ]:
            data = {}
            for side, sign in [("left", 1), ("right", -1)]:
                gaze, head = (fixture.values[key][day_rows] * (1, sign) for key in ("gaze", "head"))
                is_listed = (day_rows % 2 == (side == "right"))[:, None, None]
                pose = [to_head_rotation(angles).as_rotvec() for angles in head]
                data[side] = {
                    "image": fixture.pixels[day_rows, :, ::sign, 0] * is_listed,
                    "gaze": to_direction(gaze),
                    "pose": pose,
                }
            names = np.array([f"{row:04}.jpg" for row in day_rows], object)[:, None]
            savemat(
                make_parent(fixture.path / f"Data/Normalized/{person}/{day}.mat"), {"data": data, "filenames": names}
            )
            listed += [f"{day}/{row:04}.jpg {['left', 'right'][row % 2]}" for row in day_rows]
        write_lines(fixture.path / f"Evaluation Subset/sample list for eye image/{person}.txt", listed)
    return fixture


def write_rt_gene(directory, **options):
    """Each person has one more label, whose image is missing."""
    fixture = simulate_samples(directory, "s{:03}", **options)
    for person, rows in fixture.group_rows():
        lines = ["0, [0.1, 0.1], [0.2, 0.2], 1500000000.5"]
        for row in rows:
            save_image(fixture.path / f"{person}_glasses/inpainted/face/face_{row + 1:06}_rgb.png", fixture.pixels[row])
            head, gaze = (join_numbers(fixture.values[key][row, ::-1], ", ") for key in ("head", "gaze"))
            lines.append(f"{row + 1}, [{head}], [{gaze}], 1500000001.5")
        write_lines(fixture.path / f"{person}_glasses/label_combined.txt", lines)
    return fixture


def write_columbia(directory, **options):
    """Angles are rounded to whole degrees. The head's yaw keeps up to 100 names a person apart and in order."""
    fixture = simulate_samples(directory, "{:04}", **options)
    side = fixture.pixels.shape[1]
    height = 2 * round(side / 0.63 / 2)
    fixture.values["gaze"] = np.deg2rad(np.rad2deg(fixture.values["gaze"]).round())
    for person, rows in fixture.group_rows():
        for pose, row in enumerate(rows):
            fixture.values["head"][row] = 0, np.deg2rad(-pose)
            pitch, yaw = (round(angle) for angle in np.rad2deg(fixture.values["gaze"][row]))
            frame = paste_in_frame(
                fixture.pixels[row], round(0.42 * height), round(0.13 * height), height, height * 3 // 2
            )
            save_image(fixture.path / f"{person}/{person}_2m_{pose}P_{pitch}V_{-yaw}H.jpg", frame)
    return fixture


def write_gazecapture(directory, **options):
    """Everyone is in the split `test`, and has one more frame with no face."""
    fixture = simulate_samples(directory, "{:05}", ["point"], **options)
    side = fixture.pixels.shape[1]
    for person, rows in fixture.group_rows():
        names = [f"{index:05}.jpg" for index in range(len(rows) + 1)]
        for name, row in zip(names[1:], rows, strict=True):
            save_image(
                fixture.path / person / "frames" / name, paste_in_frame(fixture.pixels[row], 5, 11, 3 * side, 2 * side)
            )
        valid, (x, y) = [0] + [1] * len(rows), fixture.values["point"][rows].T
        box = {"X": 5.2, "Y": 11.9, "W": side, "H": side, "IsValid": 1}
        files = {
            "info": {"Dataset": "test", "DeviceName": "iPhone 6", "TotalFrames": len(names)},
            "frames": names,
            "appleFace": {key: [value * flag for flag in valid] for key, value in box.items()},
            "faceGrid": {"IsValid": valid},
            "dotInfo": {"XCam": [0, *x], "YCam": [0, *y]},
        }
        for name, content in files.items():
            write_lines(fixture.path / person / f"{name}.json", [json.dumps(content)])
    fixture.values["face_size"] = np.full(len(fixture.people), 0.5)
    fixture.options = {"split": "test"}
    return fixture


def write_rgbdgaze(directory, **options):
    """Frames are stored sideways. Each person has one more label, whose image is missing."""
    fixture = simulate_samples(directory, "P{}", ["point"], **options)
    side = fixture.pixels.shape[1]
    write_lines(fixture.path / "iphone_spec.csv", ["Name,w_pt,h_pt,w_cm,h_cm", "iPhone12 Pro,390,844,6.45,13.96"])
    for person, rows in fixture.group_rows():
        session = fixture.path / person / "decoded/sitting"
        lines = ["uid,bbox_x,bbox_y,bbox_w,bbox_h,gt_x_pt,gt_y_pt,device,imu_x,imu_y,imu_z"]
        lines.append("0,1,1,9,9,5.5,5.5,iPhone 12 Pro,0,0,0")
        for row in rows:
            save_image(
                session / f"rgb/{row + 1}.jpg",
                np.rot90(paste_in_frame(fixture.pixels[row], 5, 11, 3 * side, 2 * side), -1),
            )
            x, y = fixture.values["point"][row]
            point = join_numbers([390 * (x / 6.45 + 0.5), -844 * y / 13.96])
            lines.append(f"{row + 1},5,11,{side},{side + 1},{point},iPhone 12 Pro,0,-1,0")
        write_lines(session / "label.csv", lines)
    fixture.values["face_size"] = np.full(len(fixture.people), 0.5)
    return fixture


HEADERS = {
    "mpiifacegaze": "Face Left Right Origin WhichEye 3DGaze 3DHead 2DGaze 2DHead Rmat Smat GazeOrigin",
    "mpiigaze": "Image Origin WhichEye 3DGaze 3DHead 2DGaze 2DHead Rmat Smat GazeOrigin",
    "eyediap": "Face Left Right metapath 3DGaze 3DHead 2DGaze 2DHead Rvec Svec GazeOrigin",
    "gaze360": "Face Left Right Origin 3DGaze 2DGaze",
    "rt-gene": "Face Left Right Origin 3DGaze 3DHead 2DGaze 2DHead",
    "eth-xgaze": "face gaze head origin cam_index frame_index normmat",
    "eth-xgaze-test": "face head origin cam_index frame_index normmat",
    "gazecapture": "Face Left Right Grid Xcam,Ycam Xdot,Ydot Device",
    "screen-points": "Face Left Right Grid Origin whicheye 2DPoint HeadRot HeadTrans ratio FaceCorner LeftEyeCorner "
    "RightEyeCorner",
    "pnp-ga": "face gaze2d head2d origin gaze3d head3d",
    "unrega": "Face 2DGaze 2DHead ",
}


def write_label_files(directory, layout="mpiifacegaze", **options):
    """Image/ and Label/, with one of `HEADERS`. Gaze360 has train.label; the others have a file for each person."""
    person = {"gaze360": "rec_{:03}/000007", "gazecapture": "{:05}", "rt-gene": "s{:03}"}.get(layout, "p{:02}")
    keys = {"gaze360": ["gaze"], "gazecapture": ["point"], "eth-xgaze-test": ["head"], "screen-points": []}
    fixture = simulate_samples(directory, person, ("gaze", "head", "point"), **options)
    pitch_first = layout in ("eth-xgaze", "eth-xgaze-test", "unrega")
    files = {}
    for row, person in enumerate(fixture.people):
        gaze, head, point = (values[row] for values in fixture.values.values())
        if layout in ("eyediap", "pnp-ga"):
            x, y, z = to_direction(head)  # their head's z points out of the face
            head = np.array([np.arcsin(y), np.arctan2(x, z)])
        name = {"gaze360": "train/Face", "rt-gene": f"{person}_glasses/original/face"}.get(layout, f"{person}/face")
        save_image(fixture.path / f"Image/{name}/{row + 1}.jpg", fixture.pixels[row])
        vector = to_direction(gaze) * ((-1, -1, 1) if layout == "gaze360" else 1)
        fields = {"origin": f"{person[:7]}/head/000007/{row:06}.jpg", "whicheye": "left", "device": "iPhone 6"}
        for columns, value in {
            "face image": f"{name}/{row + 1}.jpg".replace("/", "\\" if row % 2 else "/"),
            "gaze 2dgaze gaze2d": join_numbers(gaze if pitch_first else gaze[::-1]),
            "head 2dhead head2d": join_numbers(head if pitch_first else head[::-1]),
            "3dgaze gaze3d": join_numbers(vector),
            "xcam,ycam": join_numbers(point),
        }.items():
            fields |= dict.fromkeys(columns.split(), value)
        line = " ".join(fields.get(column, "0.1,0.2,0.3") for column in HEADERS[layout].lower().split())
        file = {"gaze360": "train", "gazecapture": f"test/{person}"}.get(layout, person)
        files.setdefault(file, [HEADERS[layout]]).append(line)
    for file, lines in files.items():
        write_lines(fixture.path / f"Label/{file}.label", lines)
    fixture.values = {key: fixture.values[key] for key in keys.get(layout, ("gaze", "head"))}
    fixture.options = {"order": "pitch,yaw"} if pitch_first else {}
    return fixture


def write_recipe_datasets(directory):
    """Every data set of docs/rerunning-the-papers.md, each with eyes of its own."""
    writers = {
        "eth-xgaze": (write_eth_xgaze, 10, 8),
        "gaze360": (write_gaze360, 4, 8),
        "mpiifacegaze": (write_mpiifacegaze_normalised, 3, 40),
        "eyediap": (write_eyediap, 2, 10),
        "gazecapture-sted": (write_faze, 3, 8),
        "gazecapture": (write_gazecapture, 2, 1),
        "ffhq": (write_image_directory, 2, 8),
        "rt-gene": (write_rt_gene, 5, 8),
        "columbia": (write_columbia, 2, 8),
        "rgbdgaze": (write_rgbdgaze, 2, 160),
    }
    for seed, (name, (write, people, images)) in enumerate(writers.items()):
        write(Path(directory) / name, people=people, images=images, seed=seed)


if __name__ == "__main__":
    write_recipe_datasets(sys.argv[1])
