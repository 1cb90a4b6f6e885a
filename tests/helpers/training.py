"""Short training runs, and their interruption."""

from gazeadapt import train_source
from gazeadapt._training import trainer


def train(model, data, **options):
    return train_source(model, data, **{"epochs": 3, "lr": 1e-2, "progress": False, "device": "cpu"} | options)


def interrupt_at(step, monkeypatch):
    original = trainer.Trainer._take_step

    def take_step(self, *batches):
        original(self, *batches)
        if self.step == step:
            monkeypatch.setattr(trainer.Trainer, "_take_step", original)
            raise KeyboardInterrupt

    monkeypatch.setattr(trainer.Trainer, "_take_step", take_step)
