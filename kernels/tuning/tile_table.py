"""Tuned tiles, looked up by GPU and layer shape. `moehunt tune` writes them; a call never autotunes."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from moehunt.cases.versioned import load, store
from moehunt.kernels.tiles import Mainloop, Tile, TilePair

FORMAT = "moehunt-tiles"
SHIPPED = Path(__file__).parent / "tables"
_VARIABLE = "MOEHUNT_TILES"
_MAX_TOKEN_RATIO = 2.0  # an entry serves token counts within this factor of its own


class Key(Struct, frozen=True, order=True, kw_only=True, forbid_unknown_fields=True):
    gpu: str
    loop: Mainloop
    experts: int  # over all ranks, since that sets the rows per expert
    top_k: int
    hidden: int
    intermediate: int


class Entry(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    key: Key
    tokens: Annotated[int, Meta(ge=1)]
    up: Tile
    down: Tile

    @property
    def tiles(self) -> TilePair:
        return TilePair(self.up, self.down)


class _Table(Struct, forbid_unknown_fields=True):
    entries: list[Entry]


TileOverride = Callable[[Key, int], TilePair | None]
_overrides: list[TileOverride] = []
_generation = 0


def user_table_path() -> Path:
    """The user's table. Its entries take precedence over the shipped ones."""
    # Unlike pathlib, os.path raises nothing in a container whose user has no home, or may not look into it.
    settings = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))  # noqa: PTH111
    return Path(os.environ.get(_VARIABLE) or settings / "moehunt" / "tiles.json")


def read_table(path: Path) -> list[Entry]:
    return load(path, FORMAT, _Table).entries


def entries_in(path: Path) -> list[Entry]:
    """The table's entries, or an empty list if the file does not exist."""
    return read_table(path) if os.path.exists(path) else []  # noqa: PTH110


def add_to_table(path: Path, entries: Iterable[Entry]) -> None:
    """Add entries to the file, replacing those with the same key and token count."""
    global _generation
    merged = {(each.key, each.tokens): each for each in [*entries_in(path), *entries]}
    store(path, FORMAT, _Table([merged[each] for each in sorted(merged)]), expanded_levels=2)
    _tables.cache_clear()
    _generation += 1


def generation() -> int | None:
    """While this number stays, so do the answers of `tuned`. None under `override_tiles`."""
    return None if _overrides else _generation


@functools.cache
def _tables() -> dict[Key, dict[int, TilePair]]:
    own = read_table(user_table_path()) if os.environ.get(_VARIABLE) else entries_in(user_table_path())
    shipped = (entry for path in sorted(SHIPPED.glob("*.json")) for entry in read_table(path))
    tables: dict[Key, dict[int, TilePair]] = {}
    for entry in (*shipped, *own):
        tables.setdefault(entry.key, {})[entry.tokens] = entry.tiles
    return tables


def tuned(key: Key, tokens: int) -> TilePair | None:
    """The tiles tuned for the nearest token count, or None. Single-token entries serve only one token."""
    if _overrides:
        return _overrides[-1](key, tokens)
    by_tokens = _tables().get(key, {})
    distances = {count: abs(math.log(count / tokens)) for count in by_tokens if (count == 1) == (tokens == 1)}
    nearest = min(distances, key=distances.__getitem__, default=None)
    return None if nearest is None or distances[nearest] > math.log(_MAX_TOKEN_RATIO) else by_tokens[nearest]


def tuned_on_other_gpus(key: Key, tokens: int) -> list[TilePair]:
    """Every GPU's tiles for this layer and token count: starting points for the tuner."""
    same = (table for other, table in _tables().items() if replace(other, gpu=key.gpu) == key)
    return [table[tokens] for table in same if tokens in table]


@contextmanager
def override_tiles(override: TileOverride) -> Iterator[None]:
    """Within the block, `override(key, tokens)` replaces the table lookup. For the tuner."""
    _overrides.append(override)
    try:
        yield
    finally:
        _overrides.pop()
