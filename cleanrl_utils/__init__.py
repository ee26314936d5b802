"""Plumbing that knows no algorithm, and the command-line tools."""
