"""`moehunt tune`."""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from itertools import groupby
from pathlib import Path
from time import monotonic
from typing import Annotated

import torch
from msgspec import to_builtins
from typer import Option, Typer

from moehunt.cases import benchmarks as configs
from moehunt.cases.benchmarks import BenchConfig
from moehunt.cases.errors import InvalidInput
from moehunt.cases.tensors.generate import generate
from moehunt.harness.cli.arguments import Device, Formats, Shapes, Tokens, Tp, listed
from moehunt.harness.config.options import parse_duration
from moehunt.harness.execute.loop import use_device
from moehunt.harness.jobs import InternalError
from moehunt.harness.tune.climb import Climb, Rejected
from moehunt.harness.tune.compiling import Compilers, load_drawn
from moehunt.harness.tune.moves import Move
from moehunt.harness.workers.cores import usable_cores
from moehunt.kernels.launch import gpu_info
from moehunt.kernels.tiles import Tile, TilePair
from moehunt.kernels.tuning.tile_table import add_to_table, entries_in, user_table_path

app = Typer(add_completion=False, rich_markup_mode=None)

Turn = tuple[BenchConfig, Climb, Sequence[Move | TilePair], list[Future[None]]]


def tune(
    cells: Sequence[BenchConfig],
    *,
    device: str,
    workers: int | None,
    seconds: float | None,
    table: Path | None,
) -> int:
    if device == "cpu" or not torch.cuda.is_available():
        raise InvalidInput("tuning needs a GPU: the interpreter's time says nothing of a tile's speed")
    device = use_device(device)
    table, deadline = table or user_table_path(), monotonic() + (seconds or float("inf"))
    add_to_table(table, [])  # a table that cannot be read or written stops it now, not after the search
    climbs: dict[BenchConfig, Climb] = {}
    with Compilers(device, workers or max(1, usable_cores() - 1)) as compilers:
        try:
            turns: deque[Turn] = deque()
            for cell, climb in _climbs(cells, device, table):
                climbs[cell] = climb
                turns.append(_turn(cell, climb, climb.starts, compilers))
            while turns and monotonic() < deadline:
                _take_turn(turns, compilers, table)
        except torch.OutOfMemoryError as error:
            raise InvalidInput("the card cannot hold all these layers: tune fewer at a time") from error
        except BrokenProcessPool as error:
            raise InternalError(
                "a compiling process died; if memory is short, use fewer --workers"
            ) from error
        finally:
            for cell, climb in climbs.items():
                print(*_summary(cell, climb), sep="\n")
            print(f"table: {table}", flush=True)
    if turns:
        print(
            "time ran out before every search had ended; another run goes on from the table", file=sys.stderr
        )
    return 0


def _climbs(cells: Sequence[BenchConfig], device: str, table: Path) -> Iterator[tuple[BenchConfig, Climb]]:
    earlier = entries_in(table)
    for _, group in groupby(cells, lambda cell: cell.layer):
        same_layer = list(group)
        stored, layer = load_drawn(same_layer[0].layer, device)
        for cell in same_layer:
            # One token touches few weights, so it takes more inputs to keep them out of the cache.
            seeds = range(12 if cell.case.tokens < 8 else 2)
            problems = [
                generate(cell.case.replace(seed=seed), device, layer=stored).on_target_device()
                for seed in seeds
            ]
            climb = Climb(layer, cell.case, problems, gpu_info(problems[0].hidden_states.device), earlier)
            if climb.key.loop == "scalar":
                raise InvalidInput(f"{cell.name} has nothing to tune: its widths must be multiples of 16")
            yield cell, climb


def _turn(
    cell: BenchConfig, climb: Climb, challengers: Sequence[Move | TilePair], compilers: Compilers
) -> Turn:
    """While its tiles compile, the other cells take their turns."""
    jobs = [compilers.other_kernels(cell.case)]
    for each in (climb.best, *challengers):
        tiles = [each] if isinstance(each, Move) else [Move("up", "", each.up), Move("down", "", each.down)]
        jobs += [compilers.gemm(cell.case, move.stage, move.tile) for move in tiles]
    return cell, climb, challengers, jobs


def _take_turn(turns: deque[Turn], compilers: Compilers, table: Path) -> None:
    cell, climb, challengers, jobs = turns.popleft()
    for job in jobs:
        job.result()
    try:
        climb.step(challengers)
    except Rejected as reason:
        raise InternalError(f"{cell.name}: the tiles in use are wrong: {reason}") from reason
    add_to_table(table, [climb.entry])
    if moves := climb.next_moves():
        turns.append(_turn(cell, climb, moves, compilers))


def _summary(cell: BenchConfig, climb: Climb) -> Iterator[str]:
    progress = climb.progress
    if progress.best:
        times = f"{progress.started_at:8.1f} -> {progress.best:8.1f} us"
        yield f"{cell.name!s:38} {times} {progress.tried:4} tried  {_pair_text(climb.best)}"
    for pair, reason in progress.rejected:
        yield f"    rejected {_pair_text(pair)}: {reason}"


def _pair_text(pair: TilePair) -> str:
    return " | ".join(map(_tile_text, pair))


def _tile_text(tile: Tile) -> str:
    others = (f"{name}={value}" for name, value in list(to_builtins(tile).items())[3:])
    return " ".join([f"{tile.block_m}x{tile.block_n}x{tile.block_k}", *others])


@app.command("tune")
def command(
    shape: Shapes = None,
    tp: Tp = 1,
    format: Formats = None,
    tokens: Tokens = None,
    time: Annotated[str | None, Option(help="Stop after this long. [default: when no tile gains]")] = None,
    workers: Annotated[
        int | None, Option(min=1, max=256, help="Compiling processes. [default: all cores but one]")
    ] = None,
    device: Device = "auto",
    table: Annotated[
        Path | None,
        Option(help="The table to add to. [default: $MOEHUNT_TILES, or ~/.config/moehunt/tiles.json]"),
    ] = None,
) -> int:
    """Search the built-in kernels' tiles on this GPU, and write the table that the layer reads."""

    chosen = configs.cells(
        listed(shape) or configs.DEFAULT_SHAPES,
        listed(format) or configs.DEFAULT_FORMATS,
        listed(tokens) or configs.DEFAULT_TOKENS,
        tp_size=tp,
    )
    return tune(chosen, device=device, workers=workers, seconds=parse_duration("--time", time), table=table)
