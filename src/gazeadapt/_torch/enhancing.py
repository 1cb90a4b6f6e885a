"""Passes the one image among a model's inputs through an enhancer."""

from torch import Tensor, nn

from gazeadapt._data.batches import Inputs
from gazeadapt._data.columns import describe_value
from gazeadapt._torch.outputs import call_model
from gazeadapt.errors import BatchError, OutputError


def find_image(inputs: Inputs) -> Tensor:
    tensors = inputs.tensors()
    images = tensors if len(tensors) == 1 else [tensor for tensor in tensors if tensor.ndim == 4]
    if len(images) != 1:
        raise BatchError(
            f"The enhancer needs exactly one image input of shape [N, C, H, W], and ({inputs}) has {len(images)}. "
            "Select it with input_fn; or for several, call the enhancer inside your model and leave out enhancer=."
        )
    return images[0]


def replace_image(inputs: Inputs, image: Tensor) -> Inputs:
    original = find_image(inputs)
    return inputs.map(lambda tensor: image if tensor is original else tensor)


def call_enhancer(enhancer: nn.Module, image: Tensor) -> Tensor:
    """Return the enhancer's output, which must have its input's shape."""
    enhanced = call_model(enhancer, Inputs((image,), {}))
    if enhanced.shape != image.shape:
        raise OutputError(
            f"The enhancer turned {describe_value(image)} into {describe_value(enhanced)}, but must keep the shape. "
            "Resize its output inside the enhancer."
        )
    return enhanced


def apply_enhancer(enhancer: nn.Module | None, inputs: Inputs) -> Inputs:
    return inputs if enhancer is None else replace_image(inputs, call_enhancer(enhancer, find_image(inputs)))
