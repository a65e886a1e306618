"""The shipped tile tables, and those that users write."""

import json
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from moehunt.cases.benchmarks import parse_cell
from moehunt.cases.errors import InvalidInput
from moehunt.cases.tensors.generate import generate
from moehunt.harness.execute.timing.verify import judge_output
from moehunt.harness.ops.layer.op import LayerOp
from moehunt.harness.tune.handlers import load_layer
from moehunt.harness.tune.neighbors import is_worth_trying
from moehunt.kernels.tiles import GpuInfo, Tile
from moehunt.kernels.tuning import tile_table

FORMATS = {"16bit": "bf16", "8bit": "fp8-channel", "8bit_block": "fp8-block", "4bit": "int4"}
HOPPER = GpuInfo("cuda", 232_448, hopper=True, num_sms=132)
SAMPLE = Path(__file__).parents[1] / "stored" / "v1" / "tiles.json"
SHIPPED = [
    entry for path in sorted(tile_table.SHIPPED.glob("*.json")) for entry in tile_table.read_table(path)
]
LAYERS = defaultdict(lambda: defaultdict(set))
for _entry in SHIPPED:
    _key = _entry.key
    _layer = f"{_key.experts}x{_key.top_k}x{_key.hidden}x{_key.intermediate}:{FORMATS[_key.loop]}"
    LAYERS[_layer][_entry.tokens].add(_entry.tiles)


def test_both_gpus_have_tables_whose_tiles_fit_them():
    assert {entry.key.gpu for entry in SHIPPED} == {"NVIDIA H200", "NVIDIA H100 80GB HBM3"}
    assert [each for each in SHIPPED if not is_worth_trying(each.tiles, each.key, each.tokens, HOPPER)] == []


@pytest.mark.gpu
@pytest.mark.parametrize("layer", LAYERS)
def test_every_shipped_tile_passes_the_judge_at_its_size_and_repeats_its_bits(layer):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the shipped tiles are for Hopper")
    stored, module = load_layer(parse_cell(f"{layer}:1:even").layer, "cuda")
    for tokens, pairs in LAYERS[layer].items():
        case = parse_cell(f"{layer}:{tokens}:even").case.replace(seed=99)  # not the inputs of the tuning
        problem = generate(case, "cuda", layer=stored).on_target_device()
        op = LayerOp(case, problem, keep_reference=True)
        for pair in pairs:
            with tile_table.override_tiles(lambda *_, pair=pair: pair):
                first, *others = (
                    module(problem.hidden_states, router_logits=problem.router_logits) for _ in range(6)
                )
            assert judge_output(op, first) <= 1, (tokens, pair)
            assert all(torch.equal(first, each) for each in others), (tokens, pair)


def test_the_first_format_still_opens():
    first, second = tile_table.read_table(SAMPLE)
    assert (first.key.loop, first.tokens, first.up) == (
        "4bit",
        1,
        Tile(16, 64, 256, stages=3, tma="w", split_k=2),
    )
    assert second.down == Tile(128, 256, 64, warps=8, stages=3, tma="wxy", group_size_m=8, persistent=1)


def test_a_table_is_written_with_the_keys_of_the_first_format(tmp_path):
    shipped = tile_table.SHIPPED / "h200.json"
    tile_table.add_to_table(tmp_path / "tiles.json", tile_table.read_table(shipped))
    assert json.loads((tmp_path / "tiles.json").read_text()) == json.loads(shipped.read_text())


def test_adding_keeps_the_other_entries(tmp_path):
    first, second = tile_table.read_table(SAMPLE)
    retuned = tile_table.Entry(key=first.key, tokens=first.tokens, up=first.down, down=first.down)
    tile_table.add_to_table(tmp_path / "tiles.json", [first, second])
    tile_table.add_to_table(tmp_path / "tiles.json", [retuned])
    assert set(tile_table.read_table(tmp_path / "tiles.json")) == {retuned, second}


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda table: table.update(version=2), "upgrade"),
        (lambda table: table["entries"][0]["up"].update(slots=24), "slots"),
        (lambda table: table["entries"][0]["up"].update(stagse=2), "'stagse'; did you mean 'stages'"),
        (lambda table: table["entries"][0]["up"].update(tma="w\n"), "tma"),
    ],
)
def test_a_bad_table_is_named_and_not_overwritten(tmp_path, damage, words):
    table = json.loads(SAMPLE.read_text())
    damage(table)
    (path := tmp_path / "tiles.json").write_text(text := json.dumps(table))
    with pytest.raises(InvalidInput, match=f"tiles.json.*{words}"):
        tile_table.add_to_table(path, [])
    assert path.read_text() == text
