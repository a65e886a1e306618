"""The header of a safetensors file, for the files that the library cannot open: remote or truncated ones."""

import json
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from moehunt.cases.errors import InvalidCheckpoint
from moehunt.cases.search.constraints import MAX_ELEMENTS

MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class Entry(NamedTuple):
    dtype: str
    shape: list[int]
    start: int  # from the start of the file
    end: int


def read_header(read: Callable[[int, int], bytes]) -> dict[str, Entry]:
    """Each tensor's entry, by name. `read(start, count)` returns bytes of the file."""
    length = int.from_bytes(read(0, 8), "little")
    if not 0 < length <= MAX_HEADER_BYTES:
        raise InvalidCheckpoint(f"its header claims {length} bytes")
    try:
        entries = {
            name: Entry(entry["dtype"], entry["shape"], *(8 + length + at for at in entry["data_offsets"]))
            for name, entry in json.loads(read(8, length)).items()
            if name != "__metadata__"
        }
        absurd = [name for name, entry in entries.items() if not _is_plausible(entry)]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidCheckpoint("its header is cut short or malformed") from error
    if absurd:
        entry = entries[absurd[0]]
        raise InvalidCheckpoint(
            f"its header gives {absurd[0]} shape {entry.shape} in {entry.end - entry.start} bytes"
        )
    return entries


def _is_plausible(entry: Entry) -> bool:
    if not all(type(each) is int and each >= 0 for each in (*entry.shape, entry.start, entry.end)):
        return False
    elements = math.prod(entry.shape)
    # An element has 4 to 64 bits.
    return elements <= MAX_ELEMENTS and elements // 2 <= entry.end - entry.start <= elements * 8


def header_bytes(entries: Mapping[str, Entry]) -> bytes:
    """The header of a file that holds these tensors back to back."""
    header, at = {}, 0
    for name, entry in entries.items():
        size = entry.end - entry.start
        header[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [at, at + size]}
        at += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
