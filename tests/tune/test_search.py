"""The tile search, with a fake clock and the real layer."""

import subprocess
import sys

import pytest
import torch
from msgspec.structs import replace
from support import DEVICE, moehunt

from moehunt.cases.benchmarks import parse_cell
from moehunt.cases.tensors.generate import generate
from moehunt.harness.cli import tune as cli
from moehunt.harness.execute.timing.timers import EagerTimer
from moehunt.harness.tune import search
from moehunt.harness.tune.handlers import load_layer
from moehunt.harness.tune.neighbors import Neighbor, neighbors
from moehunt.harness.tune.search import HillClimb, Verified
from moehunt.harness.workers.pool import Pool
from moehunt.kernels.gemm import launcher
from moehunt.kernels.tiles import Gemv, GpuInfo, Specialized, Tile, TilePair, default_tiles
from moehunt.kernels.tuning import tile_table

FAST = Tile(16, 128, 128, stages=2)


@pytest.fixture
def launched(monkeypatch, tmp_path):
    """The tiles that reach the GEMM. FAST is the fastest, and the user's table is an empty one."""
    tiles, launch_gemm = [], launcher.launch_gemm

    def recording(*arguments):
        tiles.append(arguments[6])
        launch_gemm(*arguments)

    monkeypatch.setattr(launcher, "launch_gemm", recording)
    monkeypatch.setattr(search, "timer_for", lambda calls, device: EagerTimer(calls))
    monkeypatch.setattr(Verified, "sample", lambda verified: 90.0 if verified.tiles.up == FAST else 100.0)
    monkeypatch.setenv("MOEHUNT_TILES", str(tmp_path / "tiles.json"))
    tile_table.add_to_table(tile_table.user_table_path(), [])
    yield tiles
    monkeypatch.undo()
    tile_table.add_to_table(tmp_path / "tiles.json", [])  # so that the next test reads the tables anew


def climb_of(format, wrap=lambda layer: layer, saved=()):
    case = parse_cell(f"2x1x128x128:{format}:4:even").case
    stored, layer = load_layer(case, DEVICE)
    problem = generate(case, DEVICE, layer=stored).on_target_device()
    climb = HillClimb(wrap(layer), case, [problem], saved)
    return climb, lambda tokens: layer(problem.hidden_states[:1].repeat(tokens, 1))


def step(climb, *up_tiles):
    climb.progress.candidates = [Neighbor("up", "", tile) for tile in up_tiles]
    climb.step()


@pytest.mark.parametrize("format", ["bf16", "fp8-block", "int4"])
def test_the_layer_runs_the_tile_that_the_tuner_wrote(launched, format):
    climb, call = climb_of(format)
    step(climb, FAST, Tile(16, 64, 128, stages=2))
    assert (climb.progress.entry.up, climb.progress.best_us) == (FAST, 90)
    tile_table.add_to_table(tile_table.user_table_path(), [climb.progress.entry])
    for tokens, is_near in ((4, True), (7, True), (9, False), (1, False)):
        launched.clear()
        call(tokens)
        assert (launched[:1] == [FAST]) == is_near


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
    start = climb.progress.entry
    step(climb, FAST)
    assert climb.progress.entry == start
    assert [reason in text for _, text in climb.progress.rejected] == [True]


def test_a_search_resumes_from_the_table_that_it_writes_to(launched):
    climb, _ = climb_of("bf16")
    step(climb, FAST)
    assert (
        climb_of("bf16", saved=[climb.progress.entry])[0].progress.entry.up
        == FAST
        != climb_of("bf16")[0].progress.entry.up
    )


def test_a_search_ends(launched):
    climb, _ = climb_of("bf16")
    neighbors = climb.new_neighbors()
    assert len({(each.stage, each.tile) for each in neighbors}) > 5
    assert climb.new_neighbors() == []


def test_on_hopper_the_search_reaches_the_warp_specialized_kernel_and_leaves_it():
    def reached(pair, gpu, hidden=2048):
        key = tile_table.Key(gpu="", loop="4bit", experts=8, top_k=2, hidden=hidden, intermediate=768)
        return {each.tile.specialized for each in neighbors(pair, key, 1024, gpu) if each.stage == "down"}

    hopper, ampere = GpuInfo("cuda", 232_448, hopper=True), GpuInfo("cuda", 166_912)
    wide = default_tiles("4bit", 1024, 256)
    portable = TilePair(*(tile.for_gpu(ampere, "4bit") for tile in wide))
    assert reached(portable, hopper) == {None, Specialized(128), Specialized(160, stages=3)}
    assert reached(portable, hopper, hidden=2880) == reached(portable, ampere) == {None}
    assert reached(wide, hopper) > {None, Specialized(stages=3), Specialized(dynamic=False)}


def test_one_token_reaches_the_gemv_and_leaves_it():
    def reached(pair, loop="8bit", top_k=8):
        key = tile_table.Key(gpu="", loop=loop, experts=64, top_k=top_k, hidden=2048, intermediate=256)
        return [
            each.tile
            for each in neighbors(pair, key, 1, GpuInfo("cuda", 232_448, hopper=True))
            if each.stage == "down"
        ]

    default = default_tiles("8bit", 1, 1)
    portable = TilePair(*(replace(tile, gemv=None) for tile in default))
    assert {each.gemv for each in reached(portable)} == {None, Gemv(4, 4, 1)}  # one step holds K = 256
    assert {each.gemv for each in reached(default)} > {None, Gemv(8, 4), Gemv(4, 2), Gemv(4, 2, 2)}
    assert {replace(each, gemv=None) for each in reached(default)} == {portable.down}
    assert len(reached(default, top_k=17)) > 1
    assert {each.gemv for each in reached(default, top_k=17)} == {None}
    assert {each.gemv for each in reached(default_tiles("4bit", 1, 1), "4bit")} == {None}


def test_workers_compile_and_search_and_the_table_gets_the_result(tmp_path, capsys, monkeypatch):
    """The clock is real here, so only the first step is taken and any tile may win."""
    monkeypatch.setattr(cli, "monotonic", iter([0, 0, 0, 2]).__next__)
    chosen = [parse_cell(f"2x1x128x128:bf16:{tokens}:even") for tokens in (1, 9)]
    with (
        Pool("triton", device=DEVICE, workers=1) as timer,
        Pool("triton", device=DEVICE, workers=1) as compilers,
    ):
        cli.tune(chosen, timer, compilers, tmp_path / "tiles.json", seconds=1)
    assert [entry.tokens for entry in tile_table.read_table(tmp_path / "tiles.json")] == [1, 9]
    printed = capsys.readouterr()
    assert printed.out.count(" tried ") == 2
    assert "rejected" not in printed.out
    assert "time ran out" in printed.err


def test_the_command_leaves_torch_to_the_workers():
    script = "import sys, moehunt.harness.cli.tune; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.skipif(DEVICE != "cpu", reason="needs no GPU")
def test_it_refuses_to_tune_the_interpreter(tmp_path):
    assert moehunt(tmp_path, "tune", "--table", "tiles.json").is_one_line_error("needs a GPU")
    assert not (tmp_path / "tiles.json").exists()
