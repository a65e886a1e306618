"""From a good and a bad revision to the one that made the difference."""
