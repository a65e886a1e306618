"""The operations: each one's inputs, its check against the reference, and its usual mistakes."""
