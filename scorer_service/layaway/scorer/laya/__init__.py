"""Laya itself: its checkpoints, its input format, its forward pass and its answers."""
