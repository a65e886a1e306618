"""Each stage as an op of its own, on plain tensors: its exact result, and what a correct one may be."""
