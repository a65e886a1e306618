"""Gives Python syntax in a kernel the meaning that Triton's compiler gives it.

Compiled, `and`, `or`, `not`, `min` and `max` are elementwise, a loop index is a tensor, and a block cannot be
a condition. The interpreter leaves all of these to Python, so each is rewritten into a call to this module.
"""

import ast
import builtins
import operator
import sys
from collections.abc import Callable, Iterator
from functools import reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from moehunt.kernels.interpreter.formats import storage
from moehunt.kernels.interpreter.patching import Tensor, replace
from moehunt.kernels.interpreter.repairs import language

_THIS_MODULE = "_moehunt_syntax"


def install() -> None:
    # Triton copies its interpreter's globals into those of each kernel that it rewrites.
    setattr(interpreter, _THIS_MODULE, sys.modules[__name__])
    original = interpreter.FunctionRewriter.ast_transformer
    both = SimpleNamespace(visit=lambda tree: original.visit(_Rewriter().visit(tree)))
    replace(interpreter.FunctionRewriter, ast_transformer=both)
    language.override(tl.tensor, __index__=lambda scalar: int(scalar.handle.data.item()))
    language.override(tl, range=loop)
    language.override(tl.core, range=loop)


def loop(
    arg1: Any, arg2: Any = None, step: Any = None, *_hints: Any, **_named_hints: Any
) -> Iterator[Tensor]:
    """`range` and `tl.range`. The parameters have `tl.range`'s names."""
    semantic = interpreter.interpreter_semantic
    start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
    limits = [semantic.to_tensor(limit) for limit in (start, stop, 1 if step is None else step)]
    dtype = reduce(semantic.integer_promote_impl, (limit.dtype for limit in limits))
    for index in range(*limits):
        yield tl.tensor(interpreter.TensorHandle(np.array([index], storage(dtype)), dtype), dtype)


def condition(value: Any) -> Any:
    if isinstance(value, tl.tensor) and value.handle.data.size > 1:
        raise ValueError("a block of values cannot be a condition; use tl.where")
    return value


def negation(value: Any) -> Any:
    return ~value.to(tl.int1) if isinstance(value, tl.tensor) else not value


def conjunction(*operands: Callable[[], Any]) -> Any:
    return _connect(operands, operator.and_, decided_by=False)


def disjunction(*operands: Callable[[], Any]) -> Any:
    return _connect(operands, operator.or_, decided_by=True)


def _connect(operands: tuple[Callable[[], Any], ...], combine: Callable[..., Any], decided_by: bool) -> Any:
    """Only compile-time operands short-circuit."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) == decided_by:
            return value
    if len(tensors) > 1:
        return reduce(combine, (tensor.to(tl.int1) for tensor in tensors))
    return tensors[0] if tensors else value


def extremum(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A call of `min` or `max`, names which a kernel's module may have given to something else."""
    if function in (builtins.min, builtins.max) and any(isinstance(arg, tl.tensor) for arg in args):
        elementwise = tl.minimum if function is builtins.min else tl.maximum
        return reduce(lambda x, y: elementwise(x, y, **kwargs), args)
    return function(*args, **kwargs)


def _reference(function: Callable[..., Any]) -> ast.expr:
    return ast.Attribute(ast.Name(_THIS_MODULE, ast.Load()), function.__name__, ast.Load())


def _call(function: Callable[..., Any], *args: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(_reference(function), list(args), []), args[0])


def _deferred(value: ast.expr) -> ast.expr:
    no_parameters = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
    return ast.copy_location(ast.Lambda(no_parameters, value), value)


class _Rewriter(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.BoolOp(op=connective, values=operands):
                function = conjunction if isinstance(connective, ast.And) else disjunction
                return _call(function, *map(_deferred, operands))
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return _call(negation, operand)
            case ast.If() | ast.IfExp() | ast.While():
                node.test = _call(condition, node.test)
            case ast.For(iter=ast.Call(func=ast.Name(id="range")) as iterator):
                iterator.func = _reference(loop)
            case ast.Call(func=ast.Name(id="min" | "max")):
                node.func, node.args = _reference(extremum), [node.func, *node.args]
        return node
