"""The search, with a clock that is made up and a layer that is not."""

import pytest
import torch
from support import DEVICE, moehunt

from moehunt.cases.benchmarks import parse_cell
from moehunt.cases.tensors.generate import generate
from moehunt.harness.execute.timing.timers import EagerTimer
from moehunt.harness.tune import climb as climbing
from moehunt.harness.tune.climb import Climb, Timed
from moehunt.harness.tune.compiling import load_drawn
from moehunt.harness.tune.moves import Move
from moehunt.kernels.gemm import launcher
from moehunt.kernels.launch import gpu_info
from moehunt.kernels.tiles import Tile
from moehunt.kernels.tuning import tile_table

FAST = Tile(16, 128, 128, stages=2)


@pytest.fixture
def launched(monkeypatch, tmp_path):
    """The tiles that reach the GEMM. FAST is the fastest, and the user's table is an empty one."""
    tiles, launch_gemm = [], launcher.launch_gemm

    def noting(*arguments):
        tiles.append(arguments[6])
        launch_gemm(*arguments)

    monkeypatch.setattr(launcher, "launch_gemm", noting)
    monkeypatch.setattr(climbing, "timer_for", lambda calls, device: EagerTimer(calls))
    monkeypatch.setattr(Timed, "sample", lambda timed: 100.0 - 10 * (timed.pair.up == FAST))
    monkeypatch.setenv("MOEHUNT_TILES", str(tmp_path / "tiles.json"))
    tile_table.add_to_table(tile_table.user_table_path(), [])
    yield tiles
    monkeypatch.undo()
    tile_table.add_to_table(tmp_path / "tiles.json", [])  # so that the next test reads the tables anew


def climb_of(format, wrap=lambda layer: layer, earlier=()):
    case = parse_cell(f"2x1x128x128:{format}:4:even").case
    stored, layer = load_drawn(case, DEVICE)
    problem = generate(case, DEVICE, layer=stored).on_target_device()
    climb = Climb(wrap(layer), case, [problem], gpu_info(problem.hidden_states.device), earlier)
    return climb, lambda tokens: layer(problem.hidden_states[:1].repeat(tokens, 1))


@pytest.mark.parametrize("format", ["bf16", "fp8-block", "int4"])
def test_the_layer_runs_the_tile_that_the_tuner_wrote(launched, format):
    climb, call = climb_of(format)
    climb.step([Move("up", "", FAST), Move("up", "", Tile(16, 64, 128, stages=2))])
    assert (climb.best.up, climb.progress.best) == (FAST, 90)
    tile_table.add_to_table(tile_table.user_table_path(), [climb.entry])
    for tokens, is_near in ((4, True), (7, True), (9, False), (1, False)):
        launched.clear()
        call(tokens)
        assert (launched[0] == FAST) == is_near


@pytest.mark.parametrize(
    ("fault", "reason"), [("wrong", "fails the judge"), ("racy", "differs between calls")]
)
def test_a_faster_tile_is_rejected_if_its_output_is_bad(launched, fault, reason):
    def faulty(layer):
        def call(*arguments, **options):
            out = layer(*arguments, **options)
            if launched[-2] == FAST and fault == "wrong":
                out[-1, -1] += 0.25
            if launched[-2] == FAST and fault == "racy":
                out.view(torch.int16)[0, 0] ^= len(launched) // 2 % 2
            return out

        return call

    climb, _ = climb_of("bf16", faulty)
    start = climb.best
    climb.step([Move("up", "", FAST)])
    assert climb.best == start
    assert [reason in text for _, text in climb.progress.rejected] == [True]


def test_a_search_goes_on_from_the_table_that_it_writes_to(launched):
    climb, _ = climb_of("bf16")
    climb.step([Move("up", "", FAST)])
    assert climb_of("bf16", earlier=[climb.entry])[0].best.up == FAST != climb_of("bf16")[0].best.up


def test_a_search_ends(launched):
    climb, _ = climb_of("bf16")
    moves = climb.next_moves()
    assert len({(move.stage, move.tile) for move in moves}) > 5
    assert climb.next_moves() == []


@pytest.mark.skipif(DEVICE != "cpu", reason="needs no GPU")
def test_it_refuses_to_tune_the_interpreter(tmp_path):
    assert moehunt(tmp_path, "tune", "--table", "tiles.json").is_one_line_error("needs a GPU")
    assert not (tmp_path / "tiles.json").exists()
