"""The built-in kernels under the judge: every entry of the dispatch table, and a full-size layer."""

from itertools import product

import pytest
import torch

from moehunt.cases.case import Case
from moehunt.cases.formats.table import FORMATS
from moehunt.cases.search.constraints import validate
from moehunt.cases.shapes import REAL_SHAPES
from moehunt.harness.jobs import CheckJob
from moehunt.harness.workers.pool import Pool
from moehunt.kernels.api import dispatch

DEVICE = dispatch.device_kind(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
DTYPES = ("fp32", "fp16", "bf16")
LOADER = 1


def entry_of(case):
    return dispatch.Entry(case.dtype, case.scheme.storage, case.input_quant, case.output_dtype, DEVICE)


@pytest.mark.slow
def test_every_entry_of_the_dispatch_table_passes_the_judge():
    with Pool("triton") as pool:
        space, cases = pool.info.signatures[LOADER].space(), {}
        for dtype, out_dtype, (name, row) in product(DTYPES, DTYPES, FORMATS.items()):
            for inputs in row.input_quant:
                path = {"dtype": dtype, "out_dtype": out_dtype, "format": name, "input_quant": inputs}
                case = space.nearest_valid(
                    {"tokens": 6, "experts": 2, "top_k": 2, "hidden": 64, "intermediate": 64} | path, path
                )
                cases.setdefault(entry_of(case), case)
        assert set(cases) == {entry for entry in dispatch.SUPPORTED if entry.device == DEVICE}
        # With the output dtype changing slowest, no two workers compile the same GEMM at once.
        waiting = sorted(cases.values(), key=lambda case: case.out_dtype)
        for _ in range(6):  # under 4-bit inputs, one seed may give a budget as large as the output
            results = [
                future.result() for future in [pool.submit(CheckJob(case, LOADER)) for case in waiting]
            ]
            assert [each for each in results if each.verdict.outcome in ("failed", "refused")] == []
            inconclusive = (each.job.case for each in results if each.verdict.outcome != "passed")
            waiting = [case.replace(seed=case.seed + 1) for case in inconclusive]
        assert waiting == []


@pytest.mark.gpu
def test_a_full_size_deepseek_v3_fp8_layer_passes_the_judge():
    case = Case(
        **REAL_SHAPES["deepseek-v3"],
        tokens=96,
        dtype="bf16",
        family="deepseek_v3",
        scoring_func="sigmoid",
        renormalize=True,
        num_expert_group=8,
        topk_group=4,
        e_score_correction_bias="small",
        routed_scaling_factor=2.5,
        shared_experts=1,
        format="fp8_deepseek",
        weight_bits=8,
        weight_scales="block",
        group_size=128,
        input_quant="fp8_group",
    )
    assert case.experts * case.hidden * case.intermediate > 2**31
    with Pool("triton", workers=1) as pool:
        verdict = pool.submit(CheckJob(validate(case), LOADER)).result().verdict
    assert (verdict.outcome, verdict.failure) == ("passed", None)


@pytest.mark.gpu
def test_a_checkpoint_with_e8m0_scales_and_other_layers_can_be_written_on_a_gpu():
    required = {"format": "fp8_deepseek", "scale_dtype": "e8m0", "other_layers": True}
    sizes = {"tokens": 4, "experts": 2, "top_k": 1, "hidden": 511, "intermediate": 257}
    with Pool("triton", workers=1) as pool:
        case = pool.info.signatures[LOADER].space().nearest_valid(required | sizes, required)
        assert pool.submit(CheckJob(case, LOADER)).result().verdict.outcome == "passed"
