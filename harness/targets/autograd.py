"""A forward and a backward pass as one call, which returns the outputs and the gradients by name.

Scripts embed this file, so it imports only torch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from inspect import getclosurevars, isfunction, unwrap
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

GRAD = ".grad"  # after a parameter's name, it names the gradient
EARLIER = 0.5  # for "accumulation", an earlier pass has this multiple of grad_output


class Training(NamedTuple):
    """How a case runs its backward pass. `layout` and `schedule` are the case's `grad_` fields."""

    outputs: tuple[str, ...]  # what the forward pass returns; the first has the gradient `grad_output`
    trained: tuple[str, ...]  # the parameters that require gradients
    per_token: tuple[str, ...]  # the forward's tensors that change from call to call
    layout: str | None = None
    schedule: str | None = None


def with_gradients(
    call: Callable[[dict[str, Any]], Any], training: Training
) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """For a differentiable `call`. Its arguments gain `grad_output`. A gradient of None is returned as 0."""

    def forward(arguments: dict[str, Any]) -> dict[str, Any]:
        def run(*leaves: Tensor) -> Sequence[Any]:
            result = call(arguments | dict(zip(training.trained, leaves, strict=True)))
            return result if len(training.outputs) > 1 and isinstance(result, tuple | list) else [result]

        leaves = [arguments[name] for name in training.trained]
        if training.schedule in ("checkpoint", "reentrant_checkpoint"):
            result = checkpointed(run, leaves, reentrant=training.schedule == "reentrant_checkpoint")
        else:
            result = run(*leaves)
        return dict(zip(training.outputs, result, strict=False))

    def backward(outputs: dict[str, Any], grad_output: Tensor) -> None:
        """Outputs of the wrong kind get none, and are reported as they are."""
        if all(isinstance(outputs.get(name), Tensor) for name in training.outputs):
            output, gradient = outputs[training.outputs[0]], in_order_of(outputs, grad_output)
            if output.requires_grad and output.shape == gradient.shape:
                output.backward(laid_out(gradient.to(output), training.layout))

    def step(given: dict[str, Any]) -> dict[str, Any]:
        arguments = dict(given)
        grad_output = arguments.pop("grad_output")
        leaves = {name: arguments[name] for name in training.trained}
        with torch.enable_grad(), requiring_gradients(list(leaves.values())):
            if training.schedule == "accumulation":
                backward(forward(arguments), grad_output * EARLIER)
            outputs = forward(arguments)
            later = forward(another_batch(arguments, training)) if training.schedule == "two_forwards" else {}
            backward(outputs, grad_output)
            gradients = {name: each.grad for name, each in leaves.items()}
            for each in leaves.values():
                each.grad = None
            backward(later, grad_output)
        return {
            name: each.detach() if isinstance(each, Tensor) else each for name, each in outputs.items()
        } | named_gradients(gradients, leaves)

    return step


def explicit_gradients(
    call: Callable[[dict[str, Any]], Any], training: Training
) -> Callable[[dict[str, Any]], Any]:
    """For a `call` that takes `grad_output`, and returns a dict of gradients by parameter name."""

    def step(arguments: dict[str, Any]) -> Any:
        result = call(arguments | {"grad_output": laid_out(arguments["grad_output"], training.layout)})
        if not isinstance(result, dict):
            return result
        return named_gradients(result, {name: arguments[name] for name in training.trained})

    return step


def checkpointed(
    run: Callable[..., Sequence[Any]], leaves: Sequence[Tensor], *, reentrant: bool
) -> Sequence[Any]:
    """With a residual beside `run`, as in a model's block: torch refuses if no result has a gradient."""
    raised: list[Exception] = []
    is_recomputing = False

    def block(residual: Tensor, *given: Tensor) -> tuple[Any, ...]:
        try:
            return residual + 0, *run(*given)
        except Exception as error:
            if is_recomputing:  # torch itself raises to end that early
                raise
            raised.append(error)  # passing through torch 2.11's checkpoint, it would leave the hooks on
            return (residual + 0,)

    # The wrapper that is skipped only imports Dynamo, which takes seconds.
    _, *results = unwrap(checkpoint)(
        block, leaves[0].new_zeros(1).requires_grad_(), *leaves, use_reentrant=reentrant
    )
    is_recomputing = True
    if raised:
        raise raised.pop()
    return tuple(results)


def named_gradients(gradients: dict[str, Any], leaves: dict[str, Tensor]) -> dict[str, Any]:
    return {
        name + GRAD: torch.zeros_like(leaf) if gradients.get(name) is None else gradients[name]
        for name, leaf in leaves.items()
    }


@contextmanager
def requiring_gradients(leaves: Sequence[Tensor]) -> Iterator[None]:
    """The tensors stay the same objects from call to call, as a model's parameters do."""
    for each in leaves:
        each.requires_grad_()
    try:
        yield
    finally:
        for each in leaves:
            each.grad = None
            each.detach_() if each.grad_fn else each.requires_grad_(False)


def another_batch(arguments: dict[str, Any], training: Training) -> dict[str, Any]:
    """The same weights, with the rows reversed and negated."""
    batch = {name: arguments[name].detach().flip(0) for name in training.per_token}
    return arguments | {
        name: (-each).requires_grad_(name in training.trained) if each.is_floating_point() else each
        for name, each in batch.items()
    }


def in_order_of(outputs: dict[str, Tensor], grad_output: Tensor) -> Tensor:
    """A router and a permutation choose the order of their results, so theirs is by expert and by slot."""
    if "topk_ids" in outputs:
        return grad_output.gather(1, outputs["topk_ids"].long().clamp(0, grad_output.shape[1] - 1))
    if "row_of_slot" not in outputs:
        return grad_output
    slots, rows = grad_output.flatten(0, 1), outputs["row_of_slot"].flatten().long()
    placed = (rows >= 0) & (rows < min(len(slots), int(outputs["group_sizes"].sum())))
    return torch.zeros_like(slots).index_put_((rows[placed],), slots[placed])


def laid_out(gradient: Tensor, layout: str | None) -> Tensor:
    """The same values. "expanded" has a stride of 0 along each axis on which they are equal."""
    if layout == "transposed":
        return gradient.mT.contiguous().mT
    stored = gradient
    for axis in range(gradient.dim()) if layout == "expanded" and gradient.numel() else ():
        if (stored == stored.narrow(axis, 0, 1)).all():
            stored = stored.narrow(axis, 0, 1).clone(memory_format=torch.contiguous_format)
    return stored.expand_as(gradient)


def _modules(layer: Any) -> list[torch.nn.Module]:
    """Those of a layer that is a module, a module's method, or a function that closes over modules."""
    held = (
        getclosurevars(layer).nonlocals.values() if isfunction(layer) else [getattr(layer, "__self__", layer)]
    )
    return list(torch.nn.ModuleList(each for each in held if isinstance(each, torch.nn.Module)).modules())


def trainable(build: Callable[[dict[str, Any]], Any], arguments: dict[str, Any]) -> Any:
    """A layer whose gradients reach the weights among `arguments`, though `nn.Parameter` cuts them off."""
    tensors = {name: each for name, each in arguments.items() if isinstance(each, Tensor)}
    layer = build(arguments | {name: each.clone() for name, each in tensors.items()})
    unheld, is_repacked = {name for name, each in tensors.items() if each.requires_grad}, False
    for module in _modules(layer):
        for key, held in list(module.named_parameters(recurse=False)):
            forms = [*tensors.items(), *((name, each.mT) for name, each in tensors.items() if each.dim() > 1)]
            equal = (
                (name, each) for name, each in forms if each.dtype == held.dtype and torch.equal(each, held)
            )
            if found := next(equal, None):
                module._parameters[key] = torch.empty_like(held).copy_(found[1])  # type: ignore[assignment]
                unheld.discard(found[0])
            is_repacked |= found is None
    if is_repacked and unheld:
        raise NotImplementedError(
            f"no parameter of the layer equals {min(unheld)} or its transpose, so its gradient is "
            'unknown; wrap the layer in a function, or put "grad_frozen": "weights" in supports'
        )
    return layer
