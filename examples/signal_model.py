"""Adapt a GroupNorm network that reads a tone's frequency to a microphone with an offset. The data is simulated."""

import torch
from torch import nn

from gazeadapt import SourceFreeAdapter, profile_source


def tones(count):
    frequency = 0.3 + torch.rand(count, 1)
    phase = 2 * torch.pi * torch.rand(count, 1)
    sound = torch.sin(frequency * torch.arange(96) + phase) + 0.1 * torch.randn(count, 96)
    return sound[:, None], frequency


torch.manual_seed(0)
model = nn.Sequential()
for channels in (1, 16, 16):
    model.extend([nn.Conv1d(channels, 16, 5, stride=2), nn.GroupNorm(1, 16), nn.ReLU()])
model.extend([nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 1)])

optimizer = torch.optim.Adam(model.parameters(), 2e-3)
for _ in range(400):
    sound, frequency = tones(32)
    optimizer.zero_grad()
    nn.functional.l1_loss(model(sound), frequency).backward()
    optimizer.step()

# With no batch norm to remember the source, record a profile while the source is at hand.
profile = profile_source(model, tones(500))

sound, frequency = tones(600)
recorded = 0.5 * sound + 0.6
adapter = SourceFreeAdapter(model, profile=profile)
before = (adapter.predict(recorded[100:]) - frequency[100:]).abs().mean()
after = (adapter.fit(recorded[:100]).predict(recorded[100:]) - frequency[100:]).abs().mean()
print(adapter.report)
print(f"Mean error: {before:.3f} before, {after:.3f} after")
