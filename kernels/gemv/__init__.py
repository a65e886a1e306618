"""The routed experts of a single token, as matrix-vector products."""
