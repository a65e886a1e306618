"""The reference implements every value that a case can have, and refuses any other."""

from dataclasses import replace
from itertools import combinations
from typing import get_args

import msgspec
import pytest
import torch
from support import SMALL

from moehunt.cases.fields import OPTIONS, names_where
from moehunt.cases.scheme import InputQuant, Storage
from moehunt.cases.search.space import Space
from moehunt.cases.spec import ActivationKind, is_gated
from moehunt.cases.tensors.generate import generate
from moehunt.reference.arithmetic.emulation import Emulation
from moehunt.reference.decode import DECODERS, Decoder
from moehunt.reference.expectation import Expectation
from moehunt.reference.stages.activations import FUNCTIONS, Gated
from moehunt.reference.stages.quantize import INPUT_FORMATS

SPACE = Space({})
SIZES = {"tokens": 32, "experts": 24, "top_k": 2, "hidden": 8, "intermediate": 8}
FP8 = SMALL.replace(format="fp8", weight_bits=8, weight_scales="tensor")
FORMS = {
    "exact": lambda problem: Emulation(problem).run(),
    "budget": lambda problem: Expectation(problem).output.value,
}


def test_every_name_has_a_row():
    assert FUNCTIONS.keys() == set(get_args(ActivationKind))
    assert all(isinstance(row, Gated) == is_gated(kind) for kind, row in FUNCTIONS.items())
    assert INPUT_FORMATS.keys() == set(get_args(InputQuant))
    assert DECODERS.keys() == set(get_args(Storage))


@pytest.mark.parametrize("name", names_where(lambda field: field.passed and field.needs_proof))
def test_every_value_of_a_scalar_option_computes_something_else(name):
    """A value that falls through to another's code, or an option that is never read, gives equal outputs."""
    others = {
        "topk_group": {"experts": 48, "num_expert_group": 8, "top_k": 6},
        "group_score": {"num_expert_group": 4, "topk_group": 1},
    }
    # Equal by definition: the default group score is one of the others, and one group is no grouping.
    same_as_another = {("group_score", None), ("num_expert_group", 1)}
    outputs = {}
    for value in OPTIONS[name]:
        if (name, value) in same_as_another:
            continue
        partial = SIZES | {"hidden_values": "large"} | others.get(name, {}) | {name: value}
        problem = generate(SPACE.nearest_valid(partial, [name]))
        outputs[value] = FORMS["exact"](problem)
        torch.testing.assert_close(FORMS["budget"](problem), outputs[value], rtol=1e-9, atol=1e-9)
    assert len(outputs) > 1
    assert not [pair for pair in combinations(outputs, 2) if torch.equal(*map(outputs.get, pair))]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["activation", "scoring_func", "input_quant"])
def test_an_unknown_value_is_an_error(name, form):
    problem = generate(FP8.replace(**{name: "no_such"}))
    with pytest.raises((KeyError, AssertionError), match="no_such"):
        FORMS[form](problem)


def test_an_unknown_storage_format_is_an_error():
    up = generate(SMALL).layer.experts[0].up
    with pytest.raises(KeyError, match="no_such"):
        Decoder(torch.device("cpu"))(
            replace(up, scheme=msgspec.structs.replace(up.scheme, storage="no_such"))
        )
