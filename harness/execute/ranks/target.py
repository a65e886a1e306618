"""A function, a builder or a loader that names `process_group`, as one call on all tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from inspect import Parameter
from typing import Any, cast

from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.ranks import tokens_by_rank
from moehunt.harness.execute.ranks.group import Group, Groups
from moehunt.harness.execute.ranks.messages import Bind, Call, Describe
from moehunt.harness.execute.ranks.split import Split
from moehunt.harness.judge.op import Op
from moehunt.harness.judge.outputs import same_bits
from moehunt.harness.judge.poison import active_poison
from moehunt.harness.targets.target import (
    PADDED_INPUTS,
    Arguments,
    Bound,
    BuilderTarget,
    Inputs,
    LoaderTarget,
    Target,
    Watch,
)


def split_of(case: Case) -> Split:
    return Split(tokens_by_rank(case), case.experts)


class GroupTarget(Target):
    """Calls `local` on every rank at once, each with its own tokens and experts, and joins their rows.

    Args:
        local: How one rank calls the function. It is never called in this process.
        index: The function's place among those that the ranks of `groups` have.
        groups: The processes.
        layer_parameters: For a builder, what `parameters_of_layer` has found.
    """

    def __init__(
        self, local: Target, index: int, groups: Groups, layer_parameters: list[Parameter] | None = None
    ) -> None:
        super().__init__(local.function, local.signature)
        self.local, self.groups = local, groups
        self._index, self._layer_parameters = index, layer_parameters

    @contextmanager
    def bind(self, inputs: Inputs, watch: Watch) -> Iterator[Bound]:
        op, case, local = cast(Op, inputs), inputs.case, self.local
        self._check_knobs(case)
        group, arguments = self.groups.of_size(case.ep_size), op.call_arguments()
        if isinstance(local, BuilderTarget) and (not op.training or self.signature.takes_grad_output):
            arguments |= op.fixed_arguments(local.layer_callee.names)
        elif not isinstance(local, LoaderTarget):
            arguments |= op.fixed_arguments(self.signature.parameters)

        with self._setups(op) as setups:
            with watch("loading"):
                binds = [
                    Bind(self._index, self._layer_parameters, case, op.training, each) for each in setups
                ]
                group.ask(binds, self.groups.timeout)
            yield Bound([_GroupCall(group, op, self.groups.timeout)], arguments)

    def parameters_of_layer(self, op: Op) -> list[Parameter]:
        """Has the ranks build a layer for `op`, and returns what the first one's declares."""
        with self._setups(op) as setups:
            asked = [Describe(self._index, None, op.case, None, each) for each in setups]
            return list(self.groups.of_size(op.case.ep_size).ask(asked, self.groups.timeout)[0])

    @contextmanager
    def _setups(self, op: Op) -> Iterator[list[Arguments]]:
        """The arguments of each rank's builder or loader."""
        if isinstance(self.local, LoaderTarget):
            with op.checkpoint() as checkpoint:
                yield list(self.local.load_arguments(op, checkpoint))
        else:
            whole = self.local.build_arguments(op) if isinstance(self.local, BuilderTarget) else {}
            split = split_of(op.case)
            yield [split.arguments_of(rank, whole) for rank in range(op.case.ep_size)]


class _GroupCall:
    """One call on all ranks, from the whole layer's arguments to its whole result."""

    def __init__(self, group: Group, op: Op, timeout: float) -> None:
        self._group, self._timeout, self._split = group, timeout, split_of(op.case)
        self._specs, self._device, self._has_gradients = op.output_specs(), op.device, op.training is not None
        self._sent: dict[str, Tensor] = {}  # copies of the tensors that the ranks have

    def __call__(self, arguments: Arguments) -> Any:
        tensors = {name: each for name, each in arguments.items() if isinstance(each, Tensor)}
        in_place = _shapes(tensors) == _shapes(self._sent)
        if in_place:
            tensors = {name: each for name, each in tensors.items() if not same_bits(each, self._sent[name])}
        self._sent = (self._sent if in_place else {}) | {name: each.clone() for name, each in tensors.items()}
        split, padding = self._split, _row_padding(arguments)
        calls = [
            Call(
                split.arguments_of(rank, tensors if in_place else arguments),
                in_place,
                padding,
                split.specs_of(rank, self._specs),
                active_poison(),
            )
            for rank in range(len(split.tokens))
        ]
        joined = split.joined(self._group.ask(calls, self._timeout))
        outputs = {name: each.to(self._device) for name, each in joined.items()}
        return outputs if self._has_gradients else outputs["output"]


def _shapes(tensors: dict[str, Tensor]) -> dict[str, object]:
    return {name: each.shape for name, each in tensors.items()}


def _row_padding(arguments: Arguments) -> dict[str, int]:
    """The ranks pad their rows as the judge has padded the whole."""
    rows = {name: each for name in PADDED_INPUTS if isinstance(each := arguments.get(name), Tensor)}
    return {name: max(0, each.stride(0) - each.shape[1]) for name, each in rows.items()}
