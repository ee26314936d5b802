"""EnvPool's threads in place of a stock task."""
