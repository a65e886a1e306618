"""What a layer computes, apart from its weights."""

from typing import Literal, get_args

from msgspec import Struct, structs

DType = Literal["fp32", "fp16", "bf16"]
Score = Literal["softmax", "sigmoid", "sqrtsoftplus", "topk_softmax", "sparsemixer"]
GroupScore = Literal["max", "top2"]
GatedKind = Literal["silu", "gelu", "gelu_tanh"]  # act(gate) * up, so w1 has 2I rows
UngatedKind = Literal["relu2"]  # act(up), so w1 has I rows
ActivationKind = Literal[GatedKind, UngatedKind]

MAX_EXPERTS = 1024
_UNGATED = get_args(UngatedKind)


def is_gated(kind: str) -> bool:
    """Whether an expert with this activation has a gate projection."""
    return kind not in _UNGATED


class Routing(Struct, frozen=True, kw_only=True):
    """ids = top-k of (score + bias) within the best groups; weights = scale * the unbiased scores.

    `topk_softmax` and `sparsemixer` choose by the logits themselves, and take no bias and no groups.
    """

    top_k: int
    score: Score = "softmax"
    renormalize: bool = False
    min_sum: float = 0.0  # renormalizing divides by at least this
    sum_epsilon: float = 0.0  # the model's own code adds this to that sum, and so a kernel may
    groups: int | None = None
    kept_groups: int | None = None
    group_score: GroupScore = "max"  # a group's best biased score, or the sum of its two best
    scale: float = 1.0  # also multiplies weights that the caller routed
    jitter: float = 0.01  # sparsemixer's threshold is twice this
    weight_on_input: bool = False


class Activation(Struct, frozen=True, kw_only=True):
    """h = act(min(gate, limit)) * (clip(up, -limit, limit) + beta), or h = act(up) if it is not gated.

    For `silu`, act(g) = g * sigmoid(alpha * g). gpt-oss has alpha 1.702, beta 1 and limit 7.
    For `relu2`, act(u) = relu(u)^2.
    """

    kind: ActivationKind = "silu"
    limit: float | None = None
    alpha: float = 1.0
    beta: float = 0.0

    @property
    def gated(self) -> bool:
        return is_gated(self.kind)


class LayerSpec(Struct, frozen=True, kw_only=True):
    """A layer's sizes and options: everything that defines its function except the tensors."""

    experts: int
    hidden: int
    intermediate: int
    routing: Routing
    activation: Activation = Activation()
    shared_intermediate: int = 0  # 0: no shared expert
    latent: int | None = None  # the routed experts' input and output width, where it is not `hidden`
    router_norm_eps: float | None = None  # set where the router sees x / rms(x) * scale / sqrt(hidden)
    zero_experts: int = 0  # they have the ids after `experts`, and return their input
    clamps_shared: bool = True  # the activation's limit also applies to the shared expert

    @property
    def router_width(self) -> int:
        return self.experts + self.zero_experts

    @property
    def shared_activation(self) -> Activation:
        return self.activation if self.clamps_shared else structs.replace(self.activation, limit=None)

    @property
    def expert_width(self) -> int:
        return self.latent or self.hidden
