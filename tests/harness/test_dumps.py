"""Calls that were captured as safetensors files."""

import re
import textwrap
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import DEVICE, SMALL, Judge, function, moehunt, write_target

from moehunt.cases.captured.problem import problem_of
from moehunt.cases.captured.reading import read_dump
from moehunt.cases.errors import InvalidInput
from moehunt.cases.search.parameters import FUNCTION_PARAMETERS
from moehunt.cases.tensors.generate import generate
from moehunt.harness.cli.replay import replay
from moehunt.harness.config.options import RunOptions
from moehunt.harness.jobs import Captured
from moehunt.harness.judge.outputs import same_bits
from moehunt.harness.ops.layer.arguments import call_arguments, layer_arguments
from moehunt.reference.arithmetic.emulation import Emulation

GIVEN = SMALL.replace(routing="given")
FP8 = GIVEN.replace(format="fp8", weight_bits=8, weight_scales="channel", input_quant="fp8_token")
PACKED = GIVEN.replace(format="int", weight_bits=4, weight_scales="group", group_size=16, dtype="bf16")
BLOCKS = FP8.replace(weight_scales="block", group_size=16, input_quant="fp8_group")


def arguments_of(case, problem):
    return call_arguments(case, problem) | layer_arguments(case, problem, FUNCTION_PARAMETERS)


def captured(folder, case, **changes):
    arguments = arguments_of(case, generate(case)) | changes
    tensors = {name: value.clone() for name, value in arguments.items() if torch.is_tensor(value)}
    options = {
        name: str(value) for name, value in arguments.items() if name not in tensors and value is not None
    }
    save_file(tensors, folder / "dump.safetensors", options)
    return folder / "dump.safetensors"


@pytest.mark.parametrize(
    "case",
    [
        SMALL.replace(experts=8, scoring_func="sigmoid", num_expert_group=2, topk_group=1, renormalize=True),
        SMALL.replace(e_score_correction_bias="large", logits_dtype="bf16", dtype="fp16", out_dtype="fp32"),
        SMALL.replace(shared_experts=2, shared_gate=True, activation="relu2", tokens=0),
        GIVEN.replace(expert_map="scattered", empty_slots=True, w1_bias=True, w2_bias=True, intermediate=1),
        GIVEN.replace(swiglu_limit=0.5, swiglu_alpha=1.702, swiglu_beta=1.0, topk_ids_dtype="int64"),
        FP8.replace(weight_scales="tensor", input_quant="fp8_static"),
        FP8.replace(format="int", input_quant="int8_token", expert_map="last"),
        BLOCKS.replace(block_rows=32, hidden=40),
        PACKED.replace(zero_points=True),
        PACKED.replace(weight_bits=8, weight_scales="channel", group_size=None),
    ],
)
def test_a_dump_gives_back_the_call_and_its_answer(tmp_path, case):
    original, dump = generate(case), read_dump(captured(tmp_path, case))
    problem = problem_of(dump.case, dump.tensors, "cpu")
    read = arguments_of(dump.case, problem)
    for name, value in arguments_of(case, original).items():
        assert same_bits(read[name], value) if torch.is_tensor(value) else read[name] == value, name
    torch.testing.assert_close(Emulation(problem).run(), Emulation(original).run(), rtol=1e-12, atol=0)


def test_what_an_engine_leaves_out_is_inferred(tmp_path):
    assert read_dump(captured(tmp_path, PACKED, weight_bits=None, group_size=None, top_k=None)).case == PACKED
    per_tensor = FP8.replace(weight_scales="tensor", input_quant="fp8_tensor")
    flat = {"w1_scale": torch.ones(4), "w2_scale": torch.ones(4)}
    assert read_dump(captured(tmp_path, per_tensor, **flat)).case == per_tensor


@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        (GIVEN, {"w2": None}, "tensor w2 is missing"),
        (GIVEN, {"topk_weights": None}, "tensor topk_weights is missing"),
        (GIVEN, {"topk_weight": torch.ones(1)}, "did you mean 'topk_weights'"),
        (SMALL, {"renormalise": True}, "did you mean 'renormalize'"),
        (SMALL, {"top_k": None}, "needs top_k in the file's metadata"),
        (SMALL, {"top_k": torch.tensor(2)}, "top_k is a tensor, and belongs in the file's metadata"),
        (SMALL, {"top_k": 10**9}, "top_k cannot be"),
        (SMALL, {"topk_ids": torch.ones(16, 2).int()}, "either router_logits, or topk_weights"),
        (GIVEN, {"hidden_states": torch.ones(1, 16, 32)}, "has shape [1, 16, 32], not [tokens, hidden]"),
        (GIVEN, {"w1": torch.ones(4, 32, 64)}, "w1 has shape [4, 32, 64], not [4, 64, 32]"),
        (GIVEN, {"w2": torch.ones(4, 32, 32).half()}, "w2 is torch.float16, not torch.float32"),
        (GIVEN, {"output": torch.ones(16, 31)}, "output has shape [16, 31], not [16, 32]"),
        (GIVEN, {"topk_ids": torch.full((16, 2), 4)}, "topk_ids must hold -1 to 3"),
        (GIVEN, {"expert_map": torch.tensor([0, 1, 1, 3, -1])}, "each of w1's 4 experts once"),
        (GIVEN, {"hidden_states": torch.full((16, 32), torch.nan)}, "hidden_states holds NaN"),
        (GIVEN, {"w1_scale": torch.ones(4)}, "w1_scale has no use"),
        (GIVEN, {"hidden_states": torch.ones(0, 2**40)}, "hidden cannot be"),
        (FP8, {"w2_scale": None}, "w2_scale is missing"),
        (BLOCKS, {"block_shape": None}, "or else block_shape"),
        (BLOCKS, {"block_shape": 16}, "write it like [128, 128]"),
    ],
)
def test_a_bad_dump_is_refused_with_the_cause(tmp_path, case, changes, words):
    with pytest.raises(InvalidInput, match=re.escape(words)):
        read_dump(captured(tmp_path, case, **changes))


@pytest.mark.parametrize(("factor", "check"), [(1, None), (0.99, "mean"), (2, "budget")])
def test_the_captured_output_is_judged(tmp_path, factor, check):
    case = GIVEN.replace(tokens=256, dtype="bf16", hidden=64, top_k=3)
    output = (Emulation(generate(case)).run() * factor).bfloat16()
    path = captured(tmp_path, case, output=output)
    verdict = Judge(function("minimal"))(read_dump(path).case, captured=Captured(path, output=True))
    assert (verdict.is_judged, verdict.failure and verdict.failure.check) == (True, check)


def test_the_documented_capture_is_replayed(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "replaying.md").read_text()
    names = {}
    exec(textwrap.dedent(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]), names)
    case = GIVEN.replace(swiglu_limit=0.5, topk_ids_dtype="int64")
    problem = generate(case, DEVICE)
    wanted = "hidden_states w1 w2 topk_weights topk_ids activation swiglu_limit expert_map".split()
    arguments = {name: arguments_of(case, problem)[name] for name in wanted}
    production = function("like_a_kernel", ("if limit is not None", "if False"))
    names["capture"](tmp_path / "appel à 3 h.safetensors", output=production(**arguments), **arguments)
    write_target(tmp_path, ("gate, up = y.chunk", "up, gate = y.chunk"))

    target = "kernel.py:like_a_kernel"
    ran = moehunt(tmp_path, "replay", "--tensors", "appel à 3 h.safetensors", "--target", target, "--script")
    summaries = [each.failure.summary for each in ran.run.findings]
    assert (ran.code, summaries[0], "swapped" in summaries[1]) == (1, "swiglu_limit is ignored", True), ran
    assert len(list(tmp_path.glob(".moehunt/runs/*/scripts/*.py"))) == 1
    with pytest.raises(
        InvalidInput, match="no case file of appel à 3 h-output; run: moehunt replay --tensors"
    ):
        replay(RunOptions(target="triton"), list(tmp_path.glob(".moehunt/runs/*")))
