"""Launching seeds, here or on Slurm: `python -m cleanrl_utils.benchmark`."""
