"""The adapter for triton_kernels."""
