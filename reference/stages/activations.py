"""The activations, in forms that keep their negative tails."""

import math

import torch
from torch import Tensor

from moehunt.cases.spec import Activation


def openness(gate: Tensor, activation: Activation) -> Tensor:
    """act(g) = g * openness(g)."""
    if activation.kind == "gelu":
        return torch.erfc(-gate / math.sqrt(2)) / 2
    if activation.kind == "gelu_tanh":  # (1 + tanh t) / 2 = sigmoid(2 t)
        return torch.sigmoid(2 * math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))
    return torch.sigmoid(activation.alpha * gate)


def lowest_at(activation: Activation) -> float:
    """The gate at which act(g) has its minimum: the root of its derivative, to five digits."""
    return {"gelu": -0.75179, "gelu_tanh": -0.75246}.get(activation.kind, -1.27846 / activation.alpha)


def capped(gate: Tensor, activation: Activation) -> Tensor:
    return gate if activation.limit is None else gate.clamp(max=activation.limit)


def clipped(up: Tensor, activation: Activation) -> Tensor:
    return up if activation.limit is None else up.clamp(-activation.limit, activation.limit)


def squared_relu(up: Tensor) -> Tensor:
    return up.clamp(min=0) ** 2
