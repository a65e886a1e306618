import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch._subclasses import FakeTensorMode
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, model_type_to_module_name

from moehunt.cases.checkpoints.families import ALIASES, CORE_FAMILIES, FAMILIES, REQUIRED, UNSUPPORTED
from moehunt.cases.checkpoints.write import LAYER, write_checkpoint
from moehunt.cases.search.space import Space
from moehunt.cases.tensors.generate import generate
from moehunt.harness.adapters.transformers import limits, model_types
from moehunt.harness.adapters.transformers.blocks import load
from moehunt.harness.execute.check import CaseRunner
from moehunt.harness.hunt.baseline import SHIPPED
from moehunt.harness.hunt.triage.attempts import symptom_of
from moehunt.harness.jobs import CheckJob
from moehunt.harness.targets.signature import read_signature
from moehunt.harness.targets.target import make_target
from moehunt.reports.records.known import load_known

INTERFACE = read_signature(load, gpu=False)
SIZES = {"tokens": 5, "experts": 4, "top_k": 2, "hidden": 24, "intermediate": 16}


def case_of(family, **partial):
    partial["family"] = family
    scores = {"scoring_func": "sqrtsoftplus"} if family == "deepseek_v4" else {}
    return Space(INTERFACE.limits | {"family": (family,)}).nearest_valid(SIZES | scores | partial, partial)


def judged(case):
    verdict = CaseRunner([make_target(load, gpu=False)], "cpu").run(CheckJob(case, 0))
    if verdict.refusal == "not run: accelerate is not installed":
        pytest.skip(verdict.refusal)
    return verdict


def test_the_adapter_lists_every_family():
    assert (model_types.CORE, model_types.CORE + model_types.OTHERS) == (list(CORE_FAMILIES), list(FAMILIES))
    assert model_types.ALIASES == ALIASES
    for name, family in FAMILIES.items():
        assert model_types.HOLDERS.get(name, "model") + ".layers" == family.layers


def written(folder, family="mixtral"):
    case = case_of(family)
    problem = generate(case)
    write_checkpoint(case, problem.layer, folder)
    return problem.hidden_states


def rename(folder, new_name):
    tensors = load_file(folder / "model.safetensors")
    save_file({new_name(name): each.clone() for name, each in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("implementation", load.supports["knobs"]["experts_implementation"])
@pytest.mark.parametrize("family", CORE_FAMILIES)
def test_every_family_passes(family, implementation):
    verdict = judged(case_of(family, experts_implementation=implementation))
    offered = family != "llama4_text" or implementation == "eager"
    assert verdict.outcome == ("passed" if offered else "refused"), verdict


@pytest.mark.parametrize("implementation", load.supports["knobs"]["experts_implementation"])
def test_a_hash_layer_passes(implementation):
    case = case_of(
        "deepseek_v4", hash_routing=True, routed_scaling_factor=2.5, experts_implementation=implementation
    )
    job = CheckJob(case, 0, options_to_prove=frozenset(["hash_routing"]))
    verdict = CaseRunner([make_target(load, gpu=False)], "cpu").run(job)
    assert (verdict.outcome, verdict.proven_options) == ("passed", {"hash_routing"}), verdict


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in CORE_FAMILIES])
def test_every_other_family_passes_with_all_its_options(family):
    options = {"experts": 8, "num_expert_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
    options |= {"renormalize": True, "shared_experts": 2, "shared_intermediate": 24, "hidden_values": "large"}
    case = Space(INTERFACE.limits | {"family": (family,)}).nearest_valid(SIZES | options)
    verdict = judged(case)
    assert verdict.outcome == "passed", verdict


@pytest.mark.parametrize("family", FAMILIES)
def test_a_keys_default_is_that_of_transformers(family):
    config = CONFIG_MAPPING[family]
    for key in (*FAMILIES[family].keys.values(), *FAMILIES[family].spec_keys.values()):
        known = [
            name for name in key.names if name in config.__dataclass_fields__ or name in config.attribute_map
        ]
        if key.default is not REQUIRED:
            name = next(
                each for each in (known[0], config.attribute_map.get(known[0])) if hasattr(config, each)
            )
            assert getattr(config, name) == key.default, key


def test_every_moe_model_of_transformers_is_a_family_or_is_refused():
    with_experts = {
        file.parent.name
        for file in Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
        if re.search(r"^class \w*(Experts|CDMoE|NaiveMoe)\(", file.read_text(), re.MULTILINE)
    }
    assert len(with_experts) > 60
    assert with_experts <= {model_type_to_module_name(name) for name in (*FAMILIES, *ALIASES, *UNSUPPORTED)}


def test_the_knob_reaches_transformers(monkeypatch):
    monkeypatch.setattr(limits, "_ALIGNMENT", 1)
    verdict = judged(case_of("mixtral", experts_implementation="grouped_mm", hidden=5))
    assert "multiple of 16 bytes" in verdict.failure.summary


def test_grouped_mm_refuses_unaligned_widths():
    assert "16 bytes" in judged(case_of("mixtral", experts_implementation="grouped_mm", hidden=5)).refusal


def test_grouped_mm_refuses_more_experts_than_torchs_gpu_kernel_takes():
    def check(experts, device):
        with FakeTensorMode():
            limits.check_grouped_mm([torch.empty(experts, 8, 8, dtype=torch.bfloat16, device=device)])

    check(1023, "cuda")
    check(1024, "cpu")
    with pytest.raises(NotImplementedError, match="at most 1023 experts"):
        check(1024, "cuda")


def test_batched_mm_refuses_to_fill_the_memory(monkeypatch):
    monkeypatch.setattr(limits, "_MOST_COPIED_GIB", 0)
    assert "copies an expert" in judged(case_of("mixtral", experts_implementation="batched_mm")).refusal


def test_a_missing_tensor_is_not_made_up(tmp_path):
    written(tmp_path)
    rename(tmp_path, lambda name: name.replace("gate.weight", "lost.weight"))
    with pytest.raises(ValueError, match=r"no tensor for .*gate\.weight"):
        load(tmp_path, LAYER, "cpu", torch.float32)


@pytest.mark.parametrize(
    ("family", "prefix"), [("llama4_text", "language_model.model."), ("gemma4_text", "model.language_model.")]
)
def test_a_multimodal_checkpoint_loads(tmp_path, family, prefix):
    x = written(tmp_path, family)
    plain = load(tmp_path, LAYER, "cpu", torch.float32)(x)
    rename(tmp_path, lambda name: name.replace("model.", prefix, 1))
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"text_config": json.loads(config.read_text())}))
    torch.testing.assert_close(load(tmp_path, LAYER, "cpu", torch.float32)(x), plain)


@pytest.mark.parametrize("known", load_known(SHIPPED["transformers.known.json"]), ids=lambda each: each.id)
def test_known_findings_still_fail(known):
    assert symptom_of(judged(known.case).failure) == symptom_of(known.failure)


def test_a_config_with_an_encoded_infinity_loads(tmp_path):
    x = written(tmp_path, "nemotron_h")
    config = tmp_path / "config.json"
    limit = {"time_step_limit": [0.0, {"__float__": "Infinity"}]}
    config.write_text(json.dumps(json.loads(config.read_text()) | limit))
    assert load(tmp_path, LAYER, "cpu", torch.float32)(x).shape == x.shape


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("mixtral", "fp8"),
        ("deepseek_v3", "fp8_deepseek"),
        ("qwen2_moe", "packed_int"),
        ("qwen3_moe", "mxfp4"),
        ("gpt_oss", "mxfp4_gpt_oss"),
        ("deepseek_v4", "mxfp4_deepseek"),
    ],
)
def test_a_quantized_checkpoint_passes(family, format):
    verdict = judged(case_of(family, format=format, dtype="bf16", hidden=64, intermediate=32))
    assert verdict.outcome == "passed", verdict


def test_partial_fp8_blocks_are_refused_where_they_would_repeat_a_known_finding():
    case = case_of("mixtral", format="fp8_deepseek", group_size=32, intermediate=48)
    assert "known finding" in judged(case).refusal
