"""What is drawn for a target: valid, varied, and complete in the sweep."""

import inspect
import subprocess
import sys
from itertools import islice, takewhile

import hypothesis
import pytest

from moehunt.cases.checkpoints.families import CORE_FAMILIES, FAMILIES
from moehunt.cases.fields import active_options, flatten, parse_value
from moehunt.cases.search.constraints import validate
from moehunt.cases.search.space import PLAIN_SIZES, Space
from moehunt.cases.search.strategies import draw_partial_cases
from moehunt.cases.search.sweep import Sweep
from moehunt.harness.hunt.schedule.order import Schedule
from moehunt.harness.hunt.schedule.paths import decode_cases
from moehunt.harness.targets.signature import read_signature

GIVEN = "hidden_states w1 w2 topk_weights topk_ids"
SCALED = f"{GIVEN} w1_scale w2_scale"
ROUTED = (
    "hidden_states w1 w2 router_logits top_k renormalize scoring_func num_expert_group topk_group activation"
)
LOADER = "checkpoint layer device dtype tp_rank tp_size"


def space_of(parameters, **supports):
    def target(): ...

    target.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in parameters.split()]
    )
    target.supports = supports
    return read_signature(target, gpu=False).space()


def drawn(space, count, seed=0):
    return [space.nearest_valid(partial) for partial in islice(draw_partial_cases(space, seed), count)]


@pytest.mark.parametrize(
    ("parameters", "supports", "inputs"),
    [
        (GIVEN, {}, {None}),
        (SCALED, {}, {"fp8_tensor"}),
        (f"{SCALED} per_act_token a1_scale a2_scale", {}, {"fp8_tensor", "fp8_token", "fp8_static"}),
        (f"{SCALED} block_shape", {}, {"fp8_group"}),
        (f"{SCALED} block_shape per_act_token", {}, {"fp8_tensor", "fp8_token", "fp8_group"}),
        (f"{SCALED} per_act_token a1_scale a2_scale", {"format": "int"}, {"int8_token", "int8_static"}),
        (f"{SCALED} weight_bits group_size w1_zp w2_zp", {}, {None}),
    ],
)
def test_naming_parameters_asks_for_their_cases(parameters, supports, inputs):
    space = space_of(parameters, **supports)
    cases = drawn(space, 60)
    assert space.nearest_valid(PLAIN_SIZES) is not None
    assert cases.count(None) <= 3
    assert {validate(case).input_quant for case in cases if case} == inputs


def test_supports_narrows_what_is_drawn():
    space = space_of(
        ROUTED,
        dtype=["torch.bfloat16"],
        hidden={"multiple_of": 64},
        tokens={"min": 1},
        contiguous=True,
        renormalize=True,
    )
    seen = {
        (case.dtype, case.hidden % 64, case.tokens > 0, case.row_padding, case.renormalize)
        for case in drawn(space, 60)
    }
    assert seen == {("bf16", 0, True, 0, True)}


def test_the_seed_alone_decides_also_under_the_hypothesis_ci_profile():
    space = space_of(ROUTED)
    before = drawn(space, 20, seed=1)
    active = hypothesis.settings.get_current_profile_name()
    hypothesis.settings.load_profile("ci")
    try:
        assert drawn(space, 20, seed=1) == before != drawn(space, 20, seed=2)
    finally:
        hypothesis.settings.load_profile(active)
    assert len({repr(case) for case in before}) == 20


def test_most_grouped_weights_have_several_groups():
    grouped = [case for case in drawn(space_of(LOADER), 120) if case and case.group_size]
    assert sum(min(case.hidden, case.intermediate) > case.group_size for case in grouped) > len(grouped) / 2


def test_the_sweep_takes_every_pair_of_values_and_the_rare_sizes():
    space = space_of(ROUTED)
    cases = [flatten(case) for case in Sweep(space, draw_partial_cases(space, 0), 0).round()]
    for first, second in (
        ("activation", "logit_values"),
        ("dtype", "logits_dtype"),
        ("scoring_func", "num_expert_group"),
    ):
        pairs = {(case[first], case[second]) for case in cases}
        assert len(pairs) == len(space.options[first]) * len(space.options[second])
    assert {0, 1} <= {case["tokens"] for case in cases}
    assert {1, 1024} <= {case["experts"] for case in cases}


def test_drawing_leaves_nothing_in_the_users_folder(tmp_path):
    # In a new process, since Hypothesis caches each local module once. The script itself is one.
    script = tmp_path / "draw.py"
    script.write_text(
        "from moehunt.cases.search.space import Space\n"
        "from moehunt.cases.search.strategies import draw_partial_cases\n"
        "print(len(next(draw_partial_cases(Space({}), 0))) > 50)\n"
    )
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "True\n"
    assert list(tmp_path.iterdir()) == [script]


def test_the_literals_of_imported_modules_do_not_change_what_a_seed_draws(tmp_path):
    (tmp_path / "literals.py").write_text(f"SIZES = {list(range(1, 3000, 7))}\n")
    draw = (
        "from itertools import islice\n"
        "from moehunt.cases.search.space import Space\n"
        "from moehunt.cases.search.strategies import draw_partial_cases\n"
        "print(list(islice(draw_partial_cases(Space({'tile': tuple(range(300))}), 0), 40)))\n"
    )
    without, with_literals = (
        subprocess.check_output([sys.executable, "-c", first + draw], cwd=tmp_path)
        for first in ("", "import literals\n")
    )
    assert without == with_literals


def test_the_other_families_are_drawn_but_add_no_goals():
    core, every = (
        Space({"family": tuple(names), "routing": ("router",)}) for names in (CORE_FAMILIES, FAMILIES)
    )
    assert every.options == core.options
    drawn = [partial["family"] for partial in islice(draw_partial_cases(every, 0), 120)]
    assert 0 < sum(name not in CORE_FAMILIES for name in drawn) < 40
    assert every.narrowed({"family": (parse_value("family", "step3p5"),)}).options["family"] == ("step3p5",)


def test_every_input_quantizer_soon_meets_rows_of_nan():
    space = space_of(LOADER, claims=["independent_tokens"])
    early = list(islice((task.case for task in Schedule([space], 1, "cpu").tasks() if task.counted), 120))
    met = {case.input_quant for case in early if case.claim == "independent_tokens"}
    # One scale for the whole batch does depend on the other tokens.
    assert met - {None} == set(space.options["input_quant"]) - {None, "fp8_tensor"} >= {"nvfp4", "fp8_token"}


def test_each_option_meets_one_token_with_no_other_to_turn_a_decode_kernel_off():
    space = space_of(
        f"{GIVEN} activation w2_bias apply_router_weight_on_input split", knobs={"split": [1, 2]}
    )
    cases = list(decode_cases(space, 2**63 - 1))
    assert {(case.tokens, case.hidden % 32, case.intermediate % 32) for case in cases} == {(1, 0, 0)}
    assert 2880 in {case.hidden for case in cases} & {case.intermediate for case in cases}
    assert len({case.seed for case in cases}) == len(cases)
    assert max(case.seed for case in cases) < 2**63
    plain, met = {"dtype": "bf16", "routing": "given", "split": 1}, list(map(active_options, cases))
    for change in ({"w2_bias": True}, {"apply_router_weight_on_input": True}, {"activation": "relu2"}):
        assert plain | change in met
    assert plain | {"split": 2} in met
    assert plain | {"dtype": "fp16"} in met


def test_one_token_meets_every_format_and_fp8_as_it_is_served():
    space = space_of(LOADER)
    cases = list(map(validate, decode_cases(space, 1)))
    assert {case.format for case in cases} == set(space.options["format"])
    served = {("fp8", "channel", None, "fp8_token"), ("fp8_deepseek", "block", 128, "fp8_group")}
    assert served <= {(case.format, case.weight_scales, case.group_size, case.input_quant) for case in cases}


@pytest.mark.parametrize("only", [{"tokens": (5,)}, {"backward": (True,)}])
def test_a_hunt_that_cannot_decode_has_no_decode_cases(only):
    assert list(decode_cases(space_of(GIVEN).narrowed(only), 1)) == []


@pytest.mark.parametrize("parameters", [GIVEN, ROUTED])
def test_the_decode_cases_are_not_counted_and_run_before_the_sweep_is_called_finished(parameters):
    space = space_of(parameters)
    schedule, uncounted = Schedule([space], 1, "cpu"), []
    for task in takewhile(lambda task: not schedule.sweep_finished, schedule.tasks()):
        schedule.judged(task)
        uncounted += [] if task.counted else [task.case]
    assert uncounted == list(decode_cases(space, 1)) != []
