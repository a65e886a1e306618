"""The search for the built-in kernels' tiles."""
