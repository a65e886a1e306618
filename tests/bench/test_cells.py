import json
import subprocess
import sys

import pytest
import torch
from support import DEVICE, Judge

from moehunt.cases.benchmarks import FORMATS, cells, parse_cell
from moehunt.cases.errors import InvalidInput
from moehunt.cases.shapes import REAL_SHAPES
from moehunt.cases.tensors.rng import HashRng
from moehunt.cases.tensors.weights import generate_layer
from moehunt.harness.adapters.builtin.layer import ENTRIES
from moehunt.harness.execute.loop import load_functions
from moehunt.harness.execute.timing.jobs import choose_function
from moehunt.reference.decode import Decoder


def sizes(cell):
    return {name: getattr(cell.case, name) for name in ("experts", "top_k", "hidden", "intermediate")}


def test_the_default_cells_are_three_real_shapes_by_five_token_counts():
    found = cells()
    assert len(found) == 15
    assert all(sizes(cell) == REAL_SHAPES[cell.name.shape] for cell in found)
    assert len({str(cell.layer) for cell in cells(routings=["even", "skewed"])}) == 3


def test_a_name_gives_its_cell_back():
    found = cells(["deepseek-v3-tp2", "32x4x256x1024"], list(FORMATS), [3], ["skewed", "grouped"], tp_size=4)
    assert [parse_cell(str(cell.name)) for cell in found] == found
    assert (found[0].name.shape, found[0].case.intermediate) == ("deepseek-v3-tp8", 256)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "brand_new"])
def test_a_config_gives_its_experts_sizes(tmp_path, model_type):
    text = {"model_type": model_type, "hidden_size": 64, "num_experts": 6, "num_experts_per_tok": 2}
    text |= {"intermediate_size": 999, "moe_intermediate_size": 32}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": text}))
    (cell,) = cells([str(tmp_path), str(tmp_path / "config.json")], tokens=[1], tp_size=2)
    assert str(cell.name) == f"{model_type}-6x2x64x32-tp2:bf16:1:even"
    assert sizes(cell) == {"experts": 6, "top_k": 2, "hidden": 64, "intermediate": 16}
    assert parse_cell(str(cell.name)) == cell


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("mixtral", "is no cell"),
        ("mixtrel:bf16:1:even", "did you mean 'mixtral'"),
        ("mixtral:int3:1:even", "unknown format"),
        ("mixtral:bf16:1:uneven", "unknown routing"),
        ("mixtral:bf16:0:even", "without a token"),
        ("mixtral:bf16:many:even", "tokens cannot be"),
        ("mixtral-tp3:bf16:1:even", "3 ranks cannot share"),
        ("mixtral:bf16:1:grouped", "groups"),
        ("gpt-oss:int4:1:even", "fills the format's words and groups"),
        ("2x4x8x8:bf16:1:even", "top_k is at most experts"),
        ("0x4x8x8:bf16:1:even", "experts cannot be"),
    ],
)
def test_a_bad_cell_names_its_cause(text, cause):
    with pytest.raises(InvalidInput, match=cause):
        parse_cell(text)


@pytest.mark.parametrize("format", ["bf16", "fp8-block", "fp8-channel", "int4", "int4-zp"])
def test_a_loader_and_a_function_get_the_same_weights(format):
    cell, decode = parse_cell(f"2x1x256x128:{format}:1:even"), Decoder(torch.device("cpu"))
    cases = cell.case, next(cell.forms(loader=False))
    loaded, plain = (generate_layer(case, HashRng("0")).experts[1].projections for case in cases)
    assert all(torch.equal(decode(loaded[role]).weight, decode(plain[role]).weight) for role in loaded)


def test_the_built_in_loader_takes_every_cell_with_logits():
    signatures = [each.signature for each in load_functions("triton", DEVICE)]
    for cell in cells(["qwen3-30b"], list(FORMATS), [1], ["even", "skewed", "grouped"]):
        index, case = choose_function(signatures, cell)
        assert (signatures[index].is_loader, case) == (True, cell.case)


def test_grouped_routing_loads_without_a_shared_expert():
    verdict = Judge(ENTRIES[1])(parse_cell("16x2x32x32:bf16:2:grouped").case, rounding=None)
    assert verdict.outcome == "passed", verdict


def test_the_command_itself_imports_no_torch():
    look = "import sys, moehunt.harness.bench.benchmark; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", look], check=False).returncode == 0
