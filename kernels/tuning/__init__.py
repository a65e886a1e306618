"""Tile sizes: the default rule and the tuned tables."""
