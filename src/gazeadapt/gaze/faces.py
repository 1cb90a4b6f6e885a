"""From whole frames to normalised face or eye patches."""

from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch.utils.data import Dataset

from gazeadapt._data.batches import Record
from gazeadapt.errors import ArgumentError, BatchError, LimitError
from gazeadapt.gaze.camera import Array, Camera
from gazeadapt.gaze.landmarks import DlibLandmarks, LandmarkFinder, to_rgb
from gazeadapt.gaze.normalisation import Patch, check_patch_size, normalise
from gazeadapt.gaze.pose import HeadPose, head_pose, locate_eyes

Region = Literal["face", "eyes"]
# Focal length over patch width: ETH-XGaze's and MPIIGaze's fields of view, at any patch size.
FOCAL_RATIOS = {"face": 960 / 224, "eyes": 960 / 60}
MAX_FACE_ASPECT_RATIO, MAX_EYE_ASPECT_RATIO = 1.2, 2.5
MAX_FRAMES = 20_000  # 3 GB of face patches, or 11 minutes at 30 frames a second


class NoFaceError(BatchError):
    """No frame contains a detectable face."""


@dataclass(frozen=True, eq=False)
class Face:
    """One face in a frame.

    Attributes:
        box: (left, top, right, bottom) in pixels, around the landmarks and inside the frame.
        landmarks: (N, 2), as (x, y) in pixels.
        head: The head's pose in camera coordinates.
        patch: The normalised face, or for an eye model, the person's left eye.
        camera: The camera that was given, or the one guessed from the frame's size.
        right_eye: For an eye model, the right eye, mirrored to look like a left eye.
    """

    box: tuple[int, int, int, int]
    landmarks: Array
    head: HeadPose
    patch: Patch
    camera: Camera
    right_eye: Patch | None = field(default=None, kw_only=True)

    @property
    def patches(self) -> list[Patch]:
        """The model's inputs: the face, or both eyes."""
        return [self.patch] if self.right_eye is None else [self.patch, self.right_eye]


class FaceExtractor:
    """Finds the faces in a frame and normalises them, from left to right."""

    def __init__(
        self, camera: Camera | None, find_landmarks: LandmarkFinder | None, size: tuple[int, int], region: Region | None
    ):
        if not isinstance(camera, Camera | None):
            raise TypeError(f"camera must be a Camera, got {type(camera).__name__}. Read a file with Camera.load.")
        width, height = check_patch_size(size)
        if region is None and width <= MAX_EYE_ASPECT_RATIO * height:  # a wider patch may be a strip of both eyes
            region = "eyes" if width > MAX_FACE_ASPECT_RATIO * height else "face"
        if region not in FOCAL_RATIOS:
            problem = f"region must be 'face' or 'eyes' (one in each patch) for {width} x {height}, got {region!r}."
            raise ArgumentError(problem, arguments=["region"])
        self._camera, self._size, self._region = camera, size, str(region)
        self._find_landmarks = DlibLandmarks() if find_landmarks is None else find_landmarks

    def __call__(self, frame: Array) -> list[Face]:
        frame = to_rgb(frame)
        height, width = frame.shape[:2]
        camera = self._camera or Camera.guess(width, height)
        camera.check_frame_size(width, height)
        faces = [self._extract_face(frame, np.array(points, float), camera) for points in self._find_landmarks(frame)]
        return sorted(faces, key=lambda face: face.landmarks.mean(0).tolist())

    def _extract_face(self, frame: Array, landmarks: Array, camera: Camera) -> Face:
        head, focal = head_pose(landmarks, camera), FOCAL_RATIOS[self._region] * self._size[0]
        centres = [head.centre] if self._region == "face" else locate_eyes(landmarks, head, camera)
        patches = [normalise(frame, camera, head.rotation, centre, size=self._size, focal=focal) for centre in centres]
        corners = np.clip([np.nanmin(landmarks, 0), np.nanmax(landmarks, 0)], 0, frame.shape[1::-1])
        left, top, right, bottom = map(round, corners.ravel().tolist())
        right_eye = _mirror_patch(patches[1]) if self._region == "eyes" else None
        return Face((left, top, right, bottom), landmarks, head, patches[0], camera, right_eye=right_eye)


def _mirror_patch(patch: Patch) -> Patch:
    """The rotation becomes a reflection, so that `gaze` and `to_camera` stay correct for the mirrored image."""
    return Patch(patch.image[:, ::-1].copy(), patch.rotation * [[-1], [1], [1]], patch.head * (1, -1), patch.centre)


def create_record(patch: Patch) -> Record:
    image = torch.from_numpy(patch.image).permute(2, 0, 1).contiguous().float() / 255
    return Record(image=image, head=torch.tensor(patch.head).float(), position=torch.tensor(patch.centre).float())


class FacePatches(Dataset[Record]):
    """The faces in some frames as normalised patches: a data set to adapt on.

    A sample has `image`, (3, height, width) RGB in 0..1; `head`, (pitch, yaw) in the patch; `position`, the patch's
    centre in mm in camera coordinates; and `frame`, the index of its frame. The frames are read once, here, and each
    patch is kept as bytes: 150 KB at the default size.

    Args:
        frames: RGB uint8 arrays of shape (H, W, 3), from any iterable.
        camera: The camera that captured them. The default is `Camera.guess`.
        find_landmarks: Converts a frame to a list of landmarks, as `head_pose` takes them. The default is dlib's.
        size: The patch's (width, height).
        region: `"face"`, or `"eyes"` for one sample per eye. The default is eyes if `size` is wider than 1.2 to 1.

    Raises:
        ValueError: If no frame shows a face, or an iterable without a length exceeds 20,000 frames.
    """

    def __init__(
        self,
        frames: Iterable[Array],
        camera: Camera | None = None,
        find_landmarks: LandmarkFinder | None = None,
        size: tuple[int, int] = (224, 224),
        *,
        region: Region | None = None,
    ):
        if isinstance(frames, np.ndarray) and frames.ndim == 3 and frames.shape[2] <= 4:
            raise ArgumentError(f"Expected several frames, got one of shape {frames.shape}.", "Pass [frame].")
        extract = FaceExtractor(camera, find_landmarks, size, region)
        by_frame = [[patch for face in extract(frame) for patch in face.patches] for frame in limit_frames(frames)]
        self._patches = [(index, patch) for index, patches in enumerate(by_frame) for patch in patches]
        if not self._patches:
            raise NoFaceError(
                f"No face was found in {len(by_frame)} frames. They must be upright and show a near-frontal face.",
                "For small faces, pass find_landmarks=DlibLandmarks(smallest=40).",
                arguments=["smallest"],
            )

    def __len__(self) -> int:
        return len(self._patches)

    def __getitem__(self, index: int) -> Record:
        frame_index, patch = self._patches[index]
        return Record(create_record(patch), frame=frame_index)


def limit_frames[Item](frames: Iterable[Item]) -> Iterator[Item]:
    """Yield `frames`, and raise for a source that may never end."""
    for index, frame in enumerate(frames):
        if index == MAX_FRAMES and not isinstance(frames, Sized):
            problem = f"The source exceeds the limit of {MAX_FRAMES:,} frames, and may never end."
            raise LimitError(problem, "Pass fewer, as with itertools.islice.")
        yield frame
