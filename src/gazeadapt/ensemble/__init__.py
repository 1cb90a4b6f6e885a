"""Several checkpoints of one model."""

from gazeadapt.ensemble.checkpoint_ensemble import CheckpointEnsemble
from gazeadapt.ensemble.profiling import profile_source
from gazeadapt.ensemble.training import train_source

__all__ = ["CheckpointEnsemble", "profile_source", "train_source"]
