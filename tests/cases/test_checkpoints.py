"""Writing a case as a checkpoint and reading it back, whole or damaged."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from moehunt.cases.case import Case
from moehunt.cases.checkpoints.corruption import check_values
from moehunt.cases.checkpoints.families import CORE_FAMILIES, FAMILIES
from moehunt.cases.checkpoints.read import read_layer
from moehunt.cases.checkpoints.write import LAYER, write_checkpoint
from moehunt.cases.errors import InvalidInput
from moehunt.cases.formats.table import FORMATS
from moehunt.cases.search.space import Space
from moehunt.cases.tensors.generate import generate
from moehunt.reference.arithmetic.emulation import Emulation


def written(folder, **partial):
    families = (partial["family"],) if "family" in partial else tuple(CORE_FAMILIES)
    case = Space({"family": families, "routing": ("router",)}).nearest_valid(
        {"tokens": 4, "experts": 4, "top_k": 2, "hidden": 64, "intermediate": 64} | partial, partial
    )
    assert isinstance(case, Case)
    problem = generate(case)
    write_checkpoint(case, problem.layer, folder)
    return case, problem


@pytest.mark.parametrize(
    "partial",
    [{"family": name} for name in FAMILIES]
    + [{"format": name, "files": 3, "other_layers": True} for name in FORMATS],
    ids=lambda partial: next(iter(partial.values())),
)
def test_what_is_read_back_is_the_same_layer(tmp_path, partial):
    case, problem = written(tmp_path, **partial)
    read = generate(case, layer=read_layer(tmp_path, LAYER))
    expected = Emulation(problem).run()
    assert expected.abs().max() > 0
    torch.testing.assert_close(Emulation(read).run(), expected, rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize(
    ("damage", "format", "named"),
    [
        ("missing_expert", "unquantized", "experts.3.gate_proj.weight is missing"),
        ("missing_scale", "awq", "experts.3.down_proj.scales is missing"),
        ("wrong_shape", "gptq", "experts.3.down_proj.qweight has shape"),
        ("cut_file", "unquantized", "cut short inside tensor model.layers.1.mlp"),
        ("g_idx", "gptq", "experts.3.down_proj.g_idx has a group outside"),
        ("input_scales", "fp8_modelopt", "experts.3.up_proj.input_scale is"),
    ],
)
def test_damage_is_refused_with_the_tensors_name(tmp_path, damage, format, named):
    written(tmp_path, damage=damage, format=format)
    with pytest.raises(InvalidInput, match=named):
        check_values(read_layer(tmp_path, LAYER))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "qwen3_moee"}, "did you mean 'qwen3_moe'"),
        ({"num_experts_per_tok": 9}, "top-9 of 4 experts"),
        ({"hidden_size": "wide"}, "bad hidden_size"),
        ({"num_experts": 10**9}, "bad num_experts"),
        ({"hidden_act": "tanh"}, "unknown hidden_act"),
    ],
)
def test_a_bad_config_names_its_key(tmp_path, change, words):
    written(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InvalidInput, match=words):
        read_layer(tmp_path, LAYER)


def test_a_config_as_an_editor_saves_it_reads_the_same(tmp_path):
    written(tmp_path)
    before, config = read_layer(tmp_path, LAYER).spec, tmp_path / "config.json"
    config.write_bytes(
        json.dumps(json.loads(config.read_text()), sort_keys=True, indent=1)
        .replace("\n", "\r\n")
        .encode("utf-8-sig")
    )
    assert read_layer(tmp_path, LAYER).spec == before


def test_only_the_files_that_hold_the_layer_are_opened(tmp_path):
    written(tmp_path, files=3)
    index = tmp_path / "model.safetensors.index.json"
    content = json.loads(index.read_text())
    content["weight_map"]["lm_head.weight"] = "absent.safetensors"
    index.write_text(json.dumps(content))
    assert len(read_layer(tmp_path, LAYER).experts) == 4
    content["weight_map"]["lm_head.weight"] = "../outside.safetensors"
    index.write_text(json.dumps(content))
    with pytest.raises(InvalidInput, match="outside its folder"):
        read_layer(tmp_path, LAYER)


def test_pickled_weights_are_never_read(tmp_path):
    written(tmp_path)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(InvalidInput, match="pickled weights are never read"):
        read_layer(tmp_path, LAYER)


def test_a_dense_layer_is_refused_with_the_layers_that_are_not(tmp_path):
    written(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors") | {
        "model.layers.0.mlp.up_proj.weight": torch.ones(2, 2)
    }
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InvalidInput, match="the MoE layers are 1"):
        read_layer(tmp_path, 0)
