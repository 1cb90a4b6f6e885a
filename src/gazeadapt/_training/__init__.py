"""The one training loop: its loader, its saved state, and distributed training."""
