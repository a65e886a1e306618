"""Properties across calls, tested where the target claims them.

Scripts embed this file, so it imports only torch and the other files that they embed.
"""

import inspect
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from moehunt.harness.judge.outputs import Outputs, first_difference
from moehunt.harness.judge.poison import LARGE

_PER_EXPERT = ("w1", "w2", "w1_bias", "w2_bias", "w1_scale", "w2_scale", "w1_zp", "w2_zp")
_ROWS = {"hidden_states", "router_logits", "x", "gate_up", "expert_outputs"}
_TOKEN_COUNTS = range(17, 25)  # within one power of two, so that bucketing by size passes
_LARGER_CALL = 8  # times the tokens


@dataclass(frozen=True, kw_only=True)
class ClaimTest:
    """Calls on rearranged inputs, to be compared with a plain call."""

    ranks: Sequence[Callable[[dict[str, Any]], Any]]
    arguments: dict[str, Any]
    per_token: Sequence[str]  # the arguments that have one row for each token
    experts: int
    atomics: bool  # bits may differ from call to call, so a result within the budget is enough
    watch: Callable[[str], AbstractContextManager[None]]
    read: Callable[[Any], Outputs]  # names a rank's results, in canonical order
    is_right: Callable[[list[Outputs]], bool]  # within the budget, for all tokens

    def call(self, arguments: dict[str, Any], ranks: Sequence[Any] | None = None) -> list[Outputs]:
        with self.watch("forward"):
            return [self.copied(rank(arguments)) for rank in ranks or self.ranks]

    def copied(self, result: Any) -> Outputs:
        return {name: each.detach().clone() for name, each in self.read(result).items()}

    @cached_property
    def plain(self) -> list[Outputs]:
        """Not the judged call's outputs: that had padded rows, and a layout may select another kernel."""
        return self.call(self.of_tokens(self.tokens))

    def of_tokens(self, tokens: Tensor) -> dict[str, Any]:
        return self.arguments | {name: self.arguments[name][tokens] for name in self.per_token}

    @property
    def tokens(self) -> Tensor:
        rows = self.arguments[self.per_token[0]]
        return torch.arange(len(rows), device=rows.device)

    def agrees(self, outputs: list[Outputs], tokens: Tensor) -> bool:
        """Whether these are the plain call's rows for these tokens."""
        whole = [
            {name: plain[name].index_copy(0, tokens, rows[name]) for name in plain}
            for plain, rows in zip(self.plain, outputs, strict=True)
        ]
        return self.is_right(whole) if self.atomics else first_difference(whole, self.plain) is None


def broken_claim(claim: str, test: ClaimTest) -> str | None:
    """How the target breaks the claim, or None if it holds."""
    _ = test.plain  # before a check changes the target's state
    return CLAIMS[claim][1](test)


def _independent_tokens(test: ClaimTest) -> str | None:
    kept = test.tokens[::2]
    for what, filler in (("other values", 3.0), ("NaN", torch.nan), ("inf", torch.inf)):
        arguments = test.of_tokens(test.tokens)
        for name in _ROWS.intersection(test.per_token):
            arguments[name][1::2] = filler
        outputs = [{name: each[kept] for name, each in rank.items()} for rank in test.call(arguments)]
        if not test.agrees(outputs, kept):
            return f"a token's output changes when other rows hold {what}"
    return None


def _token_order(test: ClaimTest) -> str | None:
    order = test.tokens.flip(0)
    if not test.agrees(test.call(test.of_tokens(order)), order):
        return "reordering the tokens changes their outputs"
    return None


def _expert_order(test: ClaimTest) -> str | None:
    """A softmax's sum changes order with the experts, so the budget decides, not the bits."""

    def with_ids_reversed(tensors: dict[str, Any]) -> dict[str, Any]:
        ids = tensors.get("topk_ids")
        return tensors | ({} if ids is None else {"topk_ids": ids.where(ids < 0, test.experts - 1 - ids)})

    arguments = with_ids_reversed(test.arguments)
    per_expert = ["expert_map"] if arguments.get("expert_map") is not None else _PER_EXPERT
    for name in (*per_expert, "e_score_correction_bias", "router_logits"):
        if (tensor := arguments.get(name)) is not None:
            axis = int(name == "router_logits")
            order = torch.arange(tensor.shape[axis] - 1, -1, -1, device=tensor.device)
            arguments[name] = tensor.index_select(axis, order)
    if not test.is_right([with_ids_reversed(each) for each in test.call(arguments)]):
        return "reordering the experts changes the output"
    return None


def _cuda_graph(test: ClaimTest) -> str | None:
    static, order = test.of_tokens(test.tokens), test.tokens.flip(0)
    graph = torch.cuda.CUDAGraph()
    test.call(static)
    with test.watch("graph capture"), torch.cuda.graph(graph):
        results = [rank(static) for rank in test.ranks]

    def replay() -> list[Outputs]:
        with test.watch("graph replay"):
            graph.replay()
        return [test.read(each) for each in results]

    if not test.agrees(replay(), test.tokens):
        return "a CUDA graph's replay differs from the eager call"
    flipped = test.of_tokens(order)
    expected = test.call(flipped)
    for name in test.per_token:
        static[name].copy_(flipped[name])
    # Nothing of ours is allocated between these two lines, or it could take the freed workspace's block.
    test.call(test.of_tokens(test.tokens.repeat(_LARGER_CALL)))
    freed = _fill_freed_memory(order.device)
    if not (test.agrees(replay(), order) if test.atomics else first_difference(replay(), expected) is None):
        return "after a larger call, a CUDA graph's replay on new inputs differs from the eager call"
    if not all((each == LARGE).all() for each in freed):
        return "after a larger call, a CUDA graph's replay writes to memory that was freed"
    return None


def _fill_freed_memory(device: torch.device) -> list[Tensor]:
    """Take every free block of the caching allocator, where a graph's stale workspace would now be."""
    blocks = [
        (block["size"], segment["segment_type"] == "small")
        for segment in torch.cuda.memory_snapshot()
        if tuple(segment["segment_pool_id"]) == (0, 0)
        for block in segment["blocks"]
        if block["state"] == "inactive"
    ]
    small = 2**20  # the allocator serves requests up to this size from a pool of their own
    pieces = [
        piece
        for size, is_small in blocks
        for piece in ([small, size - small] if is_small and size > small else [size])
    ]
    return [
        torch.full((size,), LARGE, dtype=torch.uint8, device=device) for size in sorted(pieces, reverse=True)
    ]


class _CustomOps(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: dict[Any, tuple[Any, Any]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace not in ("aten", "prims", "prim"):
            self.calls.setdefault(op, (args, kwargs))
        return op(*args, **(kwargs or {}))


def _compile(test: ClaimTest) -> str | None:
    """aot_eager traces and functionalizes as Inductor does, without the seconds of code generation."""
    rank, arguments = test.ranks[0], test.of_tokens(test.tokens)
    with test.watch("opcheck"):
        with _CustomOps() as ops:
            rank(arguments)
        for op, (args, kwargs) in ops.calls.items():
            # The schema test compares tensors in a way that fp8 lacks; the fake test alone can see those.
            has_fp8 = any(
                isinstance(each, Tensor) and each.is_floating_point() and each.element_size() == 1
                for each in _leaves(args)
            )
            tests = ("test_faketensor",) if has_fp8 else ("test_schema", "test_faketensor")
            results = torch.library.opcheck(op, args, kwargs, test_utils=tests, raise_exception=False)
            if failed := [
                f"{name}: {str(result).splitlines()[0]}"
                for name, result in results.items()
                if result != "SUCCESS"
            ]:
                return f"{op} fails opcheck's {failed[0]}"
    torch.compiler.reset()
    outputs = test.call(arguments, [torch.compile(rank, backend="aot_eager", fullgraph=True, dynamic=False)])
    return (
        None
        if test.agrees(outputs + test.plain[1:], test.tokens)
        else "under torch.compile the output differs"
    )


def _leaves(value: Any) -> list[Any]:
    return [leaf for each in value for leaf in _leaves(each)] if isinstance(value, list | tuple) else [value]


@contextmanager
def _triton_constants() -> Iterator[dict[str, set[str]]]:
    """For each Triton kernel launched, the sets of compile-time constants that it was given."""
    seen: dict[str, set[str]] = defaultdict(set)
    if (jit := sys.modules.get("triton.runtime.jit")) is None:  # the plain call has imported what it needs
        yield seen
        return
    launcher = jit.KernelInterface.__getitem__

    def recording(kernel: Any, grid: Any) -> Callable[..., Any]:
        function = kernel.fn
        while hasattr(function, "fn"):  # an autotuner wraps the kernel
            function = function.fn
        declared = inspect.signature(function).parameters

        def launch(*args: Any, **options: Any) -> Any:
            given = dict(zip(declared, args, strict=False)) | options
            constants = {
                name: given.get(name)
                for name, each in declared.items()
                if "constexpr" in str(each.annotation)
            }
            seen[function.__name__].add(repr(constants))
            return launcher(kernel, grid)(*args, **options)

        return launch

    with mock.patch.object(jit.KernelInterface, "__getitem__", recording), ExitStack() as stack:
        # A hook keeps the built-in layer from replaying launches.
        if knobs := sys.modules.get("triton.knobs"):
            stack.enter_context(mock.patch.object(knobs.runtime, "launch_enter_hook", lambda _: None))
        yield seen


def _bounded_compiles(test: ClaimTest) -> str | None:
    grew: Counter[str] = Counter()
    with _triton_constants() as seen:
        for count in _TOKEN_COUNTS:
            before = {name: len(constants) for name, constants in seen.items()}
            tokens = torch.arange(count, device=test.tokens.device) % len(test.tokens)
            test.call(test.of_tokens(tokens), test.ranks[:1])
            grew.update(name for name, constants in seen.items() if len(constants) > before.get(name, 0))
    recompiled = [name for name, times in grew.items() if times == len(_TOKEN_COUNTS)]
    return f"{recompiled[0]} is compiled anew for every token count" if recompiled else None


# The kind of finding, and the check.
CLAIMS: dict[str, tuple[str, Callable[[ClaimTest], str | None]]] = {
    "independent_tokens": ("leak between tokens", _independent_tokens),
    "token_order": ("leak between tokens", _token_order),
    "expert_order": ("routing", _expert_order),
    "cuda_graph": ("graph replay", _cuda_graph),
    "compile": ("compile", _compile),
    "bounded_compiles": ("recompilation", _bounded_compiles),
}
