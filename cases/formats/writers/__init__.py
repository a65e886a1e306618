"""Random weights in the bytes of each storage format. The kernels and the reference may not use them."""
