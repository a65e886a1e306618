"""Reading where a target rounds, the default policy, and pinned contracts."""

import pytest
from support import SMALL, Judge, function, moehunt, write_target

from moehunt.harness.adapters.builtin.layer import ENTRIES
from moehunt.harness.hunt.schedule.paths import code_paths, named_apart
from moehunt.harness.jobs import RoundingQuery

pytestmark = pytest.mark.usefixtures("no_production_sizes")
BF16 = SMALL.replace(dtype="bf16", top_k=3, hidden=64)
GIVEN = BF16.replace(routing="given")
CAST = ("* topk_weights[tokens", "* topk_weights.to(dtype)[tokens")
PRODUCT = "y = x.float() @ weights[expert].float().T"
IN_STEPS = """y = x.new_zeros(len(x), weights.shape[1])
    for rows, columns in zip(x.split(16, 1), weights[expert].split(16, 1)):
        y = (y + rows.float() @ columns.float().T).to(x.dtype)
    y = y.float()"""


@pytest.mark.parametrize(
    ("name", "case", "steps"),
    [
        ("in_fp32", BF16, ""),
        ("like_a_kernel", GIVEN, "gemm1 product weighted_result"),
        ("eager", BF16, "gemm1 activation product gemm2 weighted_result partial_sums"),
        (
            "eager",
            BF16.replace(dtype="fp16", logits_dtype="fp16"),
            "routing_weights gemm1 activation product gemm2 weighted_result partial_sums",
        ),
    ],
)
def test_the_roundings_are_read_from_the_output(name, case, steps):
    verdict = Judge(function(name))(case)
    assert verdict.failure is None
    assert list(verdict.rounding) == steps.split()


@pytest.mark.parametrize(
    ("name", "edit", "case", "words"),
    [
        ("minimal", CAST, GIVEN, "the routing weights are cast to bf16"),
        ("minimal", CAST, GIVEN.replace(dtype="fp16"), "the routing weights are cast to fp16"),
        (
            "eager",
            ("router_logits.dtype", "dtype"),
            BF16.replace(logits_dtype="fp16"),
            "cast to bf16, though routing came in fp16",
        ),
        (
            "in_fp32",
            ("out.to(hidden_states.dtype)", "(out.view(torch.int32) & -65536).view(out.dtype).bfloat16()"),
            BF16.replace(tokens=8),
            "output is truncated",
        ),
        ("minimal", (PRODUCT, IN_STEPS), GIVEN, "gemm1 accumulates in bf16"),
    ],
)
def test_a_rounding_that_no_tolerance_sees_is_a_finding(name, edit, case, words):
    assert Judge(function(name, edit))(case, rounding=None).outcome == "passed"
    failure = Judge(function(name, edit))(case).failure
    assert failure.kind == "cast"
    assert words in failure.summary


def test_a_cast_to_the_dtype_that_routing_came_in_is_no_finding():
    edit = ("router_logits.dtype", "dtype")
    assert Judge(function("eager", edit))(BF16.replace(logits_dtype="bf16")).outcome == "passed"


def test_a_score_that_is_1_in_fp32_is_not_taken_for_a_cast():
    """Times 2.5, it puts many of the weighted inputs midway between two bf16 numbers."""
    routing = {"scoring_func": "sigmoid", "logit_values": "huge", "routed_scaling_factor": 2.5}
    case = BF16.replace(experts=15, top_k=8, seed=1, apply_router_weight_on_input=True, **routing)
    verdict = Judge(function("eager"))(case)
    assert verdict.failure is None
    assert list(verdict.rounding) == "weighted_input gemm1 activation product gemm2 partial_sums".split()


def test_a_rounding_that_matches_no_candidate_is_not_identified():
    odd = ("linear(h, w2", "linear((h * 3).bfloat16().float() / 3, w2")
    verdict = Judge(function("in_fp32", odd))(BF16)
    assert (verdict.outcome, verdict.rounding_unidentified, verdict.rounding) == ("passed", True, None)


def test_a_pin_makes_a_lost_rounding_a_finding():
    pinned = RoundingQuery(
        pinned=dict.fromkeys(("gemm1", "activation", "product", "weighted_result"), "bf16")
    )
    failure = Judge(function("minimal"))(GIVEN, rounding=pinned).failure
    assert failure.summary == "activation is no longer rounded"


@pytest.mark.slow
def test_a_pinned_contract_is_enforced(tmp_path):
    def hunt(*edits):
        write_target(tmp_path, CAST, *edits)
        return moehunt(
            tmp_path, "hunt", "kernel.py:like_a_kernel", "--examples", 20, "--seed", 1, "--workers", 1
        )

    assert [each.failure.kind for each in hunt().run.findings] == ["cast"]
    pinned = moehunt(tmp_path, "fingerprint", "kernel.py:like_a_kernel", "--pin")
    assert pinned.code == 0
    assert "rounds routing_weights (bf16), gemm1 (bf16), product (bf16), weighted_result (bf16)" in pinned.out
    assert hunt().code == 0

    start = "    dtype = hidden_states.dtype\n    results"
    changed = hunt(
        ("activate(gate_up.float(), ", 'activate(gate_up if activation == "gelu" else gate_up.float(), '),
        (start, f"    if activation == 'relu2':\n        raise NotImplementedError('gone')\n{start}"),
    )
    failures = {each.failure.summary: each for each in changed.run.findings}
    assert failures.keys() == {"activation is now rounded to bf16", "a pinned path is now refused: gone"}
    assert failures["activation is now rounded to bf16"].needs == ("bf16, activation=gelu",)
    replayed = moehunt(
        tmp_path,
        "replay",
        *(tmp_path.glob(f".moehunt/runs/*/findings/{each.id}.json").__next__() for each in failures.values()),
        "--target",
        "kernel.py:like_a_kernel",
    )
    assert replayed.out.count("still fails") == 2

    lost = hunt(("swiglu_limit, expert_map):\n", "expert_map):\n    swiglu_limit = None\n"))
    assert [each.failure.summary for each in lost.run.findings] == [
        "swiglu_limit is gone from the signature of like_a_kernel"
    ]


def test_a_narrowed_path_takes_the_name_of_no_other_path():
    whole = Judge(ENTRIES[1]).space
    space = whole.narrowed({"family": ("mixtral",), "dtype": ("fp16",)})
    paths = named_apart(code_paths(space, only_dtypes=True), whole, space)
    assert {"fp16, family=mixtral", "fp16, tokens=1, family=mixtral"} <= paths.keys()
    assert not paths.keys() & code_paths(whole, only_dtypes=True).keys()
    same = whole.narrowed({"family": ("qwen3_moe",)})
    assert named_apart(code_paths(same, only_dtypes=True), whole, same) == code_paths(whole, only_dtypes=True)


def test_the_probes_find_a_layer_that_the_target_takes(tmp_path):
    picky = "    if w1.dtype == torch.bfloat16 or w1.shape[2] % 128:\n        raise NotImplementedError\n"
    write_target(tmp_path, ("    return like_a_kernel(", picky + "    return like_a_kernel("))
    ran = moehunt(tmp_path, "fingerprint", "kernel.py:minimal", "--workers", 1)
    assert {"fp16", "fp16, tokens=160"} <= {path for path, rounding in ran.run.roundings.items() if rounding}


@pytest.mark.parametrize(
    ("when", "paths"),
    [("== 1", {"bf16, tokens=1", "fp16, tokens=1"}), ("> 8000", {"bf16, tokens=8200"})],
)
def test_the_probes_of_an_unpinned_hunt_find_a_cast_at_one_batch_size(when, paths, monkeypatch):
    monkeypatch.undo()  # this one is about sizes
    edit = (CAST[0], f"* (topk_weights.to(dtype) if len(topk_ids) {when} else topk_weights)[tokens")
    judge = Judge(function("minimal", edit))
    failures = {name: judge(case).failure for name, case in code_paths(judge.space, only_dtypes=True).items()}
    assert {name: each.kind for name, each in failures.items() if each} == dict.fromkeys(paths, "cast")
