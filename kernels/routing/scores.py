"""Router scores, accurate to a few ulps far into their tails."""

import triton
import triton.language as tl

MINUS_INF = tl.constexpr(float("-inf"))


@triton.jit
def exp_of_negative(x: tl.tensor) -> tl.tensor:
    """e^x = 2^n e^(x - n ln 2), for x <= 0. `tl.exp` alone loses |x| ulps in rounding x log2(e)."""
    x = tl.where(x < -200.0, -200.0, x)
    n = tl.floor(x * 1.4426950408889634 + 0.5)
    rest = (x - n * 0.693359375) + n * 2.1219444005469057e-4  # ln 2 in two parts; the first product is exact
    return tl.exp(rest) * tl.exp2(n)


@triton.jit
def token_max(values: tl.tensor) -> tl.tensor:
    """Over the experts of a block [tokens, groups, members]."""
    return tl.max(tl.max(values, 1, keep_dims=True), 2, keep_dims=True)


@triton.jit
def token_sum(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(values, 1, keep_dims=True), 2, keep_dims=True)


@triton.jit
def softmax(z: tl.tensor, among: tl.tensor) -> tl.tensor:
    """e^z / sum of e^z over each token's experts `among`, and 0 in the others."""
    z = tl.where(among, z, MINUS_INF)
    powers = exp_of_negative(z - token_max(z))
    return powers / token_sum(powers)


@triton.jit
def sigmoid(z: tl.tensor) -> tl.tensor:
    """1 / (1 + e^-z)."""
    small = exp_of_negative(-tl.abs(z))
    return tl.where(z >= 0, 1.0, small) / (1.0 + small)


@triton.jit
def sqrt_softplus(z: tl.tensor) -> tl.tensor:
    """sqrt(log(1 + e^z)) = sqrt(max(z, 0) + log1p(e^-|z|))."""
    small = exp_of_negative(-tl.abs(z))
    rounded = 1.0 + small
    kept = rounded - 1.0
    log1p = tl.where(kept == 0, small, tl.log(rounded) * (small / kept))  # the ratio undoes the rounding
    root = tl.sqrt_rn(tl.where(z > 0, z, 0.0) + log1p)
    return tl.where(z < -20.0, exp_of_negative(-0.5 * tl.abs(z)), root)  # e^z underflows before its root
