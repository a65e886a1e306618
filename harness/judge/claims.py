"""Properties across calls, tested where the target claims them."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from moehunt.cases.tensors.problem import Problem
from moehunt.harness.judge.calls import all_same
from moehunt.harness.judge.compare import compare
from moehunt.harness.judge.poison import LARGE
from moehunt.harness.targets.arguments import PER_TOKEN, Arguments
from moehunt.harness.targets.entry import Call, Ready, Watch
from moehunt.reports.records.findings import Failure

_PER_EXPERT = ("w1", "w2", "w1_bias", "w2_bias", "w1_scale", "w2_scale", "w1_zp", "w2_zp")
_TOKEN_COUNTS = range(17, 25)  # within one power of two, so that bucketing by size passes
_LARGER_CALL = 8  # times the tokens


@dataclass(frozen=True)
class ClaimTest:
    ready: Ready
    problem: Problem
    watch: Watch
    atomics: bool

    def call(self, arguments: Arguments, ranks: Sequence[Call] | None = None) -> list[Tensor]:
        with self.watch("forward"):
            return [rank(arguments).detach().clone() for rank in ranks or self.ready.ranks]

    @cached_property
    def outputs(self) -> list[Tensor]:
        """Of a plain call. The judged one had padded rows, and a layout may choose another kernel."""
        return self.call(self.of_tokens(self.tokens))

    def of_tokens(self, tokens: Tensor) -> Arguments:
        arguments = self.ready.arguments
        return arguments | {
            name: arguments[name][tokens] for name in PER_TOKEN if arguments[name] is not None
        }

    @property
    def tokens(self) -> Tensor:
        return torch.arange(len(self.problem.hidden_states), device=self.problem.target_device)

    def agrees(self, outputs: list[Tensor], tokens: Tensor) -> bool:
        """Whether these are the plain call's rows: to the bit, unless the target declares atomics."""
        if self.atomics:
            return (
                compare(
                    self.problem.of_tokens(tokens.to(self.problem.hidden_states.device)), outputs
                ).error_ratio
                <= 1
            )
        return all_same(outputs, [output[tokens] for output in self.outputs])

    def is_right(self, outputs: list[Tensor]) -> bool:
        return compare(self.problem, outputs).error_ratio <= 1


def broken_claim(claim: str, test: ClaimTest) -> Failure | None:
    kind, check = CLAIMS[claim]
    _ = test.outputs  # before a check changes the target's state
    summary = check(test)
    return (
        None
        if summary is None
        else Failure(check="claim", kind=kind, summary=summary, site=claim, evidence=f"it claims {claim}")
    )


def _independent_tokens(test: ClaimTest) -> str | None:
    kept = test.tokens[::2]
    for name, filler in (("other values", 3.0), ("NaN", torch.nan), ("inf", torch.inf)):
        arguments = test.of_tokens(test.tokens)
        for padded in (arguments["hidden_states"], arguments["router_logits"]):
            if padded is not None:
                padded[1::2] = filler
        if not test.agrees([output[kept] for output in test.call(arguments)], kept):
            return f"a token's output changes when other rows hold {name}"
    return None


def _token_order(test: ClaimTest) -> str | None:
    order = test.tokens.flip(0)
    return (
        None
        if test.agrees(test.call(test.of_tokens(order)), order)
        else "reordering the tokens changes their outputs"
    )


def _expert_order(test: ClaimTest) -> str | None:
    """A softmax's sum changes order with the experts, so the budget decides, not the bits."""
    arguments = dict(test.ready.arguments)
    names = [
        "e_score_correction_bias",
        *(["expert_map"] if arguments.get("expert_map") is not None else _PER_EXPERT),
    ]
    for name in (*names, "router_logits"):
        if (tensor := arguments.get(name)) is not None:
            axis = int(name == "router_logits")
            order = torch.arange(tensor.shape[axis] - 1, -1, -1, device=tensor.device)
            arguments[name] = tensor.index_select(axis, order)
    if (ids := arguments["topk_ids"]) is not None:
        arguments["topk_ids"] = torch.where(ids < 0, ids, test.problem.layer.spec.experts - 1 - ids)
    return None if test.is_right(test.call(arguments)) else "reordering the experts changes the output"


def _cuda_graph(test: ClaimTest) -> str | None:
    static, order = test.of_tokens(test.tokens), test.tokens.flip(0)
    graph = torch.cuda.CUDAGraph()
    test.call(static)
    with test.watch("graph capture"), torch.cuda.graph(graph):
        outputs = [rank(static) for rank in test.ready.ranks]

    def replay() -> list[Tensor]:
        with test.watch("graph replay"):
            graph.replay()
        return outputs

    if not test.agrees(replay(), test.tokens):
        return "a CUDA graph's replay differs from the eager call"
    test.call(test.of_tokens(test.tokens.repeat(_LARGER_CALL)))
    flipped = test.of_tokens(order)
    expected = test.call(flipped)
    bystanders = _fill_freed_memory(order.device)
    for name in PER_TOKEN:
        if static[name] is not None:
            static[name].copy_(flipped[name])
    if not (test.agrees(replay(), order) if test.atomics else all_same(replay(), expected)):
        return "after a larger call, a CUDA graph's replay on new inputs differs from the eager call"
    if not all((each == LARGE).all() for each in bystanders):
        return "after a larger call, a CUDA graph's replay writes to memory that was freed"
    return None


def _fill_freed_memory(device: torch.device) -> list[Tensor]:
    """Take every free block of the caching allocator, where a graph's stale workspace would now be."""
    sizes = [
        block["size"]
        for segment in torch.cuda.memory_snapshot()
        if tuple(segment["segment_pool_id"]) == (0, 0)
        for block in segment["blocks"]
        if block["state"] == "inactive"
    ]
    small = 2**20  # the allocator serves requests up to this size from a pool of their own
    pieces = [
        piece
        for size in sizes
        for piece in ([size] if size > 2 * small else [min(size, small), max(0, size - small)])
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
    rank, arguments = test.ready.ranks[0], test.of_tokens(test.tokens)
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
        if test.agrees(outputs + test.outputs[1:], test.tokens)
        else "under torch.compile the output differs"
    )


def _leaves(value: Any) -> list[Any]:
    return [leaf for each in value for leaf in _leaves(each)] if isinstance(value, list | tuple) else [value]


@contextmanager
def _triton_constants() -> Iterator[dict[str, set[str]]]:
    """For each Triton kernel launched, the sets of compile-time constants that it was given."""
    from triton.runtime.jit import KernelInterface

    seen: dict[str, set[str]] = defaultdict(set)
    launcher = KernelInterface.__getitem__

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

    with mock.patch.object(KernelInterface, "__getitem__", recording):
        yield seen


def _bounded_compiles(test: ClaimTest) -> str | None:
    grew: Counter[str] = Counter()
    with _triton_constants() as seen:
        for count in _TOKEN_COUNTS:
            before = {name: len(constants) for name, constants in seen.items()}
            tokens = torch.arange(count, device=test.tokens.device) % len(test.tokens)
            test.call(test.of_tokens(tokens), test.ready.ranks[:1])
            grew.update(name for name, constants in seen.items() if len(constants) > before.get(name, 0))
    recompiled = [name for name, times in grew.items() if times == len(_TOKEN_COUNTS)]
    return f"{recompiled[0]} is compiled anew for every token count" if recompiled else None


CLAIMS: dict[str, tuple[str, Callable[[ClaimTest], str | None]]] = {
    "independent_tokens": ("leak between tokens", _independent_tokens),
    "token_order": ("leak between tokens", _token_order),
    "expert_order": ("routing", _expert_order),
    "cuda_graph": ("graph replay", _cuda_graph),
    "compile": ("compile", _compile),
    "bounded_compiles": ("recompilation", _bounded_compiles),
}
