"""The table of case fields is complete, and agrees with the code that generates and stores cases."""

from typing import get_args

import pytest
from support import SMALL

from moehunt.cases.case import FIELD_TABLE, Case
from moehunt.cases.checkpoints.families import FAMILIES
from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import FIELDS, OPTIONS, describe, drawn_for, failure_kind, names_where, parse_value
from moehunt.cases.formats.parts import expected_parts
from moehunt.cases.formats.table import FORMATS
from moehunt.cases.formats.tools import TOOLS
from moehunt.cases.formats.writers.weights import WRITERS
from moehunt.cases.scheme import Scheme, Storage
from moehunt.cases.search.constraints import validate
from moehunt.cases.search.space import PLAIN_SIZES, Space
from moehunt.cases.tensors.generate import generate

SPACE = Space({}, training=True)
SCALARS = names_where(lambda field: field.passed and field.needs_proof)


def test_every_field_has_one_row_in_order():
    assert tuple(field.name for field in FIELD_TABLE) == Case.__struct_fields__


@pytest.mark.parametrize("name", OPTIONS)
def test_every_option_has_values_that_a_valid_case_can_have(name):
    assert len(OPTIONS[name]) > 1
    for value in OPTIONS[name]:
        assert parse_value(name, value) == value
        assert SPACE.reaches(name, value)


@pytest.mark.parametrize("name", SCALARS)
def test_every_scalar_option_reaches_the_spec(name):
    case = SPACE.nearest_valid(PLAIN_SIZES | {name: OPTIONS[name][-1]}, [name])
    assert case.spec != case.replace(**{name: FIELDS[name].default}).spec


def test_a_rows_condition_is_a_rule():
    with pytest.raises(InvalidInput, match="swiglu_limit needs a gated activation"):
        validate(SMALL.replace(activation="relu2", swiglu_limit=1.5))
    with pytest.raises(InvalidInput, match="swiglu_beta is as the family has it"):
        validate(SMALL.replace(family="qwen3_moe", swiglu_beta=1.0))


def test_a_parameter_switches_its_fields_on():
    added = set(drawn_for(["shared_w1", "renormalize", "expert_map"])) - set(drawn_for([]))
    assert added == {"shared_experts", "shared_intermediate", "renormalize", "expert_map", "empty_slots"}


def test_the_most_specific_failure_kind_wins():
    assert failure_kind(["renormalize", "tp_size", "act_order"]) == "sharding"
    assert failure_kind(["tokens", "a_knob"]) is None


def test_every_format_can_be_written_and_read():
    assert WRITERS.keys() == set(get_args(Storage)) == {row.storage for row in FORMATS.values()}
    assert TOOLS.keys() == {row.tool for row in FORMATS.values()} - {None}
    assert all(expected_parts(Scheme(storage=storage), 8, 8) for storage in WRITERS)


def test_families_name_only_fields_of_a_case():
    assert {name for family in FAMILIES.values() for name in (*family.keys, *family.fixed)} <= FIELDS.keys()


@pytest.mark.parametrize("name", ["format", "family", "hidden_values", "logit_values", "expert_map"])
def test_an_unknown_value_generates_no_tensors(name):
    with pytest.raises(KeyError, match="no_such"):
        generate(SMALL.replace(**{name: "no_such"}))


def test_a_case_is_described_by_the_sizes_of_its_op():
    case = Case(tokens=1, experts=4, top_k=2, hidden=1, intermediate=1, logits_dtype="bf16", renormalize=True)
    layer = "1 token, 4 experts, top-2, hidden 1, intermediate 1, fp32, logits_dtype=bf16, renormalize"
    assert describe(case) == layer
    assert describe(case.replace(op="router")) == "1 token, 4 experts, top-2, bf16, renormalize"
