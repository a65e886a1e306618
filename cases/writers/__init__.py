"""Random weights in the bytes of each quantized format."""
