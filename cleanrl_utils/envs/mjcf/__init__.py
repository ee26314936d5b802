"""A robot's MJCF file: what can be read from it, the scenes that are built from it, and their batched physics."""
