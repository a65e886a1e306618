"""Tile sizes and launch parameters, and their defaults. It imports neither torch nor Triton."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, NamedTuple

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from moehunt.cases.errors import InvalidInput, unknown

DeviceKind = Literal["cpu", "cuda", "rocm"]  # "cpu" is Triton's interpreter

# The kind of GEMM mainloop, which decides how large a tile fits in the registers:
#   16bit       tensor cores on fp16 or bf16, straight from memory
#   8bit        tensor cores on fp8 or int8 codes
#   8bit_block  the same, with scales that change along K
#   4bit        tensor cores on weights that `gemm/int4x2.py` dequantizes in registers
#   decoded     tensor cores on weights that `gemm/decode.py` dequantizes in registers
#   scalar      fp32 inputs, loads that cannot be vectorized, or a scale gathered for every weight
Mainloop = Literal["16bit", "8bit", "8bit_block", "4bit", "decoded", "scalar"]
Stage = Literal["up", "down"]
_OPERAND_BYTES: dict[Mainloop, tuple[float, float]] = {
    "8bit": (1, 1),
    "8bit_block": (1, 1),
    "4bit": (2, 0.75),
}
# In one K step of the warp-specialized GEMM: a row of x, a row of weights, and at most the scales of each.
_SPECIALIZED_ROW_BYTES: dict[Mainloop, tuple[int, int, int, int]] = {
    "16bit": (128, 128, 0, 0),
    "8bit": (128, 128, 4, 0),
    "8bit_block": (128, 128, 4, 0),
    "4bit": (256, 64, 0, 8),
}
SPECIALIZED_LOOPS = frozenset(_SPECIALIZED_ROW_BYTES)
_REGISTERS_PER_SM = 65536
_REGISTER_LIMITS = (64, 72, 80, 96, 128, 168, 255)  # of a thread; above each, four warps fewer fit on an SM
_MBARRIER_BYTES = 1000  # with the other small buffers, and their alignment


class GpuInfo(NamedTuple):
    """The properties of a device that decide tiles and code paths."""

    kind: DeviceKind
    shared_memory: int = 0  # bytes that one program may use
    has_e4m3: bool = True
    hopper: bool = False
    num_sms: int = 1
    model: str = ""

    @property
    def pdl_options(self) -> dict[str, bool]:
        """Launch options that enable programmatic dependent launch, for a kernel that calls `pdl_wait`."""
        return {"launch_pdl": True} if self.hopper else {}


class Specialized(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The launch configuration of the warp-specialized GEMM. Tile tables store it, as they do `Tile`."""

    BLOCK_N: ClassVar[int] = 256  # gate and up together
    STORE_BYTES: ClassVar[int] = 128  # of each row, in one TMA store

    block_m: Literal[16, 32, 48, 64, 80, 128, 160] = 128
    stages: Annotated[int, Meta(ge=2, le=8)] = 4
    group_size_m: Annotated[int, Meta(ge=1, le=64)] = 8
    dynamic: bool = True  # a program takes its next tile from a counter, and not in turn

    @staticmethod
    def block_k(loop: Mainloop) -> int:
        return 64 if loop == "16bit" else 128

    def swaps_ab(self, loop: Mainloop) -> bool:
        """Whether the weights are wgmma's first operand. The rows of x are then its N, which can vary."""
        return loop == "4bit" or self.block_m != 128

    def row_step(self, loop: Mainloop) -> int:
        """A tile's rows are rounded up to a multiple of this."""
        return 64 if not self.swaps_ab(loop) else 32 if self.block_m >= 128 else 16

    def store_buffers(self, gpu: GpuInfo, loop: Mainloop) -> int:
        """How many boxes of results each math warpgroup can hold in shared memory, beside the stages."""
        x_bytes, w_bytes, x_scale_bytes, w_scale_bytes = _SPECIALIZED_ROW_BYTES[loop]
        stage = self.block_m * (x_bytes + x_scale_bytes) + self.BLOCK_N * (w_bytes + w_scale_bytes)
        spare = gpu.shared_memory - _MBARRIER_BYTES - self.stages * stage
        return spare // (2 * self.row_step(loop) * self.STORE_BYTES)

    def for_gpu(self, gpu: GpuInfo, loop: Mainloop) -> "Specialized":
        """This tile with a BLOCK_M that the mainloop has, and with only as many stages as fit."""
        tile = replace(self, block_m=128) if loop == "8bit_block" else self
        while tile.store_buffers(gpu, loop) < 1:
            tile = replace(tile, stages=tile.stages - 1)
        return tile


class Gemv(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The launch configuration of a single token's GEMV. Tile tables store it, as they do `Tile`."""

    MAX_TOP_K: ClassVar[int] = 16

    block_n: Literal[2, 4, 8, 16, 32]  # gate and up together
    warps: Literal[1, 2, 4, 8, 16]
    stages: Annotated[int, Meta(ge=1, le=8)] = 1  # K steps that are loaded together

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @staticmethod
    def slots(stage: Stage, top_k: int) -> int:
        """Those that share a program's threads. The down GEMV has all, so that it can sum them."""
        return 1 if stage == "up" else next_power_of_2(top_k)

    @staticmethod
    def vector(loop: Mainloop) -> int:
        """The elements of a weight row that a thread has in one K step: 16 bytes."""
        return 8 if loop == "16bit" else 16

    def needed_registers(self, loop: Mainloop) -> int:
        """Of a thread, for the loads of all stages, the sums, addresses, and FP8 converted to fp16."""
        return 4 * (self.block_n + 2) * self.stages + self.block_n + (28 if loop == "16bit" else 40)

    def max_registers(self, loop: Mainloop) -> int:
        """The most that fit as many warps on an SM as those needed would."""
        enough = [each for each in _REGISTER_LIMITS if each >= self.needed_registers(loop)]
        return min(*enough, _REGISTER_LIMITS[-1], _REGISTERS_PER_SM // self.threads)

    def for_layer(self, loop: Mainloop, stage: Stage, K: int, top_k: int) -> "Gemv":
        """This tile without the warps and stages that K would leave idle."""
        vectors, slots = cdiv(K, self.vector(loop)), self.slots(stage, top_k)
        fewest = cdiv(4 * slots, 32)  # a slot needs the four threads that share an mma's row
        warps = next_power_of_2(cdiv(vectors * slots, 32), fewest, self.warps)
        steps = cdiv(vectors * slots, 32 * warps)
        return replace(self, warps=warps, stages=cdiv(steps, cdiv(steps, self.stages)))


class Tile(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The launch configuration of one GEMM.

    Tile tables store it with defaults omitted, so neither a default nor a stored name may change.
    """

    block_m: Literal[8, 16, 32, 64, 128] = field(name="slots")
    block_n: Literal[16, 32, 64, 128, 256, 512] = field(name="weight_rows")  # gate and up together
    block_k: Literal[32, 64, 128, 256] = field(name="depth")
    warps: Literal[2, 4, 8] = 4
    stages: Annotated[int, Meta(ge=1, le=8)] = 4
    tma: Annotated[str, Meta(pattern=r"^w?x?y?\Z")] = ""  # TMA for: w weights, x inputs, y outputs
    split_k: Literal[1, 2, 4, 8] = field(default=1, name="parts")
    tail: bool = False  # a tile that is at most half full runs with block_m / 2
    group_size_m: Annotated[int, Meta(ge=1, le=64)] = field(default=1, name="sweep")
    persistent: Annotated[int, Meta(ge=0, le=8)] = 0  # programs per SM; 0: one program per tile
    # Layout blocks of weights to prefetch into L2 while the previous GEMM finishes.
    l2_prefetch: Annotated[int, Meta(ge=0, le=64)] = field(default=0, name="ahead")
    specialized: Specialized | None = None  # replaces all of the above where that kernel can run
    gemv: Gemv | None = None  # likewise, for a single token

    def stage_bytes(self, loop: Mainloop) -> int:
        """An upper estimate of the shared memory used by the pipeline stages."""
        x_bytes, w_bytes = _OPERAND_BYTES.get(loop, (2, 2))
        stage = (self.block_m * x_bytes + self.block_n * w_bytes) * self.block_k + 4 * self.block_m
        return int(self.stages * stage) + 512

    def fits(self, gpu: GpuInfo, loop: Mainloop, result_bytes: int) -> bool:
        """Whether it fits in shared memory.

        A persistent program cannot reuse its stages for the output, so it also needs `result_bytes` per
        accumulator element.
        """
        result = result_bytes * self.block_m * self.block_n if self.persistent else 0
        return gpu.kind == "cpu" or self.stage_bytes(loop) + result <= gpu.shared_memory

    def for_gpu(self, gpu: GpuInfo, loop: Mainloop, result_bytes: int = 0) -> "Tile":
        """This tile without the features that the GPU lacks, and with only as many stages as fit."""
        specialized = self.specialized if gpu.hopper and loop in SPECIALIZED_LOOPS else None
        tile = replace(self, specialized=specialized and specialized.for_gpu(gpu, loop))
        if gpu.kind == "cpu":
            return replace(tile, tma="")
        if not gpu.hopper:
            widest = 128 if loop == "8bit_block" else tile.block_n
            tile = replace(tile, block_n=min(tile.block_n, widest), tma="", tail=False, persistent=0)
        if gpu.kind == "rocm":
            tile = replace(tile, stages=2)
        while tile.stages > 1 and not tile.fits(gpu, loop, result_bytes):
            tile = replace(tile, stages=tile.stages - 1)
        return tile


class TilePair(NamedTuple):
    """The tiles of a layer's two GEMMs."""

    up: Tile
    down: Tile


def _both(tile: Tile) -> TilePair:
    return TilePair(tile, tile)


# Used without a tuned entry: "single" for one token, and else chosen by the mean rows per expert.
_SCALAR = _both(Tile(32, 64, 32, stages=2))
_DEFAULT_TILES: dict[str, dict[Mainloop, TilePair]] = {
    "single": {
        "16bit": TilePair(Tile(16, 64, 128, stages=5), Tile(16, 64, 64, stages=6)),
        "8bit": TilePair(Tile(16, 64, 128, stages=6), Tile(16, 64, 128, stages=5)),
        "8bit_block": TilePair(Tile(16, 64, 128, stages=6), Tile(16, 128, 128, tma="w")),
        "4bit": TilePair(
            Tile(16, 64, 256, stages=3, tma="w", split_k=2), Tile(16, 64, 256, stages=3, tma="w")
        ),
        "decoded": _both(Tile(16, 64, 128)),
        "scalar": _both(Tile(16, 64, 32, stages=2)),
    },
    "thin": {
        "16bit": TilePair(Tile(16, 64, 128), Tile(16, 128, 64, tma="w")),
        "8bit": TilePair(Tile(16, 128, 128), Tile(16, 128, 128, stages=3, tma="w")),
        "8bit_block": TilePair(Tile(16, 256, 128, tma="w"), Tile(16, 128, 128, stages=3, tma="w")),
        "4bit": _both(Tile(16, 128, 128, stages=3, tma="w")),
        "decoded": _both(Tile(16, 64, 128)),
        "scalar": _both(Tile(16, 64, 32, stages=2)),
    },
    "medium": {
        "16bit": _both(Tile(64, 128, 64, tma="w")),
        "8bit": TilePair(Tile(64, 128, 128, tma="w"), Tile(64, 128, 128, stages=3, tma="wx")),
        "8bit_block": TilePair(Tile(64, 256, 128, warps=8, tma="w"), Tile(64, 128, 128, stages=3, tma="wx")),
        "4bit": TilePair(
            Tile(64, 128, 128, stages=3, tma="w", tail=True),
            Tile(64, 128, 128, stages=3, tma="wx", tail=True),
        ),
        "decoded": _both(Tile(64, 128, 64, stages=3)),
        "scalar": _SCALAR,
    },
    "wide": {
        "16bit": TilePair(
            Tile(128, 256, 64, warps=8, tma="w", tail=True, group_size_m=8),
            Tile(128, 256, 64, warps=8, stages=3, tma="wxy", group_size_m=8, persistent=1),
        ),
        "8bit": TilePair(
            Tile(128, 256, 128, warps=8, tma="w", tail=True, group_size_m=8),
            Tile(128, 256, 128, warps=8, stages=3, tma="wxy", group_size_m=8, persistent=1),
        ),
        "8bit_block": TilePair(
            Tile(128, 256, 128, warps=8, tma="w", tail=True, group_size_m=8),
            Tile(64, 128, 128, stages=3, tma="wxy", group_size_m=8),
        ),
        "4bit": TilePair(
            Tile(128, 128, 64, tma="w", tail=True, group_size_m=4),
            Tile(128, 128, 64, tma="wxy", tail=True, group_size_m=8),
        ),
        "decoded": _both(Tile(128, 128, 64, warps=8, stages=3, group_size_m=8)),
        "scalar": _SCALAR,
    },
}
_DEFAULT_SPECIALIZED: dict[tuple[str, Mainloop], tuple[Specialized, Specialized]] = {
    ("medium", "4bit"): (Specialized(64), Specialized(64)),
    ("wide", "16bit"): (Specialized(160), Specialized(128)),
    ("wide", "8bit"): (Specialized(128), Specialized(128)),
    ("wide", "8bit_block"): (Specialized(128), Specialized(128)),
    ("wide", "4bit"): (Specialized(128), Specialized(128)),
}
_DEFAULT_GEMVS: dict[Mainloop, tuple[Gemv, Gemv]] = {
    "16bit": (Gemv(8, 8), Gemv(4, 4, 3)),
    "8bit": (Gemv(8, 2, 2), Gemv(4, 4, 3)),
    "8bit_block": (Gemv(8, 2, 2), Gemv(4, 4, 3)),
}
GEMV_LOOPS = frozenset(_DEFAULT_GEMVS)
TILE_NAMES: tuple[str, ...] = ("thin", "medium", "wide")

_INTERPRETED_ELEMENTS = 2**17  # beyond this, NumPy's time per element outweighs the time per operation


def check_tile_name(name: str | None) -> None:
    if name is not None and name not in TILE_NAMES:
        raise InvalidInput(unknown("tile", name, TILE_NAMES))


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int, minimum: int = 1, maximum: int = 2**30) -> int:
    """The smallest power of two that is at least `count`, clamped to [minimum, maximum]."""
    return max(minimum, min(1 << max(count - 1, 0).bit_length(), maximum))


def default_tiles(loop: Mainloop, tokens: int, rows_per_expert: float, name: str | None = None) -> TilePair:
    """The default tiles of the given name, or of the size that suits `rows_per_expert`."""
    if name is None:
        name = "thin" if rows_per_expert <= 12 else "medium" if rows_per_expert <= 48 else "wide"
    if tokens == 1 and name == "thin":
        pair, gemvs = _DEFAULT_TILES["single"][loop], _DEFAULT_GEMVS.get(loop, (None, None))
        return TilePair(replace(pair.up, gemv=gemvs[0]), replace(pair.down, gemv=gemvs[1]))
    pair = _DEFAULT_TILES[name][loop]
    up, down = _DEFAULT_SPECIALIZED.get((name, loop), (None, None))
    return TilePair(replace(pair.up, specialized=up), replace(pair.down, specialized=down))


@dataclass(frozen=True)
class Tiling:
    """The block sizes of every launch in one call: from `tuned` if set, and else from `default_tiles`."""

    gpu: GpuInfo
    name: str | None = None
    tokens: int = 0
    rows_per_expert: float = 0
    loop: Mainloop = "16bit"  # the mainloop of the first stack of expert weights
    tuned: TilePair | None = None  # applies to that mainloop only
    specializable: frozenset[Stage] = frozenset()  # the GEMMs that the warp-specialized kernel can run
    gemv_stages: frozenset[Stage] = frozenset()  # and those that a GEMV can

    @property
    def _sized_for_interpreter(self) -> bool:
        """The interpreter's time depends on programs times loop iterations, so it gets few large blocks."""
        return self.gpu.kind == "cpu" and self.name is None and self.tuned is None

    @property
    def overlaps_launches(self) -> bool:
        """Whether kernels release their successor early (PDL). Beside long kernels it only occupies SMs."""
        return self.tokens <= 1024

    def _pair(self, loop: Mainloop) -> TilePair:
        tuned = self.tuned if loop == self.loop else None
        return tuned or default_tiles(loop, self.tokens, self.rows_per_expert, self.name)

    @property
    def block_ms(self) -> set[int]:
        """The BLOCK_M values that need a tile schedule. With one token, a single schedule serves all."""
        if self._sized_for_interpreter:
            return {next_power_of_2(int(3 * self.rows_per_expert), 16, 128)}
        tiles = self._pair(self.loop)
        block_ms = {(self.specialized(stage) or getattr(tiles, stage)).block_m for stage in ("up", "down")}
        return {max(block_ms)} if self.tokens == 1 else set(block_ms)

    def specialized(self, stage: Stage) -> Specialized | None:
        tile: Tile = getattr(self._pair(self.loop), stage)
        usable = tile.specialized if stage in self.specializable else None
        return usable and usable.for_gpu(self.gpu, self.loop)

    def gemv(self, stage: Stage) -> Gemv | None:
        tile: Tile = getattr(self._pair(self.loop), stage)
        if tile.gemv is None or stage not in self.gemv_stages:
            return None
        return replace(tile.gemv, block_n=256, warps=4) if self._sized_for_interpreter else tile.gemv

    def gemm(self, loop: Mainloop, stage: Stage, N: int, K: int, result_bytes: int) -> Tile:
        if self._sized_for_interpreter:
            return _sized(max(self.block_ms), next_power_of_2(N, 16, 512), next_power_of_2(K, 32, 256))
        tile: Tile = getattr(self._pair(loop), stage)
        largest = max(rows & -rows for rows in self.block_ms)  # a tile must divide the entries of a schedule
        if tile.block_m > largest:
            tile = replace(tile, block_m=largest, tail=False)
        return tile.for_gpu(self.gpu, loop, result_bytes)

    def logits(self, loop: Mainloop, tokens: int, experts: int, hidden: int) -> Tile:
        """The router GEMM's tile. It is small, since a [tokens, experts] output must still fill many SMs."""
        if self._sized_for_interpreter:
            return _sized(*(next_power_of_2(size, 16, 256) for size in (tokens, experts, hidden)))
        if loop == "scalar":
            return Tile(16, 32, 64, stages=2)
        few = self.name == "thin" if self.name else tokens <= 512
        return (Tile(16, 16, 256) if few else Tile(64, 64, 128)).for_gpu(self.gpu, loop)

    def router(self, tokens: int, top_k: int, lanes: int) -> int:
        """Tokens per router program: on a GPU, one per warp. Their slots form one chunk of the sort."""
        if self.gpu.kind == "cpu":
            return max(1, min(self.rows_per_program(tokens, lanes, 4 * lanes), 256 // next_power_of_2(top_k)))
        return 4

    def sort_chunk(self, slots: int, lanes: int) -> int:
        """Slots per sort program. It compares all pairs of them, so on a GPU there are few."""
        if self._sized_for_interpreter:
            return next_power_of_2(slots, 2, min(256, _INTERPRETED_ELEMENTS // lanes))
        return 128 if self.gpu.kind == "cpu" else 32

    def quantize(self, elements: int, group_k: int) -> tuple[int, int]:
        """Warps, and the elements of each. In a large input, short rows stay within one warp."""
        if elements >= 2**23 and 128 < group_k <= 2048:
            return 1, 2048
        return 4 if group_k <= 4096 else 8, 512

    def combine(self, tokens: int) -> tuple[int, int]:
        """Columns per program, and warps. With few tokens, only small blocks fill the GPU."""
        return (128, 1) if tokens <= 16 else (1024, 4 if tokens <= 512 else 2)

    def block(self, rows: int, columns: int, on_gpu: tuple[int, int]) -> tuple[int, int]:
        """The block shape (rows, columns) of an elementwise or reduction kernel."""
        if self._sized_for_interpreter:
            width = next_power_of_2(columns, 2, 1024)
            return next_power_of_2(rows, 2, _INTERPRETED_ELEMENTS // width), width
        if self.gpu.kind == "cpu":
            return max(on_gpu[0], 32), on_gpu[1]
        return on_gpu

    def rows_per_program(self, rows: int, width: int, elements_on_gpu: int) -> int:
        """For a kernel whose programs each need whole rows of `width` columns."""
        if self._sized_for_interpreter:
            return next_power_of_2(rows, 1, max(1, _INTERPRETED_ELEMENTS // width))
        return max(32 if self.gpu.kind == "cpu" else 1, elements_on_gpu // width)


def _sized(*sizes: int) -> Tile:
    """A tile for the interpreter, whose sizes need not be among those that a table may store."""
    return Tile(*sizes)  # type: ignore[arg-type]
