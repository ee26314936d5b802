"""The recorded runs and timings, and what scores are judged against: each script's band, and standing still."""
