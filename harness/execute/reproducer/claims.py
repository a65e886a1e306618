"""Stands in for the judge's `ClaimTest` in a script, so that the judge's own claim checks can be copied."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from moehunt.harness.execute.reproducer.runtime import Arguments, Defect, Rank, call, check_values, under_test
from moehunt.harness.judge.poison import same_bits
from moehunt.harness.targets.arguments import PER_TOKEN


class ClaimTest:
    """Calls on rearranged inputs, beside the plain call. With `atomics`, right is enough: bits may differ."""

    def __init__(
        self, ranks: Sequence[Rank], inputs: Arguments, right: Arguments, experts: int, atomics: bool
    ) -> None:
        def named_only(rank: Rank) -> Rank:
            return lambda arguments: rank({name: arguments[name] for name in inputs})

        self.ready = SimpleNamespace(
            ranks=[*map(named_only, ranks)], arguments=dict.fromkeys(PER_TOKEN) | inputs
        )
        self.problem = SimpleNamespace(layer=SimpleNamespace(spec=SimpleNamespace(experts=experts)))
        self.right, self.atomics = right, atomics
        self.tokens = torch.arange(len(inputs["hidden_states"]), device=inputs["hidden_states"].device)
        self.outputs = self.call(self.of_tokens(self.tokens))

    def watch(self, stage: str) -> AbstractContextManager[None]:
        return under_test()

    def call(self, arguments: Arguments, ranks: Sequence[Rank] | None = None) -> list[Tensor]:
        return call(ranks or self.ready.ranks, arguments)

    def of_tokens(self, tokens: Tensor) -> Arguments:
        whole: Arguments = self.ready.arguments
        return whole | {name: whole[name][tokens] for name in PER_TOKEN if whole[name] is not None}

    def agrees(self, outputs: list[Tensor], tokens: Tensor) -> bool:
        whole = [plain.index_copy(0, tokens, rows) for plain, rows in zip(self.outputs, outputs, strict=True)]
        return self.is_right(whole) if self.atomics else all(map(same_bits, whole, self.outputs))

    def is_right(self, outputs: list[Tensor]) -> bool:
        try:
            check_values(outputs, **self.right)
        except Defect:
            return False
        return True


def check_claim(check: Callable[[Any], str | None], test: ClaimTest) -> None:
    if broken := check(test):
        raise Defect(broken)
