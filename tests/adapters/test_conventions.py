"""Conventions: a declared one passes with its cost, and an undeclared one is named."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import SMALL, Judge

from moehunt.cases.errors import InvalidInput
from moehunt.harness.config.options import RunOptions
from moehunt.harness.hunt.coverage import Coverage
from moehunt.harness.ops.layer.op import LayerOp
from moehunt.reports.render.text import summary

FP8 = SMALL.replace(family="qwen3_moe", routing="router", format="fp8", weight_bits=8)
STATIC = FP8.replace(weight_scales="tensor", input_quant="fp8_static")
BLOCKS = FP8.replace(weight_scales="block", group_size=32, input_quant="fp8_group")
FOLLOWED = {
    "merged_weight_scales": STATIC,
    "shared_input_scale": STATIC,
    "merged_weight_scales+shared_input_scale": STATIC,
    "power_of_two_scales": BLOCKS,
    "power_of_two_scales+power_of_two_weight_scales": BLOCKS,
    "unquantized_inputs": STATIC,
}


def e4m3(values, scale):
    return (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def engine(follows, declares=(), activation=F.silu):
    """A loader for FP8 with one weight scale for each matrix. The cases' widths are one block."""

    def load(checkpoint, layer, device):
        config = json.loads((checkpoint / "config.json").read_text())
        stored, prefix = load_file(checkpoint / "model.safetensors", device), f"model.layers.{layer}.mlp."
        experts = range(config["num_experts"])

        def part(expert, role, name):
            return stored[f"{prefix}experts.{expert}.{role}_proj.{name}"].float()

        def project(x, expert, role):
            weight = part(expert, role, "weight") * part(expert, role, "weight_scale")
            if "merged_weight_scales" in follows and role != "down":
                weight = e4m3(
                    weight.half(), max(part(expert, each, "weight_scale") for each in ("gate", "up"))
                )
            if "power_of_two_weight_scales" in follows:
                weight = e4m3(weight, (weight.abs().max() / 448).log2().ceil().exp2())
            if "power_of_two_scales" in follows:
                x = e4m3(x, (x.abs().amax(1, keepdim=True) / 448).log2().ceil().exp2())
            elif "unquantized_inputs" not in follows:
                sharing = experts if "shared_input_scale" in follows else [expert]
                x = e4m3(x, max(part(each, role, "input_scale") for each in sharing))
            return x @ weight.T

        def forward(x):
            scores = (x @ stored[f"{prefix}gate.weight"].T).softmax(1)
            weights, ids = scores.topk(config["num_experts_per_tok"])
            weights = torch.zeros_like(scores).scatter(1, ids, weights)
            return sum(
                project(activation(project(x, each, "gate")) * project(x, each, "up"), each, "down")
                * weights[:, each, None]
                for each in experts
            )

        return forward

    load.supports = {"conventions": declares}
    return Judge(load)


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_convention_passes_only_if_it_is_declared(name):
    case, names = FOLLOWED[name], name.split("+")
    verdict = engine(names, names)(case)
    assert (verdict.outcome, verdict.convention) == ("passed", name)
    assert 0.005 < verdict.convention_cost < 0.2  # e4m3 keeps 3 bits
    code = "ignored:input_quant" if name == "unquantized_inputs" else f"convention:{name}"
    assert engine(names)(case).failure.code == code


def w4a8(checkpoint, layer, device):
    """Each 4-bit code is looked up in a table of FP8 multiples of its group's FP8 scale."""
    stored, prefix = load_file(checkpoint / "model.safetensors", device), f"model.layers.{layer}.mlp."

    def project(x, role):
        words, scales = (
            stored[f"{prefix}experts.0.{role}_proj.weight_{each}"] for each in ("packed", "scale")
        )
        codes = torch.stack([words >> shift & 15 for shift in range(0, 32, 4)], -1).flatten(1) - 8
        row = scales.float().amax(1, keepdim=True) / 448
        weight = e4m3(codes * e4m3(scales / row, 1).repeat_interleave(32, 1), 8) * row
        return e4m3(x, x.abs().amax(1, keepdim=True) / 448) @ weight.T

    return lambda x: project(F.silu(project(x, "gate")) * project(x, "up"), "down")


def test_w4a8_with_its_weights_in_fp8_is_a_convention(monkeypatch):
    case = FP8.replace(experts=1, top_k=1, hidden=64, format="packed_int", weight_bits=4)
    case = case.replace(weight_scales="group", group_size=32, input_quant="fp8_token")
    assert Judge(w4a8)(case).failure.code == "convention:weights_in_fp8"
    monkeypatch.setattr(w4a8, "supports", {"conventions": ["weights_in_fp8"]}, raising=False)
    assert Judge(w4a8)(case).convention == "weights_in_fp8"


def test_a_declared_convention_need_not_be_followed():
    verdict = engine([], ["merged_weight_scales", "shared_input_scale"])(STATIC)
    assert (verdict.outcome, verdict.convention, verdict.convention_cost) == ("passed", "", 0)


def test_a_declared_convention_excuses_nothing_else():
    both = ["merged_weight_scales", "shared_input_scale"]
    assert engine(both, both[:1])(STATIC).failure.code == "convention:shared_input_scale"
    assert engine(both, both, activation=F.gelu)(STATIC).outcome == "failed"


@pytest.mark.parametrize(("where", "outcome"), [("fp8_static", "passed"), (["nvfp4"], "failed")])
def test_a_convention_can_be_declared_for_some_cases(where, outcome):
    declared = {"unquantized_inputs": {"input_quant": where}}
    assert engine(declared, declared)(STATIC).outcome == outcome


def test_a_script_accepts_a_declared_convention():
    op = LayerOp.generate(STATIC, "cpu")
    plain, allowing = op.accepted_rows(), op.allowing(["shared_input_scale"]).accepted_rows()
    assert allowing.rows.tolist() == 2 * plain.rows.tolist()
    assert not torch.equal(*allowing.values["output"].chunk(2))


def test_the_summary_says_what_a_convention_costs():
    run, name = RunOptions(target="triton").new_run("hunt", 1), "shared_input_scale"
    coverage, costs = Coverage(run), []
    for case in (STATIC, STATIC.replace(seed=1)):
        coverage.add(case, verdict := engine([name], [name])(case))
        costs.append(verdict.convention_cost)
    line = next(each for each in summary(run) if name in each)
    assert line.startswith("2 cases passed only under")
    assert line.endswith(f"by {sum(costs) / 2:.1%} on average and {max(costs):.1%} at most")


@pytest.mark.parametrize(
    ("declared", "words"),
    [
        (["merged_scales"], "unknown convention"),
        ({"unquantized_inputs": ["nvfp4"]}, "needs a dict"),
        ({"unquantized_inputs": {"inputs": "nvfp4"}}, "unknown option"),
    ],
)
def test_a_wrong_declaration_is_a_usage_error(declared, words):
    with pytest.raises(InvalidInput, match=words):
        engine([], declared)


def by_token(x):
    return x.abs().amax(1, keepdim=True) / 448


@pytest.mark.parametrize(
    ("code", "options", "scales"),
    [
        (
            "input_quant:shared:fp8_tensor:fp8_token",
            {"weight_scales": "tensor", "input_quant": "fp8_tensor"},
            {"experts.0": lambda x: by_token(x).max(), "shared_experts": by_token},
        ),
        (
            "ignored:scale_fmt",
            {"format": "fp8_deepseek", "weight_scales": "block", "group_size": 32, "scale_fmt": "ue8m0"},
            {"experts.0": by_token, "shared_experts": lambda x: by_token(x).log2().ceil().exp2()},
        ),
    ],
)
def test_a_mistake_in_only_the_shared_or_the_routed_experts_is_named(code, options, scales):
    def load(checkpoint, layer, device):
        stored = load_file(checkpoint / "model.safetensors", device)

        def project(x, expert, role):
            name = f"model.layers.{layer}.mlp.{expert}.{role}_proj.weight"
            scale = stored.get(f"{name}_scale", stored.get(f"{name}_scale_inv"))
            return e4m3(x, scales[expert](x)) @ (stored[name].float() * scale.float()).T

        return lambda x: sum(
            project(F.silu(project(x, each, "gate")) * project(x, each, "up"), each, "down")
            for each in scales
        )

    fields = {
        "family": "deepseek_v2",
        "experts": 1,
        "top_k": 1,
        "shared_experts": 1,
        "input_quant": "fp8_group",
    }
    assert Judge(load)(FP8.replace(**fields | options)).failure.code == code
