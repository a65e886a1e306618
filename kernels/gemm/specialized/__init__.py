"""A warp-specialized grouped GEMM for Hopper, in Gluon. `gemm/kernel.py` is its portable twin."""
