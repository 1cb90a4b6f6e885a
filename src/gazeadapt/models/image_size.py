"""The image size that a model was fitted at. A network with global pooling runs on any other, with wrong results."""

from collections.abc import Iterable
from dataclasses import dataclass

from gazeadapt._checks import Size
from gazeadapt._data.batches import Inputs
from gazeadapt._data.binder import InputTransform
from gazeadapt.errors import BatchError


def find_image_size(batches: Iterable[Inputs]) -> Size | None:
    """Return the (height, width) of the inputs of shape (N, 3 or 1, H, W), if they all have the same."""
    images = (tensor for batch in batches for tensor in batch.tensors() if tensor.ndim == 4)
    sizes = {(image.shape[2], image.shape[3]) for image in images if image.shape[1] in (1, 3)}
    return sizes.pop() if len(sizes) == 1 else None


@dataclass(frozen=True)
class ImageSizeCheck(InputTransform):
    """The `input_fn` of a loaded model that was saved without one. It rejects images of another size."""

    size: Size
    is_optional = True  # from_pretrained does not require it again

    def __call__(self, inputs: Inputs) -> Inputs:
        if (actual := find_image_size([inputs])) not in (None, self.size):
            raise BatchError(
                f"The saved model was fitted to images of (height, width) {self.size}; got {actual}.",
                "Resize them. If the model takes any size, pass image_size=None to from_pretrained.",
            )
        return inputs
