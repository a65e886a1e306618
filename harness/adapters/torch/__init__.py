"""The adapter for PyTorch's grouped GEMM."""
