"""A user's training script, with no distributed code. KILL_AT_SAVE kills it in the middle of that save."""

import itertools
import os
import signal
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from gazeadapt import DomainAdversarialAE, GazeKeepingEnhancer, train_source
from gazeadapt.enhancer import training
from gazeadapt.errors import BatchError

saves = itertools.count(1)
os.fsync = lambda _: str(next(saves)) == os.getenv("KILL_AT_SAVE") and os.kill(os.getpid(), signal.SIGKILL)

generator = torch.Generator().manual_seed(0)
images, labels = torch.rand(32, 3, 8, 8, generator=generator), torch.rand(32, 2, generator=generator)
directory, rank = Path(sys.argv[1]), int(os.getenv("RANK", "0"))
torch.manual_seed(rank)  # as with no seed, each process starts from other weights
layers = [nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 2)]
model, result = nn.Sequential(*layers).double(), {}

# Batches that split unevenly, and a last one too small to split.
data = TensorDataset(images, labels)
for name, loader in [
    ("indexed", DataLoader(Subset(data, range(31)), 7, True)),
    ("stream", list(DataLoader(Subset(data, range(28)), 9))),
]:
    trained = train_source(model, loader, 3, 2, lr=1e-2, folder=directory / name, save_every=0, progress=False)
    result |= {f"{name}.{key}": value for key, value in trained.state_dict().items()}
    result[f"{name}.loss"] = torch.tensor([epoch["loss"] for epoch in trained.history])

# A target batch that splits otherwise than the source's.
autoencoder = DomainAdversarialAE(trained[-1], "3", progress=False)
autoencoder.fit(DataLoader(images[:20] / 2, 5), source=DataLoader(data, 8), epochs=2)
result |= {f"autoencoder.{key}": value for key, value in autoencoder.model.state_dict().items()}


class PersonHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.heads = model[:4], nn.ModuleList(nn.Linear(144, 2) for _ in range(5))

    def forward(self, images, people):
        return torch.stack([self.heads[person](row) for person, row in zip(people, self.body(images), strict=True)])


# In most steps, some heads are used on one rank only, and others on none.
people = torch.randint(5, (32,), generator=generator)
trained = train_source(PersonHeads().double(), (images, people, labels), 2, 1, lr=1e-2, batch_size=4, progress=False)
result |= {f"people.{key}": value for key, value in trained.state_dict().items()}

# Two optimizers. Without the random degradation, which each rank draws for itself, the results are comparable.
training.degrade = lambda images: images / 2
networks = {"network": nn.Conv2d(3, 3, 1), "discriminator": nn.Conv2d(3, 1, 3), "perceptual": None}
enhancer = GazeKeepingEnhancer(autoencoder.model, progress=False, **networks)
enhancer.fit((images, labels), steps=4, batch_size=7)
result |= {f"enhancer.{key}": value for key, value in enhancer.state_dict().items()}

row_counts = []
model.register_forward_pre_hook(lambda layer, args: row_counts.append(len(args[0]) * layer.training))
train_source(model, (images, labels), 1, progress=False)
result["rows"] = torch.tensor(sum(row_counts))

row_counts.clear()
train_source(model, [(images + rank, labels)], 1, progress=False)
result["sharded rows"] = torch.tensor(sum(row_counts))
try:
    train_source(model, Subset(data, torch.randperm(32)[:20]), 1, progress=False)
    is_rejected = False
except BatchError:
    is_rejected = True
save_file(result | {"split rejected": torch.tensor(is_rejected)}, directory / f"result-{rank}")
