"""Automatic gradients, the compiled training step, and checkpoints."""
