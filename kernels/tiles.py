"""How work is cut into programs. Importing it does not import Triton."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from moehunt.cases.errors import InvalidInput, unknown
from moehunt.kernels.dispatch import DeviceKind

# What a GEMM's inner loop does, which decides how large a tile still fits the registers:
#   16bit    tensor cores on fp16 or bf16, straight from memory
#   8bit     tensor cores on fp8 or int8 codes
#   decoded  tensor cores on weights that are dequantized in registers
#   scalar   fp32 products, loads that cannot be vectorised, or a scale gathered for every weight
Work = Literal["16bit", "8bit", "decoded", "scalar"]


class Card(NamedTuple):
    kind: DeviceKind
    shared_memory: int = 0  # bytes that one program may use
    has_e4m3: bool = True


class Tile(NamedTuple):
    slots: int
    weight_rows: int
    depth: int
    warps: int = 4
    stages: int = 4


# Every tile of a name is as high as its 16-bit tile or divides it, so one tile table serves them all.
_TILES: dict[str, dict[Work, Tile]] = {
    "thin": {
        "16bit": Tile(16, 64, 128),
        "8bit": Tile(16, 64, 128),
        "decoded": Tile(16, 64, 128),
        "scalar": Tile(16, 64, 32, stages=2),
    },
    "medium": {
        "16bit": Tile(64, 128, 64),
        "8bit": Tile(64, 128, 128, stages=3),
        "decoded": Tile(64, 128, 64, stages=3),
        "scalar": Tile(32, 64, 32, stages=2),
    },
    "wide": {
        "16bit": Tile(128, 256, 64, warps=8),
        "8bit": Tile(128, 128, 128, warps=8),
        "decoded": Tile(128, 128, 64, warps=8, stages=3),
        "scalar": Tile(32, 64, 32, stages=2),
    },
}
TILE_NAMES: tuple[str, ...] = tuple(_TILES)

_INTERPRETED_ELEMENTS = 2**17  # beyond this, NumPy's time per element outweighs the time per operation


def check_tile_name(name: str | None) -> None:
    if name is not None and name not in TILE_NAMES:
        raise InvalidInput(unknown("tile", name, TILE_NAMES))


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int, least: int = 1, most: int = 2**30) -> int:
    """The first power of two that holds `count`, kept between `least` and `most`."""
    return max(least, min(1 << max(count - 1, 0).bit_length(), most))


def name_by_rule(rows_per_expert: float) -> str:
    if rows_per_expert <= 12:
        return "thin"
    return "medium" if rows_per_expert <= 64 else "wide"


@dataclass(frozen=True)
class Tiling:
    """The block sizes of one call: those of a named tile, or else the rule's."""

    card: Card
    name: str | None = None

    @property
    def _few_big_programs(self) -> bool:
        """The interpreter's time follows programs times loop trips, whatever their size."""
        return self.card.kind == "cpu" and self.name is None

    def table_height(self, slots: int, experts: int) -> int:
        """Slots per entry of the tile table. Every GEMM tile's height divides it."""
        if self._few_big_programs:
            return power_of_two(cdiv(3 * slots, experts), 16, 128)
        return _TILES[self.name or name_by_rule(slots / experts)]["16bit"].slots

    def gemm(self, work: Work, height: int, weight_rows: int, depth: int) -> Tile:
        if self._few_big_programs:
            return Tile(height, power_of_two(weight_rows, 16, 512), power_of_two(depth, 32, 256))
        tile = next(tiles[work] for tiles in _TILES.values() if tiles["16bit"].slots == height)
        return self._fitted(tile, element_size=1 if work == "8bit" else 2)

    def logits(self, work: Work, tokens: int, experts: int, depth: int) -> Tile:
        """Narrow tiles, since few tokens by few experts must still fill many processors."""
        if self._few_big_programs:
            sizes = (power_of_two(size, 16, 256) for size in (tokens, experts, depth))
            return Tile(*sizes)
        if work == "scalar":
            return Tile(16, 32, 64, stages=2)
        few = self.name == "thin" if self.name else tokens <= 512
        return self._fitted(Tile(16, 16, 256) if few else Tile(64, 64, 128), element_size=2)

    def block(self, rows: int, columns: int, on_card: tuple[int, int]) -> tuple[int, int]:
        """Rows and columns per step of a kernel without a matrix product."""
        if self._few_big_programs:
            width = power_of_two(columns, 2, 1024)
            return power_of_two(rows, 2, _INTERPRETED_ELEMENTS // width), width
        if self.card.kind == "cpu":
            return max(on_card[0], 32), on_card[1]
        return on_card

    def _fitted(self, tile: Tile, element_size: int) -> Tile:
        """The tile with no more stages than the card's shared memory holds."""
        if self.card.kind == "cpu":
            return tile
        stage_bytes = (tile.slots + tile.weight_rows) * tile.depth * element_size
        deepest = 2 if self.card.kind == "rocm" else self.card.shared_memory // stage_bytes
        return tile._replace(stages=max(1, min(tile.stages, deepest)))
