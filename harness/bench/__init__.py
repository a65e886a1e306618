"""Timing targets side by side, each only after its output has passed the judge."""
