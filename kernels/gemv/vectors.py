"""Dot products of 16-byte vectors, each of which one thread holds as four int32 words."""

import triton
import triton.language as tl

from moehunt.kernels.hopper import on_hopper

WORDS = tl.constexpr(4)
NEIGHBORS = tl.constexpr(4)  # threads whose products `vector_dots` may add up


@triton.constexpr_function
def _mma_ptx(dtype: tl.dtype) -> str:
    """$0 and $1 are the products of two weight rows, $2 to $5 and $6 to $9, with x, $10 to $13.

    Each thread gives its own weights as A and its own x as B. The diagonal of the result then has the sums of
    each four neighboring threads. One of the four holds it, and the others return 0.
    """
    kind, words = "bf16" if dtype == tl.bfloat16 else "f16", range(WORDS.value)
    lines = [".reg .f32 c<4>;", ".reg .b32 lane, quad, part;", ".reg .pred odd, holds;"]
    lines += [f"mov.f32 c{each}, 0f00000000;" for each in words]
    pairs = [[f"${first + word}" for word in words] for first in (2, 6, 10)]
    if dtype == tl.float8e4nv:  # Hopper's mma has no FP8 of its own
        lines += [".reg .b16 low, high;", ".reg .b32 pair<28>;"]
        for word in range(2, 14):
            lines += [
                f"mov.b32 {{low, high}}, ${word};",
                f"cvt.rn.f16x2.e4m3x2 pair{2 * word}, low;",
                f"cvt.rn.f16x2.e4m3x2 pair{2 * word + 1}, high;",
            ]
        pairs = [[f"pair{2 * first + each}" for each in range(2 * WORDS.value)] for first in (2, 6, 10)]
    even, odd, x = pairs
    lines += [
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {{c0, c1, c2, c3}}, "
        f"{{{even[k]}, {odd[k]}, {even[k + 1]}, {odd[k + 1]}}}, {{{x[k]}, {x[k + 1]}}}, {{c0, c1, c2, c3}};"
        for k in range(0, len(x), 2)
    ]
    lines += [
        "mov.u32 lane, %laneid; shr.u32 quad, lane, 3; and.b32 part, lane, 3; setp.eq.u32 holds, quad, part;",
        "and.b32 part, lane, 4; setp.ne.u32 odd, part, 0;",
        "selp.f32 c0, c1, c0, odd; selp.f32 $0, c0, 0f00000000, holds;",
        "selp.f32 c2, c3, c2, odd; selp.f32 $1, c2, 0f00000000, holds;",
    ]
    return "{ " + " ".join(lines) + " }"


@triton.jit
def _words(vectors: tl.tensor) -> tl.tuple:
    even, odd = vectors.reshape(vectors.shape[0], vectors.shape[1] // WORDS, 2, 2).split()
    return even.split() + odd.split()


@triton.jit
def _element(words: tl.tensor, INDEX: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    BITS: tl.constexpr = DTYPE.primitive_bitwidth
    return (
        (words >> INDEX * BITS).to(tl.int8 if BITS == 8 else tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
    )


@triton.jit
def vector_dots(w: tl.tensor, x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """fp32 [rows, vectors], from the words of w [rows, 4 vectors] and x [1, 4 vectors].

    Only the sum over each aligned group of NEIGHBORS is defined. Each thread must have the next vector.
    """
    ROWS: tl.constexpr = w.shape[0]
    VECTORS: tl.constexpr = w.shape[1] // WORDS
    if on_hopper():  # with FMAs, FP8 would take 2.5 instructions a weight, and be bound by them
        even, odd = w.reshape(ROWS // 2, 2, w.shape[1]).permute(0, 2, 1).split()
        even, odd = tl.inline_asm_elementwise(
            _mma_ptx(DTYPE),
            "=f,=f" + ",r" * (3 * WORDS),
            _words(even) + _words(odd) + _words(x),
            (tl.float32, tl.float32),
            is_pure=False,
            pack=1,
        )
        dots = tl.join(even, odd).permute(0, 2, 1).reshape(ROWS, VECTORS)
    else:
        terms = tl.zeros(w.shape, tl.float32)
        for index in tl.static_range(32 // DTYPE.primitive_bitwidth):
            terms += _element(w, index, DTYPE) * _element(x, index, DTYPE)
        dots = tl.sum(terms.reshape(ROWS, VECTORS, WORDS), 2)
    return dots
