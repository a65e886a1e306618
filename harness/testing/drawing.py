"""The strategy for a target's cases."""

from collections.abc import Mapping
from typing import Any

from hypothesis import reject
from hypothesis import strategies as st

from moehunt.cases.case import SIZES, Case
from moehunt.cases.search.space import Space
from moehunt.cases.search.strategies import partial_cases
from moehunt.harness.config.options import parse_only
from moehunt.harness.config.values import only_words
from moehunt.harness.hunt.tasks import narrowed
from moehunt.harness.testing.local import device_named, functions_of
from moehunt.harness.testing.naming import Target

# Hypothesis shrinks towards the start of a list, and the drawn lists start with usual sizes. So each size
# also draws a cap, which is mostly none.
_CAPS = (1, 2, 3, 4, 8, 16, *[None] * 58)


def _plain(hidden_states: object, w1: object, w2: object, topk_weights: object, topk_ids: object) -> None: ...


def cases(target: Target | None, device: str, only: Mapping[str, Any]) -> st.SearchStrategy[Case]:
    device = device_named(device)
    spaces = [each.signature.space() for each in functions_of(_plain if target is None else target, device)]
    kept = narrowed(spaces, parse_only(only_words(only), spaces))
    return st.one_of([_cases_in(space, gpu=device != "cpu") for space in kept if space])


def _cases_in(space: Space, *, gpu: bool) -> st.SearchStrategy[Case]:
    partials, caps = partial_cases(space, gpu=gpu), st.sampled_from(_CAPS)

    @st.composite
    def cases(draw: st.DrawFn) -> Case:
        partial = draw(partials)
        capped = {name: min(partial[name], draw(caps) or partial[name]) for name in SIZES}
        return space.nearest_valid(partial | capped) or reject()

    return cases()
