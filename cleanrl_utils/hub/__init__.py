"""Sharing a finished run: `python -m cleanrl_utils.hub`."""
