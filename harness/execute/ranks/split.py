"""Each rank's part of a layer's arguments, and the whole result from the ranks' own.

Scripts embed this file, so it imports only torch and the other files that they embed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moehunt.harness.judge.outputs import Outputs, OutputSpec

BY_TOKEN = (
    *("hidden_states", "router_logits", "topk_weights", "topk_ids", "input_ids"),
    *("output", "grad_output"),
)
_BY_EXPERT = ("w1", "w2", "w1_bias", "w2_bias", "w1_scale", "w2_scale", "w1_zp", "w2_zp")


@dataclass(frozen=True)
class Split:
    """Rank r has the next `tokens[r]` tokens, an equal run of the `experts`, and all other weights whole."""

    tokens: tuple[int, ...]
    experts: int

    def rows(self, name: str, rank: int) -> slice | None:
        """The rank's part of a tensor or of its gradient. None if every rank has all of it."""
        name = name.removesuffix(".grad")
        if name in BY_TOKEN:
            return slice(sum(self.tokens[:rank]), sum(self.tokens[: rank + 1]))
        local = self.experts // len(self.tokens)
        return slice(rank * local, (rank + 1) * local) if name in _BY_EXPERT else None

    def arguments_of(self, rank: int, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Views of the whole layer's `arguments`."""
        own = dict(arguments)
        for name, value in arguments.items():
            if isinstance(value, Tensor) and (rows := self.rows(name, rank)):
                own[name] = value[rows]
        if "expert_map" in arguments:
            own["expert_map"] = self.expert_map(rank).to(
                next(each for each in own.values() if torch.is_tensor(each)).device
            )
        return own

    def expert_map(self, rank: int) -> Tensor:
        local = self.experts // len(self.tokens)
        index = torch.arange(self.experts, dtype=torch.int32, device="cpu") - rank * local
        return index.where((index >= 0) & (index < local), -1)

    def specs_of(self, rank: int, specs: Mapping[str, OutputSpec]) -> dict[str, OutputSpec]:
        own = {}
        for name, spec in specs.items():
            rows = self.rows(name, rank)
            own[name] = spec._replace(shape=[*([rows.stop - rows.start] if rows else []), *spec.shape[1:]])
        return own

    def joined(self, ranks: Sequence[Outputs]) -> Outputs:
        """The gradient of a weight that every rank has gains a first axis, for the ranks."""
        return {
            name: (torch.cat if self.rows(name, 0) else torch.stack)([each[name] for each in ranks])
            for name in ranks[0]
        }


def between_layers(
    layer: Callable[[dict[str, Any]], Any], other: Callable[[dict[str, Any]], Any], experts: int
) -> Callable[[dict[str, Any]], Any]:
    """`layer`, straight after `other` and straight before it, as in a model: no rank waits in between.

    The other layer gets the same shapes with other values, and sends its tokens to other ranks.
    """

    def changed(name: str, value: Tensor) -> Tensor:
        if name == "topk_ids":
            return value.where(value < 0, experts - 1 - value)
        if name in ("router_logits", "w2"):
            return value.index_select(1, torch.arange(value.shape[1] - 1, -1, -1, device=value.device))
        return -value if name == "hidden_states" else value

    def call(arguments: dict[str, Any]) -> Any:
        others = {
            name: changed(name, value) if isinstance(value, Tensor) else value
            for name, value in arguments.items()
        }
        other(others)
        result = layer(arguments)
        other(others)
        return result

    return call
