"""Tables of tuned tiles. The defaults are in tiles.py."""
