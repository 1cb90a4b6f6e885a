"""Awkward models, each with a batch in the form that its users would have and the plain way to call it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

SAMPLE_COUNT = 21  # leaves a last batch of one


def build_mlp(outputs=2):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs))


def build_cnn():
    features = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU()]
    return nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(4, 2))


def make_checkpoints(model, count=3, noise=0.01):
    """Copies of `model` that differ a little in their trainable weights, as late checkpoints of one run do."""
    models = [copy.deepcopy(model) for _ in range(count)]
    with torch.no_grad():
        for weight in (weight for each in models for weight in each.parameters() if weight.requires_grad):
            weight += noise * torch.randn_like(weight)
    return models


def copy_state(model):
    return {name: value.cpu().clone() for name, value in model.state_dict().items()}


def has_same_weights(a, b):
    a, b = (each if isinstance(each, dict) else copy_state(each) for each in (a, b))
    return list(a) == list(b) and all(torch.equal(a[name], b[name]) for name in a)


class Head(nn.Module):
    """An MLP whose output goes through `finish`."""

    def __init__(self, finish, outputs=2):
        super().__init__()
        self.net, self.finish = build_mlp(outputs), finish

    def forward(self, x):
        return self.finish(self.net(x))


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.eye, self.head = build_cnn(), nn.Linear(4, 2)

    def forward(self, image, pose, scale=1.0):
        return scale * self.head(torch.cat([self.eye(image), pose], 1))


class WholeMapping(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = build_cnn()

    def forward(self, batch):
        assert "label" not in batch
        return self.net(batch["face"]), "features"


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 6, 2, batch_first=True, dropout=0.5), nn.Linear(6, 2)

    def forward(self, steps):
        return self.head(self.lstm(steps)[0][:, -1])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 8, sparse=True)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.head = nn.Linear(8, 1)

    def forward(self, tokens):
        return self.head(self.encoder(self.embed(tokens)).mean(1))


class InPlace(Head):
    def forward(self, x):
        return self.net(x.sub_(1))


def build_tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    model[2].weight = model[0].weight
    return model


def build_frozen():
    model = build_cnn()
    model[:2].requires_grad_(False)
    return model


def build_lightning_module():
    import lightning

    class Lit(lightning.LightningModule):
        def __init__(self, width=8):
            super().__init__()
            self.save_hyperparameters()
            self.net = build_mlp()

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return nn.functional.l1_loss(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    return Lit()


def build_hugging_face_model():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = BertConfig(vocab_size=10, max_position_embeddings=8, num_labels=1, initializer_range=0.3, **sizes)
    return BertForSequenceClassification(config)


def make_rows():
    return torch.randn(SAMPLE_COUNT, 4)


def make_images():
    return torch.rand(SAMPLE_COUNT, 3, 8, 8)


def make_tokens():
    return torch.randint(10, (SAMPLE_COUNT, 5))


def make_nan_labels():
    return torch.full((SAMPLE_COUNT, 2), torch.nan)


def compute_expected_bin(logits):
    return logits.softmax(1) @ torch.arange(5.0, device=logits.device)


@dataclass
class Case:
    build: Callable
    batch: Callable = make_rows
    call: Callable = lambda model, batch: model(batch)
    options: dict = field(default_factory=dict)
    tolerance: float = 1e-5


CASES = {
    "mlp": Case(build_mlp),
    "cnn": Case(build_cnn, lambda: (make_images(), make_nan_labels()), lambda model, batch: model(batch[0])),
    "array": Case(
        build_mlp,
        lambda: make_rows().double().numpy()[::-1],
        lambda model, batch: model(torch.tensor(batch.copy()).float()),
    ),
    "two inputs": Case(
        TwoInputs,
        lambda: (make_images(), make_rows()[:, :2], make_nan_labels()),
        lambda model, batch: model(*batch[:2]),
    ),
    "named inputs": Case(
        TwoInputs,
        lambda: {
            "pose": make_rows()[:, :2],
            "gaze": make_nan_labels(),
            "image": make_images(),
            "path": ["a"] * SAMPLE_COUNT,
        },
        lambda model, batch: model(batch["image"], batch["pose"]),
    ),
    "whole mapping": Case(
        WholeMapping,
        lambda: {
            "face": make_images(),
            "label": make_nan_labels(),
            "gaze": make_nan_labels(),
            "path": ["a"] * SAMPLE_COUNT,
        },
        lambda model, batch: model({"face": batch["face"]})[0],
    ),
    "input_fn": Case(
        build_cnn,
        lambda: {"pixels": (255 * make_images()).byte()},
        lambda model, batch: model(batch["pixels"] / 255),
        {"input_fn": lambda batch: batch["pixels"] / 255},
    ),
    "recurrent": Case(Recurrent, lambda: torch.randn(SAMPLE_COUNT, 5, 4)),
    "transformer": Case(Transformer, make_tokens),
    "tied": Case(build_tied),
    "frozen": Case(build_frozen, make_images),
    "in place": Case(lambda: InPlace(None), call=lambda model, batch: model(batch.clone())),
    "squeezed": Case(lambda: Head(torch.squeeze, 1)),
    "squeezed pair": Case(lambda: Head(torch.squeeze)),
    "landmarks": Case(lambda: Head(lambda y: y.view(-1, 3, 2), 6)),
    "constant column": Case(lambda: Head(lambda y: torch.cat([y, torch.zeros_like(y)], 1))),
    "mapping out": Case(lambda: Head(lambda y: {"gaze": y}), call=lambda model, batch: model(batch)["gaze"]),
    "output_fn": Case(
        lambda: build_mlp(5),
        call=lambda model, batch: compute_expected_bin(model(batch)),
        options={"output_fn": compute_expected_bin},
    ),
    "double": Case(lambda: build_cnn().double(), make_images, lambda model, batch: model(batch.double())),
    "half": Case(
        lambda: build_cnn().half(), make_images, lambda model, batch: model(batch.half()).float(), tolerance=1e-2
    ),
    "bfloat16": Case(
        lambda: build_mlp().bfloat16(), call=lambda model, batch: model(batch.bfloat16()).float(), tolerance=3e-2
    ),
    "lightning": Case(build_lightning_module),
    "hugging face": Case(
        build_hugging_face_model,
        lambda: {
            "input_ids": make_tokens(),
            "attention_mask": torch.ones(SAMPLE_COUNT, 5),
            "labels": make_nan_labels(),
        },
        lambda model, batch: model(batch["input_ids"]).logits,
    ),
}
