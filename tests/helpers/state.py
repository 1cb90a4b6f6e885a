"""Snapshots of state that gazeadapt must leave unchanged."""

import random

import numpy as np
import torch


def snapshot_module(model):
    return (
        {name: value.tolist() for name, value in model.state_dict().items()},
        [
            (layer.training, len(layer._forward_hooks), len(layer._forward_pre_hooks), set(vars(layer)))
            for layer in model.modules()
        ],
        [(weight.requires_grad, weight.grad, weight.device, weight.dtype) for weight in model.parameters()],
    )


def snapshot_rngs():
    _, keys, position, *_ = np.random.get_state()
    return torch.get_rng_state().tolist(), random.getstate(), keys.tolist(), position
