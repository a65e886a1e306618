"""The usual test, for comparison: a fixed grid of round sizes, `randn` in bf16, and `allclose`."""

from moehunt.cases.case import Case
from moehunt.harness.jobs import AllcloseJob
from moehunt.harness.workers.pool import Pool

ATOL = 2e-2  # vLLM's
_BASE = Case(tokens=1, experts=8, top_k=2, hidden=128, intermediate=128, dtype="bf16", logits_dtype="bf16")
_GROUPED = {"scoring_func": "sigmoid", "renormalize": True, "num_expert_group": 4, "topk_group": 2}
_LOADED = {"family": "qwen3_moe", "routing": "given", "logits_dtype": "fp32", "group_size": 128}
_LAYERS = (
    _BASE,
    _BASE.replace(**_GROUPED, e_score_correction_bias="small"),
    _BASE.replace(format="fp8", weight_bits=8, weight_scales="channel", input_quant="fp8_token"),
    _BASE.replace(
        **_LOADED, format="fp8_deepseek", weight_bits=8, weight_scales="block", input_quant="fp8_group"
    ),
    _BASE.replace(**_LOADED, format="gptq", weight_bits=4, weight_scales="group"),
)
GRID = [layer.replace(tokens=tokens) for layer in _LAYERS for tokens in (1, 32)]


def grid_fails(pool: Pool) -> bool:
    """For a copy of the built-in target, whose first function is plain and whose second is the loader."""
    futures = [
        pool.submit(AllcloseJob(case, function_index=int(case.family is not None), atol=ATOL))
        for case in GRID
    ]
    return any([future.result().answer is not True for future in futures])  # noqa: C419 (wait for all)
