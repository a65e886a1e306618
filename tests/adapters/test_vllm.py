import sys
from importlib.util import find_spec

import pytest
import torch

from moehunt.cases.errors import InvalidInput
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
