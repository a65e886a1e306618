"""Targets: finding them, reading what they take, and calling them."""
