"""The adapter for moehunt's own kernels."""
