"""The grouped GEMM: one body for every projection and format."""
