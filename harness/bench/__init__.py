"""The parent side of a benchmark: which worker prepares and times what, and the results."""
