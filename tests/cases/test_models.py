"""`hunt --model` and `bench --model`.

MOEHUNT_CONFIGS names a folder of published configs, each as OWNER--NAME/config.json.
"""

import json
import os
from itertools import islice
from pathlib import Path

import pytest
import torch
from support import Judge, function, moehunt, write_target

from moehunt.cases.benchmarks import MODEL_FORMAT, cells, parse_cell
from moehunt.cases.checkpoints.model_config import config_of
from moehunt.cases.errors import InvalidInput
from moehunt.cases.models.find import find_model
from moehunt.cases.models.fit import Machine, fitted_layers
from moehunt.cases.models.table import MODELS
from moehunt.cases.search.constraints import validate
from moehunt.cases.tensors.generate import generate
from moehunt.harness.adapters.builtin.layer import ENTRIES
from moehunt.harness.targets.signature import read_signature

CONFIGS = os.environ.get("MOEHUNT_CONFIGS")
H200, CPU = Machine("gpu", 139 * 2**30), Machine("interpreter", 2**33)


def fitted(model, machine, functions=ENTRIES):
    signatures = [read_signature(each, gpu=False) for each in functions]
    return fitted_layers(
        model, [each.space() for each in signatures], [each.name for each in signatures], machine
    )


def tiny(name, **changes):
    model = find_model(name)
    sizes = {"experts": 16, "top_k": 2, "hidden": 32, "intermediate": 32}
    return type(model)(name, model.case.replace(**sizes | changes))


@pytest.mark.skipif(not CONFIGS, reason="MOEHUNT_CONFIGS names no folder of configs")
@pytest.mark.parametrize("name", MODELS)
def test_the_table_agrees_with_the_published_config(name):
    folder = Path(CONFIGS, MODELS[name].repo.replace("/", "--"))
    if not folder.exists():
        pytest.skip(f"no {folder}")
    listed, read = find_model(name), find_model(str(folder))
    assert listed.case == read.case
    assert list(listed.notes) == [
        note for note in read.notes if "are refused" not in note and not note.startswith("the config")
    ]


@pytest.mark.parametrize("name", MODELS)
def test_the_built_in_loader_gets_every_model_whole(name):
    model = find_model(name).on_ranks(2, 1)
    layers, notes = fitted(model, H200)
    assert layers[1].case == model.case.replace(tokens=1, knobs={})
    assert not [note for note in notes if note.startswith("load: ") and "judged " + name not in note]


@pytest.mark.parametrize("name", ["kimi-k2", "qwen3.5", "gpt-oss"])
def test_the_cases_share_one_layer_and_vary_their_inputs(name):
    for layer in fitted(find_model(name), H200)[0].values():
        cases = list(islice(layer.cases(3), 50))
        assert all(layer.space.why_unsupported(validate(case)) is None for case in cases)
        assert all(case.without_inputs == cases[0].without_inputs for case in cases)
        assert min(case.tokens for case in cases) == 1 and max(case.tokens for case in cases) > 2048
        assert all(
            len({getattr(each, field) for each in cases}) > 3 for field in ("hidden_values", "logit_values")
        )


def test_the_docs_list_every_name():
    page = (Path(__file__).parents[2] / "docs" / "hunting.md").read_text(encoding="utf-8")
    assert [name for name in MODELS if f"`{name}`" not in page] == []


def test_a_rank_has_its_share_in_whole_groups():
    assert find_model("kimi-k2").on_ranks(8, 1).case.intermediate == 256
    padded = find_model("gpt-oss").on_ranks(8, 1)
    assert (padded.case.intermediate, padded.notes) == (
        384,
        ("a rank's intermediate of 360 is padded to 384",),
    )
    with pytest.raises(InvalidInput, match="7 ranks cannot share"):
        find_model("kimi-k2").on_ranks(7, 1)


def test_expert_parallelism_is_ranks_for_a_loader_and_a_map_for_a_function():
    layers, _ = fitted(tiny("qwen3-30b").on_ranks(1, 4), CPU)
    plain, loaded = (next(layer.cases(0)) for layer in layers.values())
    assert loaded.ep_size == 4
    assert generate(plain).expert_map.tolist() == [0, 1, 2, 3] + [-1] * 12
    assert Judge(ENTRIES[0])(plain).outcome == "passed"


@pytest.mark.parametrize(("machine", "reason"), [(CPU, "interpreter"), (Machine("gpu", 2**34), "memory")])
def test_a_layer_that_does_not_fit_is_narrowed_with_a_note(machine, reason):
    layers, notes = fitted(find_model("kimi-k2"), machine)
    assert all(each.case.hidden < 7168 and each.case.experts == 384 for each in layers.values())
    assert sum("narrowed hidden from 7168" in note and reason in note for note in notes) == 2


def test_a_function_is_told_what_it_does_not_take():
    _, notes = fitted(find_model("deepseek-v3.2").on_ranks(8, 1), H200)
    assert "fused_moe: judged without what it does not take: scale_fmt=ue8m0" in notes
    layers, notes = fitted(find_model("gpt-oss"), H200)
    assert list(layers) == [1]
    assert "fused_moe: not run, since it does not take the weights of gpt-oss" in notes


def test_a_stage_gets_the_models_groups_and_weights_that_fit():
    stages = [function(name, file="stages.py") for name in ("quantize", "activation", "grouped_gemm")]
    for name, groups in (("kimi-k2", [128, 128]), ("qwen3-30b", [128, None])):
        layers, notes = fitted(find_model(name), CPU, stages)
        assert [layers[at].case.knobs.get("quant_group_size") for at in (0, 1)] == groups
        assert any(each.startswith("grouped_gemm: NOT at the real sizes") for each in notes)
    gemm = fitted(find_model("qwen3-30b"), H200, stages)[0][2].case
    assert (gemm.experts, gemm.hidden, gemm.intermediate) == (128, 2048, 768)


def test_a_router_gets_the_models_routing():
    def router(router_logits, top_k, scoring_func, renormalize, e_score_correction_bias): ...

    layers, notes = fitted(find_model("kimi-k2"), CPU, [router])
    case = next(layers[0].cases(0))
    assert (case.op, case.experts, case.top_k, case.scoring_func) == ("router", 384, 8, "sigmoid")
    assert "router: judged without what it does not take: routed_scaling_factor=2.827" in notes


def test_the_weights_follow_their_own_seed():
    def drawn(**changes):
        problem = generate(tiny("qwen3-30b").case.replace(tokens=2, **changes))
        return problem.layer.experts[3].up.parts["weight"], problem.layer.router, problem.hidden_states

    first = drawn(weights_seed=5)
    assert list(map(torch.equal, first, drawn(weights_seed=5, seed=1, logit_values="huge"))) == [
        True,
        True,
        False,
    ]
    assert list(map(torch.equal, first, drawn(weights_seed=6))) == [False, False, True]


@pytest.mark.parametrize("refuses", [False, True])
def test_a_loader_loads_once_for_all_cases(refuses):
    loads, load = [], function("load", file="loader.py")

    def counting(checkpoint, layer, device, dtype):
        loads.append(checkpoint)
        if refuses:
            raise NotImplementedError("no")
        return load(checkpoint, layer, device, dtype, 0, 1)

    judge = Judge(counting)
    (layer,) = fitted(tiny("qwen3-30b"), CPU, [counting])[0].values()
    cases = [*islice(layer.cases(0), 3), next(layer.cases(1))]
    assert {judge(case).outcome for case in cases} == {"refused" if refuses else "passed"}
    assert len(loads) == 2
    assert not loads[0].exists()


def test_a_hunt_from_a_config_finds_a_bug_and_replays_it(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config_of(tiny("qwen3-30b").case, 1)))
    hunt = [
        "hunt",
        "kernel.py:minimal",
        "--model",
        "config.json",
        "--examples",
        6,
        "--workers",
        1,
        "--seed",
        1,
    ]
    write_target(tmp_path)
    clean = moehunt(tmp_path, *hunt)
    assert clean.code == 0 and "judged config.json as 16 experts, top-2, hidden 32" in clean.out, clean
    with (tmp_path / "kernel.py").open("a") as file:
        file.write(
            "\nimport functools\nright = minimal\n"
            "minimal = functools.wraps(right)(lambda **given: 2 * right(**given))\n"
        )
    assert moehunt(tmp_path, *hunt, "--out", "run").code == 1
    assert moehunt(tmp_path, "replay", "run", "--target", "kernel.py:minimal").code == 1


def test_a_function_that_the_limit_left_without_a_case_makes_the_run_red(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config_of(tiny("qwen3-30b").case, 1)))
    write_target(tmp_path)
    with (tmp_path / "kernel.py").open("a") as file:
        file.write("\nboth = (minimal, like_a_kernel)\n")
    ran = moehunt(
        tmp_path, "hunt", "kernel.py:both", "--model", "config.json", "--examples", 1, "--workers", 1
    )
    assert ran.code and "no case was judged for like_a_kernel" in ran.out + ran.err, ran


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["hunt", "--model", "kimi-k22"], "kimi-k2"),
        (["hunt", "--tp", "8"], "need --model"),
        (["hunt", "--model", "kimi-k2", "--large"], "exclude each other"),
        (["hunt", "--model", "llama4", "--ep", "32"], "cannot share"),
        (["bench", "--model", "kimi-k2", "--format", "bf16"], "leave out"),
    ],
)
def test_bad_usage_is_named(tmp_path, words, message):
    ran = moehunt(tmp_path, *words)
    assert ran.code == 2 and message in ran.err, ran


def test_a_benchmark_has_the_models_layer():
    (config,) = cells(["kimi-k2"], [MODEL_FORMAT], [16], tp_size=8)
    assert str(config.name) == "kimi-k2-tp8:model:16:even"
    assert parse_cell(str(config.name)) == config
    hunted = find_model("kimi-k2").on_ranks(8, 1).case
    assert (config.case.spec, config.case.scheme) == (hunted.spec, hunted.scheme)
    assert [each.family for each in config.forms(loader=False)] == ["deepseek_v3"]  # its shared expert is FP8
    assert next(parse_cell("qwen3-30b-fp8:model:1:even").forms(loader=False)).format == "fp8"
