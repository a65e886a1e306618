"""A layer's tensors as they are stored, whichever family named them. Nothing here is decoded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from moehunt.cases.scheme import Scheme
from moehunt.cases.spec import DType, LayerSpec


@dataclass(frozen=True)
class Projection:
    """y = W x + bias, with W [rows, columns].

    `parts` has the tensors that `moehunt.cases.formats.parts` lists for the scheme. Those of a checkpoint are
    views of the mapped file, possibly strided, so only what is sliced and copied is ever read.
    """

    name: str
    rows: int
    columns: int
    scheme: Scheme
    parts: Mapping[str, Tensor]


@dataclass(frozen=True)
class Mlp:
    """down(act(gate x) * up x). Each of the three may have a scheme of its own."""

    gate: Projection | None
    up: Projection
    down: Projection

    @property
    def projections(self) -> dict[str, Projection]:
        both = {"up": self.up, "down": self.down}
        return both if self.gate is None else {"gate": self.gate, **both}


@dataclass(frozen=True, kw_only=True)
class StoredLayer:
    """out = latent_out(sum of weight * expert(latent_in x)) + sigmoid(shared_gate . x) * shared(x)."""

    spec: LayerSpec
    dtype: DType  # the model's own
    experts: Sequence[Mlp]
    router: Tensor | None = None  # [E, H]; every checkpoint has one
    router_bias: Tensor | None = None  # [E], added to the logits
    router_input_scale: Tensor | None = None  # [H], with `spec.router_norm_eps`
    selection_bias: Tensor | None = None  # [E]; affects which experts are chosen, not their weights
    expert_scale: Tensor | None = None  # [E], multiplies the routing weights that come from logits
    shared: Mlp | None = None
    shared_gate: Tensor | None = None  # [H]
    latent_in: Projection | None = None
    latent_out: Projection | None = None
    token_table: Tensor | None = None  # [vocabulary, k] of integers: in a hash layer, each token id's experts
