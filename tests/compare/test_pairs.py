"""What one case shows of two targets. OLD's bug excuses only itself."""

import pytest
from support import SMALL, edited

from moehunt.harness.compare.narrowing import dropped_cases
from moehunt.harness.compare.pairs import PairedPool
from moehunt.harness.compare.sides import Side
from moehunt.harness.jobs import CheckJob, RoundingQuery
from moehunt.harness.workers.pool import Pool

CASE = SMALL.replace(dtype="bf16", routing="given", top_k=3, hidden=64, intermediate=64, swiglu_limit=0.5)
RESULT = "return results.float().sum(1).to(dtype)"
START = "    results = hidden_states.new_zeros("
NO_ROUNDING = (
    "linear(hidden_states[tokens], w1, None, expert).to(dtype)",
    "linear(hidden_states[tokens], w1, None, expert)",
)
NO_CLAMP = ("if limit is not None:", "if False:")
CAST = ("topk_weights[tokens, choices, None]", "topk_weights[tokens, choices, None].to(dtype)")
TRUNCATES = ("= weighted.to(dtype)", "= (weighted.view(torch.int32) & -65536).view(torch.float32).to(dtype)")
REFUSES = (START, f"    raise NotImplementedError('not today')\n{START}")


def scaled(rows, factor):
    return "    return results.float()", f"    results[{rows}] *= {factor}\n    return results.float()"


def raises(message):
    return START, f"    raise ValueError({message!r})\n{START}"


def supports(text):
    return "def quantized(", f"like_a_kernel.supports = {text}\n\n\ndef quantized("


@pytest.fixture(scope="module")
def pools():
    with PairedPool(None, device="cpu", workers=1) as new, Pool(None, device="cpu", workers=1) as old:
        yield old, new


@pytest.fixture
def paired(pools, tmp_path):
    def pair(old, new, bitwise=False, function="like_a_kernel", file="correct.py"):
        for pool, name, edits in zip(pools, ("old", "new"), (old, new), strict=True):
            (tmp_path / f"{name}.py").write_text(edited(*edits, file=file))
            pool.switch_to(f"{tmp_path / name}.py:{function}")
        pools[1].pair_with(pools[0], Side("OLD", "", "", None), bitwise=bitwise)
        return pools[1]

    return pair


@pytest.mark.parametrize(
    ("old", "new", "difference", "detail", "check"),
    [
        ([], [], "same_bits", "", None),
        ([NO_ROUNDING], [], "other_rounding", "gemm1 is now rounded to bf16", None),
        ([NO_CLAMP], [], "old_wrong", "swiglu_limit is ignored", None),
        ([], [NO_CLAMP], "new_wrong", "outside its error budget", "budget"),
        ([], [REFUSES], "newly_refused", "not today", "refusal"),
        ([REFUSES], [NO_CLAMP], "new_wrong", "outside its error budget", "budget"),
        # The same bug, though the bits differ or the line has moved.
        ([NO_CLAMP], [NO_CLAMP, NO_ROUNDING], "both_wrong", "swiglu_limit is ignored", None),
        ([CAST], [CAST, NO_ROUNDING], "both_wrong", "cast to bf16", None),
        ([raises("no")], [(START, f"    raise ValueError('n' + 'o')\n{START}")], "both_wrong", "no", None),
        # A worse one, a second one that leaves the worst element as it was, and other kinds.
        ([scaled(0, 1.5)], [scaled(0, 1.6)], "new_wrong", "", "budget"),
        ([scaled(0, 9)], [scaled(0, 9), scaled(1, 1.3)], "new_wrong", "", "budget"),
        ([scaled(0, 9)], [scaled(0, 9), scaled(1, "torch.nan")], "new_wrong", "", "finite"),
        ([scaled(0, "torch.nan")], [scaled(0, "torch.nan"), scaled(1, 2)], "new_wrong", "", "finite"),
        ([CAST], [CAST, TRUNCATES], "new_wrong", "", "rounding"),
        ([raises("no")], [raises("never")], "new_wrong", "never", "exception"),
    ],
)
def test_one_case(paired, old, new, difference, detail, check):
    verdict = paired(old, new).run(CheckJob(CASE, 0, rounding=RoundingQuery())).verdict
    assert (verdict.difference, verdict.failure and verdict.failure.check) == (difference, check)
    assert detail in verdict.detail
    assert (verdict.outcome == "failed") == (check is not None or difference == "both_wrong")


ALIGN = SMALL.replace(op="align", tokens=200, hidden=1, intermediate=1, knobs={"block_size": 4})
ROUTER = SMALL.replace(op="router", experts=256, top_k=8, hidden=1, intermediate=1)
LOSES_SLOTS = ("= slots[order]", "= slots[order].where(slots[order] > 7, 399)")
ONE_MORE = (
    "    return listed.int(), experts.int(), (",
    "    listed[20] += 1\n    return listed.int(), experts.int(), (",
)
WORST_FIRST = ("ranks.topk(top_k)", "torch.cat([-ranks[:1], ranks[1:]]).topk(top_k)")


def routed(statement):
    return "    return weights * routed_scaling_factor, ids.int()", (
        f"    {statement}\n    return weights * routed_scaling_factor, ids.int()"
    )


@pytest.mark.parametrize(
    ("case", "old", "more", "difference"),
    [
        (ALIGN, LOSES_SLOTS, [], "both_wrong"),
        (ALIGN, LOSES_SLOTS, [ONE_MORE], "new_wrong"),
        (ROUTER, WORST_FIRST, [], "both_wrong"),
        (ROUTER, WORST_FIRST, [routed("weights = weights / 3 * 3")], "both_wrong"),
        (ROUTER, WORST_FIRST, [routed("ids[0, 0] += 1")], "new_wrong"),
        (ROUTER, routed("weights[0] *= 9"), [routed("weights[1] *= 1.002")], "new_wrong"),
        (ROUTER, routed("weights[0] *= 9"), [routed("weights[0, 1:] /= 9")], "both_wrong"),
    ],
)
def test_a_stages_old_bug_excuses_only_itself(paired, case, old, more, difference):
    function, file = ("align", "stages.py") if case.op == "align" else ("route", "routers.py")
    pair = paired([old], [old, *more], function=function, file=file)
    assert pair.run(CheckJob(case, 0)).verdict.difference == difference


def test_bitwise_fails_a_fix_and_a_bit_of_the_second_call(paired):
    assert paired([NO_CLAMP], [], bitwise=True).run(CheckJob(CASE, 0)).verdict.failure.check == "bits"
    # The third call is the first on other values.
    later = (
        RESULT,
        "CALLS.append(1)\n    return (results.float().sum(1) * (1 + (len(CALLS) > 2) / 999)).to(dtype)",
    )
    pair = paired([], [later, ("FP8 = ", "CALLS = []\nFP8 = ")], bitwise=True)
    assert pair.run(CheckJob(CASE, 0)).verdict.failure.check == "bits"


def test_each_limit_that_new_adds_gets_its_plainest_case(paired):
    narrower = supports('{"dtype": ["fp32", "bf16"], "tokens": {"max": 100}, "hidden": {"multiple_of": 8}}')
    pair = paired([], [narrower])
    reasons = [pair.spaces[0].why_unsupported(each.case) for each in dropped_cases(pair, {}, 0)]
    assert {f"it does not take {each}" for each in ("dtype=fp16", "tokens=101", "hidden=1")} <= set(reasons)
    within = {"dtype": ("bf16",), "tokens": (4,), "hidden": (16,)}
    assert dropped_cases(pair, within, 0) == []


def test_each_stage_that_new_drops_or_narrows_is_named(paired):
    def ending(statements):
        return "    return out * routed_scaling_factor\n", f"    return out\n\n\n{statements}\n"

    narrower = "quantize.supports = activation.supports = {'dtype': ['fp32', 'bf16']}"
    old = ending("quantize.supports = {}\nALL = align, quantize, activation")
    pair = paired(
        [old], [ending(f"{narrower}\nALL = quantize, activation")], function="ALL", file="stages.py"
    )
    dropped = {(each.case.op, pair.why_dropped(0, each.case)) for each in dropped_cases(pair, {}, 0)}
    assert dropped == {
        ("align", "it computes no align"),
        ("quantize", "it does not take dtype=fp16"),
        ("activation", "it does not take dtype=fp16"),
    }
