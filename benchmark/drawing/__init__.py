"""What redraw.py puts in the docs."""
