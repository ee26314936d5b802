"""What speed.py runs: one module for each benchmark, and the peers."""
