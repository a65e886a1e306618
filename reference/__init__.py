"""The layer in float64, with the error that a correct kernel may add to it."""
