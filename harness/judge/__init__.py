"""The judge. It runs in the worker, beside the target."""
