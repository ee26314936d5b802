"""Comparing runs: `python -m cleanrl_utils.rlops`."""
