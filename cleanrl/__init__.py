"""One reinforcement-learning algorithm per file."""
