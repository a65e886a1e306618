"""Timing a target inside a worker, once its output has passed the judge."""
