"""`TrainableMoE`: a router and experts as parameters, around `fused_moe`."""

import inspect
from typing import Any, get_args

import torch
from torch import Tensor
from torch.nn import Parameter, functional

from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.spec import is_gated
from moehunt.kernels.api.function import fused_moe

_OPTIONS = tuple(
    name
    for name, parameter in inspect.signature(fused_moe).parameters.items()
    if Tensor not in (parameter.annotation, *get_args(parameter.annotation))
    and name not in ("top_k", "per_act_token", "block_shape", "process_group")
)


class TrainableMoE(torch.nn.Module):
    """An MoE layer to train. Its parameters start as those of `torch.nn.Linear` do.

    They are `router_weight` [experts, hidden], and `w1`, `w2`, `w1_bias`, `w2_bias`, `shared_w1`, `shared_w2`
    and `shared_gate` as `fused_moe` takes them. Under autocast they are cast to its dtype on each call.

    Args:
        hidden: The hidden size.
        intermediate: Each expert's intermediate size.
        experts: The number of experts.
        top_k: Experts per token.
        bias: Give both projections of the routed experts a bias. Default False.
        shared_intermediate: The intermediate size of a shared expert. Default 0: there is none.
        shared_gate: Give the shared expert a sigmoid gate. Default False.
        selection_bias: Add the buffer `e_score_correction_bias` [experts], at first zeros. Default False.
        device: The parameters' device. Default None: torch's default.
        dtype: fp32, fp16 or bf16. Default None: torch's default.
        **options: Routing and activation options of `fused_moe`, such as `renormalize=True`.
    """

    router_weight: Parameter
    e_score_correction_bias: Tensor | None

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        experts: int,
        top_k: int,
        *,
        bias: bool = False,
        shared_intermediate: int = 0,
        shared_gate: bool = False,
        selection_bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        for name in (each for each in options if each not in _OPTIONS):
            raise InvalidInput(unknown("option", name, _OPTIONS))
        if min(hidden, intermediate, experts, top_k) < 1 or shared_intermediate < 0:
            raise InvalidInput("the sizes must be positive, except that shared_intermediate may be 0")
        if shared_gate and not shared_intermediate:
            raise InvalidInput("shared_gate needs shared_intermediate")
        parts, shared = 2 if is_gated(options.get("activation", "silu")) else 1, shared_intermediate
        shapes: dict[str, tuple[int, ...]] = {
            "w1": (experts, parts * intermediate, hidden),
            "w2": (experts, hidden, intermediate),
        }
        if bias:
            shapes |= {f"{name}_bias": shape[:2] for name, shape in shapes.items()}
        if shared:
            shapes |= {"shared_w1": (parts * shared, hidden), "shared_w2": (hidden, shared)}
        if shared_gate:
            shapes["shared_gate"] = (hidden,)
        self._names, self.top_k, self.options = list(shapes), top_k, options
        for name, shape in {"router_weight": (experts, hidden), **shapes}.items():
            self.register_parameter(name, Parameter(torch.empty(shape, device=device, dtype=dtype)))
        buffer = torch.empty(experts, device=device, dtype=torch.float32) if selection_bias else None
        self.register_buffer("e_score_correction_bias", buffer)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            bound = getattr(self, name.removesuffix("_bias")).shape[-1] ** -0.5
            torch.nn.init.uniform_(parameter, -bound, bound)
        if self.e_score_correction_bias is not None:
            self.e_score_correction_bias.zero_()

    def forward(self, hidden_states: Tensor, router_logits: Tensor | None = None) -> Tensor:
        """Run the layer on `hidden_states` [..., hidden].

        Args:
            hidden_states: In the parameters' dtype, or under autocast in any float dtype.
            router_logits: [..., experts]. For a load-balancing loss, compute them yourself with
                `router_weight`, and pass them. Default None: computed here.

        Returns:
            A tensor with the shape of `hidden_states`.
        """
        x, device = hidden_states.reshape(-1, hidden_states.shape[-1]), hidden_states.device.type
        weights = {name: getattr(self, name) for name in self._names}
        if router_logits is None:
            router_logits = functional.linear(x, self.router_weight)
        if torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
            x, weights = x.to(dtype), {name: weight.to(dtype) for name, weight in weights.items()}
        out = fused_moe(
            x,
            router_logits=router_logits.reshape(-1, router_logits.shape[-1]),
            top_k=self.top_k,
            e_score_correction_bias=self.e_score_correction_bias,
            **weights,
            **self.options,
        )
        return out.view(hidden_states.shape)
