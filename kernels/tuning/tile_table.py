"""Tuned tiles, looked up by card and layer. `moehunt tune` writes them; nothing is tuned during a call."""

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
from moehunt.kernels.tiles import Loop, Pair, Tile

FORMAT = "moehunt-tiles"
SHIPPED = Path(__file__).parent / "tables"
_VARIABLE = "MOEHUNT_TILES"
_FARTHEST = 2.0  # a tuned token count serves those within this factor of it


class Key(Struct, frozen=True, order=True, kw_only=True, forbid_unknown_fields=True):
    gpu: str
    loop: Loop
    experts: int  # of all ranks, since it decides the rows that each one gets
    top_k: int
    hidden: int
    intermediate: int


class Entry(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    key: Key
    tokens: Annotated[int, Meta(ge=1)]
    up: Tile
    down: Tile


class _Table(Struct, forbid_unknown_fields=True):
    entries: list[Entry]


Chooser = Callable[[Key, int], Pair | None]
_choosers: list[Chooser] = []


def own_table() -> Path:
    """The user's table, whose entries come before the shipped ones."""
    # Unlike pathlib, os.path raises nothing in a container whose user has no home, or may not look into it.
    settings = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))  # noqa: PTH111
    return Path(os.environ.get(_VARIABLE) or settings / "moehunt" / "tiles.json")


def read_table(path: Path) -> list[Entry]:
    return load(path, FORMAT, _Table).entries


def entries_in(path: Path) -> list[Entry]:
    """None, if no such table is in sight."""
    return read_table(path) if os.path.exists(path) else []  # noqa: PTH110


def add_to_table(path: Path, entries: Iterable[Entry]) -> None:
    """They replace those of the same key and token count, and the others stay."""
    merged = {(each.key, each.tokens): each for each in [*entries_in(path), *entries]}
    store(path, FORMAT, _Table([merged[each] for each in sorted(merged)]), expanded_levels=2)
    _tables.cache_clear()


@functools.cache
def _tables() -> dict[Key, dict[int, Pair]]:
    own = read_table(own_table()) if os.environ.get(_VARIABLE) else entries_in(own_table())
    shipped = (entry for path in sorted(SHIPPED.glob("*.json")) for entry in read_table(path))
    tables: dict[Key, dict[int, Pair]] = {}
    for entry in (*shipped, *own):
        tables.setdefault(entry.key, {})[entry.tokens] = Pair(entry.up, entry.down)
    return tables


def tuned(key: Key, tokens: int) -> Pair | None:
    """The tiles of the nearest token count, if one is near. Those for one token serve no other count."""
    if _choosers:
        return _choosers[-1](key, tokens)
    by_tokens = _tables().get(key, {})
    distances = {count: abs(math.log(count / tokens)) for count in by_tokens if (count == 1) == (tokens == 1)}
    nearest = min(distances, key=distances.__getitem__, default=None)
    return None if nearest is None or distances[nearest] > math.log(_FARTHEST) else by_tokens[nearest]


def tuned_elsewhere(key: Key, tokens: int) -> list[Pair]:
    """For the same layer on other cards: where a search may start."""
    same = (table for other, table in _tables().items() if replace(other, gpu=key.gpu) == key)
    return [table[tokens] for table in same if tokens in table]


@contextmanager
def choosing(chooser: Chooser) -> Iterator[None]:
    """Inside, `chooser` answers in place of the tables. So the tuner learns its keys from the layer."""
    _choosers.append(chooser)
    try:
        yield
    finally:
        _choosers.pop()
