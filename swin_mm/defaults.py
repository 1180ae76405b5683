"""Defaults that `--help` shows, so they live where nothing heavy is imported."""

MIN_SCORE = 0.3  # of the objects that are drawn
OVERLAP = 0.25  # of two tiles, as a part of their side
