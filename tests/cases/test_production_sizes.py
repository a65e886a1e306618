"""Production sizes come early in a hunt, within what the target takes and the device can afford."""

import inspect
from itertools import chain, combinations, islice, product

import pytest
from support import SMALL, function

from moehunt.cases.case import DEFAULTS
from moehunt.cases.search.constraints import validate
from moehunt.cases.search.production import describe_left_out, estimated_seconds
from moehunt.cases.shapes import MODEL_ROUTINGS
from moehunt.harness.hunt.schedule.order import Schedule, among
from moehunt.harness.hunt.schedule.steering import Steering
from moehunt.harness.hunt.tasks import Task
from moehunt.harness.targets.signature import read_signature
from moehunt.reports.records.run import Shard

GIVEN = "hidden_states w1 w2 topk_weights topk_ids"
ROUTER = "router_logits top_k scoring_func renormalize num_expert_group topk_group e_score_correction_bias"
ROUTED = f"hidden_states w1 w2 {ROUTER} apply_router_weight_on_input expert_map"
LOADER = "checkpoint layer device dtype tp_rank tp_size"


def space_of(parameters, **supports):
    def target(): ...

    names = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in parameters.split()]
    target.__signature__, target.supports = inspect.Signature(names), supports
    return read_signature(target, gpu=False).space()


def first_tasks(spaces, count, shards=1, device="cpu"):
    schedules = [Schedule(spaces, 3, device, Shard(index + 1, shards)) for index in range(shards)]
    counted = [(task for task in each.tasks() if task.counted) for each in schedules]
    return list(chain.from_iterable(islice(each, count // shards) for each in counted))


def first_cases(space, count, **settings):
    return [task.case for task in first_tasks([space], count, **settings)]


def assert_long_and_wide(cases):
    assert max(case.tokens for case in cases) > 65536
    assert max(case.hidden for case in cases) >= 7168
    assert max(case.intermediate for case in cases) >= 14336


@pytest.mark.parametrize("shards", [1, 5])
def test_the_first_100_cases_of_each_function_are_long_and_wide(shards):
    spaces = [space_of(GIVEN), space_of(ROUTED, hidden={"multiple_of": 128}, tokens={"multiple_of": 16})]
    tasks = first_tasks(spaces, 100, shards)
    for index, space in enumerate(spaces):
        cases = [validate(task.case) for task in tasks if task.function_index == index]
        assert_long_and_wide(cases)
        assert not any(map(space.why_unsupported, cases))


@pytest.mark.parametrize("parameters", [ROUTED, ROUTER, LOADER])
def test_the_first_400_cases_have_the_routing_of_every_model(parameters):
    cases = first_cases(space_of(parameters), 400)
    sizes = ("experts", "top_k", "num_expert_group", "topk_group")
    seen = {tuple(getattr(case, name) for name in sizes) for case in cases}
    assert {tuple(map(model.get, sizes)) for model in MODEL_ROUTINGS.values()} <= seen
    assert any(case.experts >= 256 and case.tokens > 65536 for case in cases)


def test_long_batches_have_every_pair_of_routing_options():
    long = [case for case in first_cases(space_of(ROUTED), 400) if case.tokens > 65536]
    options = ["scoring_func", "renormalize", "num_expert_group", "e_score_correction_bias"]
    for pair in combinations([*options, "apply_router_weight_on_input", "expert_map"], 2):
        seen = {tuple(getattr(case, name) != DEFAULTS[name] for name in pair) for case in long}
        assert seen == set(product([False, True], repeat=2)), pair


def test_a_size_that_supports_excludes_is_replaced_by_its_limit():
    space = space_of(GIVEN, tokens={"max": 16384}, hidden=[64, 4096])
    assert [max(getattr(case, name) for case in first_cases(space, 40)) for name in ("tokens", "hidden")] == [
        16384,
        4096,
    ]


def test_shards_of_ranks_cut_a_block_of_quantized_inputs():
    cases = [case for case in first_cases(space_of(LOADER), 120) if case.input_quant == "fp8_group"]
    assert any((case.intermediate // case.tp_size, case.group_size) == (192, 128) for case in cases)


@pytest.mark.parametrize("accepted_before", [False, True])
def test_a_refused_case_is_retried_at_its_production_size(accepted_before):
    def refuses(case):
        return case.dtype != "fp16" or case.hidden % 64 or case.intermediate % 64 or case.renormalize

    space = read_signature(function("in_fp32"), gpu=False).space()
    steering, accepted = Steering(space), []
    if accepted_before:
        steering.taken(SMALL.replace(dtype="fp16", hidden=64, intermediate=64))
    for case in first_cases(space, 40):
        for refusals in (1, 2, 3):
            case = steering.nearer(case, refusals) if case and refuses(case) else case
        accepted += [case] if case and not refuses(case) else []
    assert_long_and_wide(accepted)
    assert (256, 8) in {(case.experts, case.top_k) for case in accepted}


def test_the_interpreter_gets_what_it_can_afford_and_says_what_it_left_out():
    schedule = Schedule([space_of(ROUTED)], 3, "interpreter")
    cases = [task.case for task in islice(schedule.tasks(), 60)]
    assert 8000 < max(case.tokens for case in cases) < 32768
    assert max(case.hidden for case in cases) >= 7168
    assert max(estimated_seconds(case, "interpreter") for case in cases if case.tokens > 2000) < 3
    assert "interpreter: tokens=65,539" in describe_left_out(schedule.left_out, "interpreter")


@pytest.mark.parametrize("examples", [None, 1, 4, 5, 30, 1000])
def test_probes_alternate_with_cases_and_all_run_before_the_last_example(examples):
    probe, case = Task(0, SMALL, counted=False), Task(0, SMALL)
    order = list(among([probe] * 165, iter([case] * 200), examples))
    last_probe = max(index for index, task in enumerate(order) if task is probe)
    assert (order.count(probe), order.count(case)) == (165, 200)
    assert 4 * order[:last_probe].count(case) < (examples or 1000)  # each may lead to three follow-ups
    if examples in (None, 1000):
        assert order.index(case) == 2


def test_the_retries_of_a_target_that_refuses_everything_end():
    steering = Steering(space_of(GIVEN))
    assert steering.nearer(SMALL.replace(routing="given", tokens=65539), 4) is None
