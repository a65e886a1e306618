"""One layer's weights, kept from case to case. A real model's take seconds to generate and to load."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from moehunt.cases.case import Case
from moehunt.cases.tensors.generate import shared_layer
from moehunt.cases.tensors.stored_layer import StoredLayer
from moehunt.harness.judge.op import Op
from moehunt.harness.judge.raised import Refused
from moehunt.harness.targets.target import Bound, LoaderTarget, Target, Watch


class KeptLayer:
    """The weights of the latest case with a `weights_seed`, and what each loader has made of them."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._case: Case | None = None
        self._weights: StoredLayer | None = None
        self._loaded: dict[Target, Bound | str] = {}  # or why the loader refused

    def weights(self, case: Case) -> StoredLayer:
        if case.without_inputs != self._case:
            self._case, self._weights, self._loaded = case.without_inputs, None, {}  # frees the old ones
        self._weights = self._weights or shared_layer(case, self._device)
        return self._weights

    @contextmanager
    def bind(self, target: Target, op: Op, watch: Watch) -> Iterator[Bound]:
        """As `target.bind`, but the kept layer is loaded only once. Its files last for the first case."""
        is_kept = isinstance(target, LoaderTarget) and op.case.without_inputs == self._case
        loaded = self._loaded.get(target) if is_kept else None
        if isinstance(loaded, str):
            raise Refused(loaded)
        if loaded:
            yield replace(loaded, arguments=op.call_arguments())
            return
        with ExitStack() as stack:
            try:
                bound = stack.enter_context(target.bind(op, watch))
            except Refused as refusal:
                if is_kept:
                    self._loaded[target] = str(refusal)
                raise
            if is_kept:
                self._loaded[target] = replace(bound, arguments={})
            yield bound
