"""Public bugs, planted at run time in the real libraries. MOEHUNT_ENGINES names a folder of environments."""

import inspect
import os
from functools import partial
from pathlib import Path

import pytest
from support import DEVICE, SMALL, Judge, moehunt

from moehunt.cases.checkpoints.write import write_checkpoint
from moehunt.cases.tensors.generate import generate
from moehunt.harness.hunt.baseline import SHIPPED
from moehunt.harness.jobs import RoundingQuery
from moehunt.reports.records.contracts import load_contract
from moehunt.reports.records.run import NOT_RUN

LAYER = SMALL.replace(family="qwen3_moe", routing="router", dtype="fp16", format="fp8", weight_bits=8)


def replanted(function, old, new):
    """`function`, compiled with `old` replaced by `new`. It is copied into a target, imports and all."""
    import inspect
    import linecache
    import textwrap

    source, name, names = inspect.getsource(function), f"planted_{function.__name__}.py", {}
    assert source.count(old) == 1, old
    source = textwrap.dedent(source.replace(old, new))
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), inspect.unwrap(function).__globals__, names)
    return names[function.__name__]


def failures(folder, engine, case, owner, method, old, new):
    """Of `moehunt check` on the case's checkpoint with the bug planted, once it has passed without."""
    python = Path(os.environ.get("MOEHUNT_ENGINES", folder), engine)
    if not python.exists():
        pytest.skip(f"MOEHUNT_ENGINES names no folder with an environment for {engine}")
    write_checkpoint(case, generate(case, "cpu").layer, folder)
    module, _, name = owner.rpartition(".")
    (folder / "planted.py").write_text(
        f"from moehunt.harness.adapters.{engine}_layer.layer import load\n"
        f"from {module} import {name} as owner\n{inspect.getsource(replanted)}\n"
        f"owner.{method} = replanted(owner.{method}, {old!r}, {new!r})\n"
    )
    check = folder, "check", ".", "--python", python, "--backend", "triton", "--target"
    ran = moehunt(*check, f"{engine}-layer")
    assert ran.code == 0, ran
    return [each.failure for each in moehunt(*check, "planted.py:load").run.findings]


def test_a_precedence_slip_in_sglangs_loader(tmp_path):
    (failure,) = failures(
        tmp_path,
        "sglang",
        LAYER.replace(weight_scales="tensor", input_quant="fp8_static"),
        "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE",
        "_weight_loader_impl",
        'or "w4afp8" in self.quant_config.get_name()\n                )',
        ') or "w4afp8" in self.quant_config.get_name()',
    )
    assert (failure.kind, failure.stage) == ("wrongly refused input", "loading")


def test_per_act_token_lost_in_vllms_compressed_tensors_method(tmp_path):
    (failure,) = failures(
        tmp_path,
        "vllm",
        LAYER.replace(weight_scales="channel", input_quant="fp8_token"),
        "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe"
        ".compressed_tensors_moe_w8a8_fp8.CompressedTensorsW8A8Fp8MoEMethod",
        "get_fused_moe_quant_config",
        "per_act_token_quant=is_per_token,",
        "",
    )
    assert (failure.kind, failure.code) == ("dropped option", "input_quant:both:fp8_token:fp8_tensor")


@pytest.mark.gpu
def test_the_missing_runner_in_flashinfer(monkeypatch):
    """It lay in `cutlass_fused_moe`. Here the CuTe layer's runner is looked up in the compiled module."""
    module = pytest.importorskip("flashinfer.fused_moe.cute_dsl.sm90_fused_moe")
    from moehunt.harness.adapters.flashinfer.experts import cute

    judge, case = Judge(cute), SMALL.replace(dtype="bf16", routing="given", hidden=128, intermediate=128)
    if (verdict := judge(case)).refusal.startswith(NOT_RUN):
        pytest.skip(verdict.refusal)
    assert verdict.outcome == "passed"
    lookup = "from .moe_utils import _get_moe_utils_module as load; return load().FusedMoeRunner("
    planted = replanted(module._get_runner, "return CuteDslFusedMoESm90Runner(", lookup)
    monkeypatch.setattr(module, "_get_runner", planted)
    failure = judge(case).failure
    assert failure.kind == "missing symbol"
    assert "FusedMoeRunner" in failure.summary


@pytest.mark.skipif(DEVICE != "cpu", reason="the contract is pinned for the CPU")
def test_a_routing_weight_cast_in_a_transformers_block(monkeypatch):
    router = pytest.importorskip("transformers.models.glm4_moe.modeling_glm4_moe").Glm4MoeTopkRouter
    from moehunt.harness.adapters.transformers.blocks import load

    # A loader may round its routing to the model's dtype, so it is the adapter's contract that forbids this.
    contract = load_contract(SHIPPED["transformers.contract.json"])
    pinned = contract.functions["load"].paths["cpu"]["bf16, family=glm4_moe"]
    judge = partial(Judge(load), pinned.case, rounding=RoundingQuery(pinned=pinned.rounds))
    assert judge().outcome == "passed"
    cast = "topk_weights.to(hidden_states.dtype), topk_indices"
    monkeypatch.setattr(router, "forward", replanted(router.forward, "topk_weights, topk_indices", cast))
    failure = judge().failure
    assert (failure.kind, failure.stage) == ("cast", "routing")
    assert "routing_weights is now rounded to bf16" in failure.summary
