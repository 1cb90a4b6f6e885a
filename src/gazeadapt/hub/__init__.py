"""The saved format, third-party checkpoints, and the Hugging Face Hub."""
