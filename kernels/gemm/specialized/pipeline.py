"""What the loading and the math warps share: the tile order, and the ring of stages in shared memory."""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from moehunt.kernels.gemm.arguments import WorkTile
from moehunt.kernels.tiles import Mainloop
from moehunt.kernels.weights.stack import Encoding

HALF = gl.constexpr(128)  # weight rows in each half of a tile: gate and up, or else lower and upper
WGMMA_ROWS = gl.constexpr(64)
# These were renamed after Triton 3.6. `barrier` synchronizes the warps of one partition.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
cp_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The compile-time parameters, `V` in the kernel."""

    loop: Mainloop
    block_m: int
    main_rows: int  # the largest power of two in block_m. Gluon has no other sizes, so the rest is kept apart
    row_step: int  # a tile's rows are rounded up to a multiple of this
    block_k: int
    stages: int
    swap_ab: bool
    gated: bool
    swiglu: bool  # the activation has no options
    store_buffers: int  # of each math warpgroup
    rounded_to: tl.dtype | None  # the dtype that the result passes through before it is quantized
    per_channel: bool
    # For 4-bit weights.
    codes: Encoding
    scales: Encoding
    group_k: int
    scales_per_word: int

    def __repr__(self) -> str:
        """Triton puts this into its cache key, and into the names of functions."""
        return "_".join(str(value) for value in vars(self).values())


class Ring(NamedTuple):
    """Each buffer has one slot for each stage. Those of x are pairs: `main_rows` rows, and then the rest."""

    full: gl.shared_memory_descriptor  # mbarriers: the stage is loaded
    empty: gl.shared_memory_descriptor  # both math warpgroups have read it
    work: gl.shared_memory_descriptor  # a `WorkTile`, in the stage of its first step
    weights: gl.shared_memory_descriptor
    inputs: tuple[gl.shared_memory_descriptor, ...]
    x_scales: tuple[gl.shared_memory_descriptor, ...]
    w_scales: tuple[gl.shared_memory_descriptor, ...]  # group scales and zero points, where there are any


@gluon.jit
def stage_of(position: gl.tensor, V: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The stage and the mbarrier phase of a program's K step `position`, counted over all its tiles."""
    unsigned = position.to(gl.uint32)
    return (unsigned % V.stages).to(gl.int32), (unsigned // V.stages & 1).to(gl.int32)


@gluon.jit
def wait_until_loaded(ring: Ring, position: gl.tensor, V: gl.constexpr) -> gl.tensor:
    stage, phase = stage_of(position, V)
    mbarrier.wait(ring.full.index(stage), phase)
    return stage


@gluon.jit
def release(ring: Ring, position: gl.tensor, V: gl.constexpr, when: gl.tensor = True) -> None:
    """Let the loader overwrite a stage. One thread arrives, so it first waits for the other warps."""
    barrier()
    mbarrier.arrive(ring.empty.index(stage_of(position, V)[0]), pred=when)


@gluon.jit
def _replicated(LENGTH: gl.constexpr) -> gl.tensor:
    """0 to LENGTH - 1, all in each thread."""
    return gl.arange(0, LENGTH, gl.BlockedLayout([LENGTH], [32], [gl.num_warps()], [0]))


@gluon.jit
def scalars(vector: gl.shared_memory_descriptor) -> gl.tuple:
    """The elements of a short vector. The compiler folds the sums away."""
    index = _replicated(vector.shape[0])
    bits = vector.load(index.type.layout).to(gl.int32, bitcast=True)
    elements: gl.tuple = ()
    for at in gl.static_range(index.shape[0]):
        elements += (gl.sum(gl.where(index == at, bits, 0), 0).to(vector.dtype, bitcast=True),)
    return elements


@gluon.jit
def announce(ring: Ring, stage: gl.tensor, work: WorkTile) -> None:
    index = _replicated(len(work))
    fields = index
    for at in gl.static_range(len(work)):
        fields = gl.where(index == at, work[at], fields)
    ring.work.index(stage).store(fields)
    barrier()


@gluon.jit
def next_work(ring: Ring, position: gl.tensor, V: gl.constexpr) -> WorkTile:
    """The tile that starts at this position, once its first step is loaded."""
    return WorkTile(*scalars(ring.work.index(wait_until_loaded(ring, position, V))))
