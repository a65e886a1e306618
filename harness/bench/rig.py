"""One layer's weights: drawn once, and loaded once by each target, for all of the layer's cells."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.checkpoints.write import LAYER, write_checkpoint
from moehunt.cases.tensors.generate import generate
from moehunt.cases.tensors.problem import Problem
from moehunt.cases.tensors.rng import Noise
from moehunt.cases.tensors.stored_layer import StoredLayer
from moehunt.cases.tensors.weights import generate_layer
from moehunt.harness.bench.contender import INTERPRETED, Contender, is_interpreting
from moehunt.harness.judge.raised import Failed, Refused
from moehunt.harness.ops.layer.arguments import call_arguments
from moehunt.harness.ops.layer.op import LayerOp
from moehunt.harness.targets.target import Bound, Checkpoint, Target

_MINIATURE = {"tokens": 1, "experts": 16, "top_k": 2, "hidden": 128, "intermediate": 128}


@dataclass
class Loaded:
    ready: Bound
    kept_bytes: int | None = None  # what it has held on to since its first call, which may repack weights

    def call_on(self, case: Case, problem: Problem) -> Callable[[], Tensor]:
        return partial(self.ready.ranks[0], self.ready.arguments | call_arguments(case, problem))


class Rig:
    """Checkpoints are written under `scratch`, and removed once they are loaded."""

    def __init__(self, layer: Case, device: str, scratch: Path | None = None) -> None:
        self.device, self._case, self._scratch = device, layer, scratch
        self._loaded: dict[tuple[Target, str], Loaded | Refused | Failed] = {}

    @cached_property
    def layer(self) -> StoredLayer:
        return self._drawn(self._case)

    def problem(self, case: Case, seed: int = 0) -> Problem:
        return generate(case.replace(seed=seed), self.device, layer=self.layer).on_target_device()

    def load(self, contender: Contender, entry: Target, case: Case) -> Loaded:
        """A refusal or a failure is remembered too, and raised again for the next cell."""
        key = entry, case.routing
        if key not in self._loaded:
            try:
                if is_interpreting():
                    self._refuse_interpreted(contender, entry, case)
                self._loaded[key] = self._load(contender, entry, case)
            except (Refused, Failed) as error:
                self._loaded[key] = error
        if isinstance(loaded := self._loaded[key], Exception):
            raise loaded
        return loaded

    def _drawn(self, case: Case) -> StoredLayer:
        return generate_layer(case, Noise(str(case.seed), self.device))

    def _load(self, contender: Contender, entry: Target, case: Case) -> Loaded:
        problem = self.problem(case.replace(tokens=1))
        if case.format != self._case.format:  # the same numbers, in the bytes that a function is given
            problem = replace(problem, layer=self._drawn(case))
        with tempfile.TemporaryDirectory(prefix="moehunt-", dir=self._scratch) as folder:
            if entry.signature.is_loader:
                write_checkpoint(case, problem.layer, Path(folder))
            with entry.bind(
                LayerOp(case, problem, Checkpoint(Path(folder), LAYER)), contender.watch
            ) as ready:
                return Loaded(ready)

    def _refuse_interpreted(self, contender: Contender, entry: Target, case: Case) -> None:
        """A miniature shows it at once, where a real layer would take minutes to draw on a CPU."""
        case = case.replace(**_MINIATURE)
        rig = Rig(self._case.replace(**_MINIATURE), self.device, self._scratch)
        if entry.signature.space().why_unsupported(case) is not None:
            return
        try:
            with suppress(Failed):  # whatever else is wrong, the real sizes will show or not
                call = rig._load(contender, entry, case).call_on(case, rig.problem(case))
                with contender.watch("forward"):
                    call()
        except Refused as refusal:
            if str(refusal) == INTERPRETED:
                raise
