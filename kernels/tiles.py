"""How work is cut into programs. Importing it does not import Triton."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from moehunt.cases.errors import InvalidInput, unknown
from moehunt.kernels.api.dispatch import DeviceKind

# What a GEMM's inner loop does, which decides how large a tile still fits the registers:
#   16bit       tensor cores on fp16 or bf16, straight from memory
#   8bit        tensor cores on fp8 or int8 codes
#   8bit_block  the same, with scales that change along K
#   4bit        tensor cores on weights that `pairs` dequantizes in registers
#   decoded     tensor cores on weights that `decode` dequantizes in registers
#   scalar      fp32 products, loads that cannot be vectorised, or a scale gathered for every weight
Loop = Literal["16bit", "8bit", "8bit_block", "4bit", "decoded", "scalar"]
Stage = Literal["up", "down"]
_OPERAND_BYTES: dict[Loop, tuple[float, float]] = {"8bit": (1, 1), "8bit_block": (1, 1), "4bit": (2, 0.75)}


class Card(NamedTuple):
    kind: DeviceKind
    shared_memory: int = 0  # bytes that one program may use
    has_e4m3: bool = True
    hopper: bool = False
    processors: int = 1
    model: str = ""

    @property
    def chained(self) -> dict[str, bool]:
        """Launch options for a kernel that calls `await_inputs`: it may start before its predecessor ends."""
        return {"launch_pdl": True} if self.hopper else {}


class Tile(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A program's share of a GEMM. Tile tables store it, so a default never changes."""

    slots: Literal[8, 16, 32, 64, 128]
    weight_rows: Literal[16, 32, 64, 128, 256, 512]
    depth: Literal[32, 64, 128, 256]
    warps: Literal[2, 4, 8] = 4
    stages: Annotated[int, Meta(ge=1, le=8)] = 4
    tma: Annotated[str, Meta(pattern=r"^w?x?y?\Z")] = ""  # the copy engine moves: weights, inputs, results
    parts: Literal[1, 2, 4, 8] = 1  # into which K is cut, for few tokens to fill the card
    tail: bool = False  # a tile that is at most half full runs at half the height
    sweep: Annotated[int, Meta(ge=1, le=64)] = 1  # tiles that pass over the weights together
    persistent: Annotated[int, Meta(ge=0, le=8)] = 0  # programs on each processor; 0: one for each tile
    ahead: Annotated[int, Meta(ge=0, le=64)] = 0  # panels of weights to fetch while the previous GEMM ends

    def stage_bytes(self, loop: Loop) -> int:
        """An upper estimate of the shared memory that its pipeline takes."""
        x_bytes, w_bytes = _OPERAND_BYTES.get(loop, (2, 2))
        stage = (self.slots * x_bytes + self.weight_rows * w_bytes) * self.depth + 4 * self.slots
        return int(self.stages * stage) + 512

    def fits(self, card: Card, loop: Loop, result_bytes: int) -> bool:
        """A persistent program needs `result_bytes` for each product as well: it cannot reuse its stages."""
        result = result_bytes * self.slots * self.weight_rows if self.persistent else 0
        return card.kind == "cpu" or self.stage_bytes(loop) + result <= card.shared_memory

    def for_card(self, card: Card, loop: Loop, result_bytes: int = 0) -> "Tile":
        """Without what the card lacks, and with no more stages than its shared memory holds."""
        if card.kind == "cpu":
            return replace(self, tma="")
        tile = self
        if not card.hopper:
            widest = 128 if loop == "8bit_block" else tile.weight_rows
            tile = replace(tile, weight_rows=min(tile.weight_rows, widest), tma="", tail=False, persistent=0)
        if card.kind == "rocm":
            tile = replace(tile, stages=2)
        while tile.stages > 1 and not tile.fits(card, loop, result_bytes):
            tile = replace(tile, stages=tile.stages - 1)
        return tile


class Pair(NamedTuple):
    up: Tile
    down: Tile


def _both(tile: Tile) -> Pair:
    return Pair(tile, tile)


# The rule: tiles for one token, and then by the mean rows of an expert.
_SCALAR = _both(Tile(32, 64, 32, stages=2))
_RULE: dict[str, dict[Loop, Pair]] = {
    "single": {
        "16bit": Pair(Tile(16, 64, 128, stages=5), Tile(16, 64, 64, stages=6)),
        "8bit": Pair(Tile(16, 64, 128, stages=6), Tile(16, 64, 128, stages=5)),
        "8bit_block": Pair(Tile(16, 64, 128, stages=6), Tile(16, 128, 128, tma="w")),
        "4bit": Pair(Tile(16, 64, 256, stages=3, tma="w", parts=2), Tile(16, 64, 256, stages=3, tma="w")),
        "decoded": _both(Tile(16, 64, 128)),
        "scalar": _both(Tile(16, 64, 32, stages=2)),
    },
    "thin": {
        "16bit": Pair(Tile(16, 64, 128), Tile(16, 128, 64, tma="w")),
        "8bit": Pair(Tile(16, 128, 128), Tile(16, 128, 128, stages=3, tma="w")),
        "8bit_block": Pair(Tile(16, 256, 128, tma="w"), Tile(16, 128, 128, stages=3, tma="w")),
        "4bit": _both(Tile(16, 128, 128, stages=3, tma="w")),
        "decoded": _both(Tile(16, 64, 128)),
        "scalar": _both(Tile(16, 64, 32, stages=2)),
    },
    "medium": {
        "16bit": _both(Tile(64, 128, 64, tma="w")),
        "8bit": Pair(Tile(64, 128, 128, tma="w"), Tile(64, 128, 128, stages=3, tma="wx")),
        "8bit_block": Pair(Tile(64, 256, 128, warps=8, tma="w"), Tile(64, 128, 128, stages=3, tma="wx")),
        "4bit": Pair(
            Tile(64, 128, 128, stages=3, tma="w", tail=True),
            Tile(64, 128, 128, stages=3, tma="wx", tail=True),
        ),
        "decoded": _both(Tile(64, 128, 64, stages=3)),
        "scalar": _SCALAR,
    },
    "wide": {
        "16bit": Pair(
            Tile(128, 256, 64, warps=8, tma="w", tail=True, sweep=8),
            Tile(128, 256, 64, warps=8, stages=3, tma="wxy", sweep=8, persistent=1),
        ),
        "8bit": Pair(
            Tile(128, 256, 128, warps=8, tma="w", tail=True, sweep=8),
            Tile(128, 256, 128, warps=8, stages=3, tma="wxy", sweep=8, persistent=1),
        ),
        "8bit_block": Pair(
            Tile(128, 256, 128, warps=8, tma="w", tail=True, sweep=8),
            Tile(64, 128, 128, stages=3, tma="wxy", sweep=8),
        ),
        "4bit": Pair(
            Tile(128, 128, 64, tma="w", tail=True, sweep=4), Tile(128, 128, 64, tma="wxy", tail=True, sweep=8)
        ),
        "decoded": _both(Tile(128, 128, 64, warps=8, stages=3, sweep=8)),
        "scalar": _SCALAR,
    },
}
TILE_NAMES: tuple[str, ...] = ("thin", "medium", "wide")

_INTERPRETED_ELEMENTS = 2**17  # beyond this, NumPy's time per element outweighs the time per operation


def check_tile_name(name: str | None) -> None:
    if name is not None and name not in TILE_NAMES:
        raise InvalidInput(unknown("tile", name, TILE_NAMES))


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int, least: int = 1, most: int = 2**30) -> int:
    """The first power of two that holds `count`, kept between `least` and `most`."""
    return max(least, min(1 << max(count - 1, 0).bit_length(), most))


def by_rule(loop: Loop, tokens: int, rows_per_expert: float, name: str | None = None) -> Pair:
    if name is None:
        name = "thin" if rows_per_expert <= 12 else "medium" if rows_per_expert <= 48 else "wide"
    return _RULE["single" if tokens == 1 and name == "thin" else name][loop]


@dataclass(frozen=True)
class Tiling:
    """The block sizes of one call: a tuned pair's, a named tile's, or else the rule's."""

    card: Card
    name: str | None = None
    tokens: int = 0
    rows_per_expert: float = 0
    loop: Loop = "16bit"  # of most of the experts' weights
    tuned: Pair | None = None  # for that loop

    @property
    def _few_big_programs(self) -> bool:
        """The interpreter's time follows programs times loop trips, whatever their size."""
        return self.card.kind == "cpu" and self.name is None and self.tuned is None

    @property
    def overlaps(self) -> bool:
        """Whether a kernel lets the next one start early. In long launches that only takes up room."""
        return self.tokens <= 1024

    def _pair(self, loop: Loop) -> Pair:
        tuned = self.tuned if loop == self.loop else None
        return tuned or by_rule(loop, self.tokens, self.rows_per_expert, self.name)

    @property
    def heights(self) -> set[int]:
        """Places per entry of the plan's tables. One token has a place in each, whatever their height."""
        if self._few_big_programs:
            return {power_of_two(int(3 * self.rows_per_expert), 16, 128)}
        heights = {tile.slots for tile in self._pair(self.loop)}
        return {max(heights)} if self.tokens == 1 else set(heights)

    def gemm(self, loop: Loop, stage: Stage, weight_rows: int, depth: int, result_bytes: int) -> Tile:
        if self._few_big_programs:
            return _sized(max(self.heights), power_of_two(weight_rows, 16, 512), power_of_two(depth, 32, 256))
        tile: Tile = getattr(self._pair(loop), stage)
        if tile.slots > max(self.heights):
            tile = replace(tile, slots=max(self.heights), tail=False)
        return tile.for_card(self.card, loop, result_bytes)

    def logits(self, loop: Loop, tokens: int, experts: int, depth: int) -> Tile:
        """Narrow tiles, since few tokens by few experts must still fill many processors."""
        if self._few_big_programs:
            return _sized(*(power_of_two(size, 16, 256) for size in (tokens, experts, depth)))
        if loop == "scalar":
            return Tile(16, 32, 64, stages=2)
        few = self.name == "thin" if self.name else tokens <= 512
        return (Tile(16, 16, 256) if few else Tile(64, 64, 128)).for_card(self.card, loop)

    def router(self, tokens: int, top_k: int, lanes: int) -> int:
        """Tokens that a program routes, on a card one in each warp. Their slots are a chunk for the sort."""
        if self.card.kind == "cpu":
            return max(1, min(self.rows_of_width(tokens, lanes, 4 * lanes), 256 // power_of_two(top_k)))
        return 4

    def sort_chunk(self, slots: int, lanes: int) -> int:
        """Slots that a program counts and places. It compares them in pairs, so on a card they are few."""
        if self._few_big_programs:
            return power_of_two(slots, 2, min(256, _INTERPRETED_ELEMENTS // lanes))
        return 128 if self.card.kind == "cpu" else 32

    def combine(self, tokens: int) -> tuple[int, int]:
        """Columns for a program, and its warps. Few tokens fill the card only in small pieces."""
        return (128, 1) if tokens <= 16 else (1024, 4)

    def block(self, rows: int, columns: int, on_card: tuple[int, int]) -> tuple[int, int]:
        """Rows and columns per step of a kernel without a matrix product."""
        if self._few_big_programs:
            width = power_of_two(columns, 2, 1024)
            return power_of_two(rows, 2, _INTERPRETED_ELEMENTS // width), width
        if self.card.kind == "cpu":
            return max(on_card[0], 32), on_card[1]
        return on_card

    def rows_of_width(self, rows: int, width: int, elements_on_card: int) -> int:
        """Rows per program of a kernel that needs whole rows."""
        if self._few_big_programs:
            return power_of_two(rows, 1, max(1, _INTERPRETED_ELEMENTS // width))
        return max(32 if self.card.kind == "cpu" else 1, elements_on_card // width)


def _sized(*sizes: int) -> Tile:
    return Tile(*sizes)  # type: ignore[arg-type]
