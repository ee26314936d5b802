"""Gymnasium's envs, stepped in turn by this process and its workers."""
