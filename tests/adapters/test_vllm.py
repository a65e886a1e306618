import sys
from importlib.util import find_spec

import pytest
import torch

from moehunt.cases.errors import InvalidInput
from moehunt.harness.adapters.vllm_layer import operators
from moehunt.harness.execute.check import CaseRunner
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.tasks import supporting_functions
from moehunt.harness.hunt.triage.attempts import symptom_of
from moehunt.harness.jobs import CheckJob
from moehunt.harness.targets.resolve import import_target
from moehunt.harness.targets.target import make_target

INSTALLED = find_spec("vllm") is not None


@pytest.mark.skipif(INSTALLED, reason="vLLM is installed")
def test_a_missing_vllm_is_named():
    with pytest.raises(InvalidInput, match="pip install vllm"):
        import_target("vllm")


def test_without_a_gpu_vllm_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "moehunt.harness.adapters.vllm.functions", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InvalidInput, match="need a GPU"):
        import_target("vllm")


def test_the_contract_has_the_plain_kernels_roundings():
    path = Baseline.of("vllm").contract.functions["unquantized"].paths["sm_90"]["bf16"]
    assert path.rounds == dict.fromkeys(["gemm1", "activation", "product", "weighted_result"], "bf16")


@pytest.mark.gpu
@pytest.mark.skipif(not (INSTALLED and torch.cuda.is_available()), reason="needs vLLM and a GPU")
@pytest.mark.parametrize("known", Baseline.of("vllm").known, ids=lambda each: each.id)
def test_known_findings_still_fail(known):
    entries = [make_target(each, gpu=True) for each in import_target("vllm")]
    entry = supporting_functions([each.signature.space() for each in entries], known.case)[0]
    verdict = CaseRunner(entries, "cuda").run(CheckJob(known.case, entry))
    assert symptom_of(verdict.failure) == symptom_of(known.failure)


def test_the_fused_quantizer_for_a_cpu_takes_vllms_keywords_and_column_major_scales():
    gate_up, scales = torch.linspace(-3, 3, 3 * 32).view(3, 32), torch.empty(2, 3).t()
    out = torch.empty(3, 16, dtype=torch.float8_e4m3fn)
    operators._OPERATORS["_C"]["silu_and_mul_per_block_quant"](
        out=out, input=gate_up, scales=scales, group_size=8, scale_ub=None, is_scale_transposed=True
    )
    groups = (torch.nn.functional.silu(gate_up[:, :16]) * gate_up[:, 16:]).view(3, 2, 8)
    torch.testing.assert_close(scales, groups.abs().amax(2) / 448)
    torch.testing.assert_close(out.float().view(3, 2, 8) * scales[..., None], groups, rtol=2**-4, atol=1e-4)
