"""The checks that apply to any op. They run in the worker, beside the target."""
