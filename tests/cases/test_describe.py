"""`moehunt describe`."""

import json
import subprocess
import sys

import pytest
from support import moehunt

from moehunt.cases.checkpoints.read import read_layer
from moehunt.cases.checkpoints.summary import summarize
from moehunt.cases.checkpoints.write import LAYER, write_checkpoint
from moehunt.cases.formats.table import FORMATS
from moehunt.cases.search.space import Space
from moehunt.cases.tensors.generate import generate

CONFIG = {
    "model_type": "kimi_k2",
    "hidden_size": 256,
    "moe_intermediate_size": 128,
    "n_routed_experts": 24,
    "num_experts_per_tok": 3,
    "n_group": 1,
    "num_hidden_layers": 4,
    "scoring_func": "softmax",
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    excluded = ["model.layers.0*", "*.shared_experts*"]
    side = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": excluded}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(side))
    return tmp_path


def test_it_says_how_the_layer_is_read(folder):
    ran = moehunt(folder, "describe", ".")
    assert ran.code == 0
    for words in (
        "24 experts, top-3, hidden 256, intermediate 128",
        "softmax scores, selection bias, renormalized, scaled by 2.5",
        "4-bit nvfp4_modelopt weights, a scale per group of 16, nvfp4 inputs",
        "intermediate 128; unquantized",
        "transformers' deepseek_v3 does not obey it",
        "the config has no dtype",
    ):
        assert words in ran.out


def test_json_has_the_case_fields(folder):
    fields = json.loads(moehunt(folder, "describe", "config.json", "--json").out)
    expected = {
        "family": "deepseek_v3",
        "experts": 24,
        "top_k": 3,
        "dtype": "bf16",
        "format": "nvfp4_modelopt",
    }
    assert expected.items() <= fields.items()


def test_it_does_not_import_torch(folder):
    command = [sys.executable, "-X", "importtime", "-m", "moehunt.harness", "describe", str(folder)]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "moehunt.cases.checkpoints.summary" in imports
    assert "torch" not in imports


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "zaya"}, "a router that is an MLP"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes' own layout"),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, change, words):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | change))
    assert moehunt(tmp_path, "describe", ".").is_one_line_error(words)


@pytest.mark.parametrize(("path", "words"), [("absent", "no such file or folder"), (".", "config.json")])
def test_a_missing_config_is_named(tmp_path, path, words):
    assert moehunt(tmp_path, "describe", path).is_one_line_error(words)


@pytest.mark.parametrize("format", [name for name in FORMATS if name != "mxfp4_deepseek"])
def test_the_config_alone_gives_the_scheme_that_the_tensors_have(tmp_path, format):
    """A written `mxfp4_deepseek` config has no `expert_dtype`, so only its tensors tell."""
    sizes = {"tokens": 1, "experts": 2, "top_k": 1, "hidden": 64, "intermediate": 64, "format": format}
    case = Space({"family": ("deepseek_v3", "gpt_oss"), "routing": ("router",)}).nearest_valid(
        sizes, ["format"]
    )
    write_checkpoint(case, generate(case).layer, tmp_path)
    summary = summarize(str(tmp_path))
    assert summary.routed == read_layer(tmp_path, LAYER).experts[0].up.scheme
    assert summary.case.format == format
