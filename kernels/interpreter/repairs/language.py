"""The interpreted `triton.language`: built once, swapped in for each launch, and then restored.

Triton itself rescans the modules on every launch and every call of a `@jit` function, which takes longer than
a small kernel, and never undoes the patches of nested calls.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from moehunt.kernels.interpreter import patching

_overrides: defaultdict[Any, dict[str, Any]] = defaultdict(dict)


def install() -> None:
    for owner in (tl, tl.core, tl.math, tl.tensor, tl.core.tensor_descriptor_base):
        builtins = inspect.getmembers(owner, tl.core.is_builtin)
        override(owner, **{name: _interpreted(builtin) for name, builtin in builtins})
    recorder = SimpleNamespace(set_attr=lambda owner, name, value: override(owner, **{name: value}))
    interpreter._patch_lang_tensor(tl.tensor, recorder)
    for module in (tl, tl.core):
        interpreter._patch_lang_core(module, recorder)
    # The interpreter's IR types are the language's own, which Triton rebuilds for every operation.
    for kind in (tl.dtype, tl.block_type, tl.pointer_type):
        override(kind, to_ir=lambda dtype, _builder: dtype)


def override(owner: object, /, **values: object) -> None:
    """Give a module or class these attributes while a kernel runs."""
    _overrides[owner].update(values)


def wrap(owner: object, /, **wrappers: Callable[..., Any]) -> None:
    """Like `patching.wrap`, while a kernel runs."""
    wrapped = SimpleNamespace(**{name: current(owner, name) for name in wrappers})
    patching.wrap(wrapped, **wrappers)
    override(owner, **vars(wrapped))


def current(owner: object, name: str) -> Any:
    """The attribute that a kernel would see."""
    return _overrides[owner].get(name) or getattr(owner, name)


@contextmanager
def swapped_in() -> Iterator[None]:
    found = {owner: vars(owner).copy() for owner in _overrides}
    try:
        for owner, values in _overrides.items():
            _assign(owner, values)
        yield
    finally:
        for owner, values in _overrides.items():
            before = found[owner]
            _assign(owner, {name: before[name] for name in values if name in before})
            for name in (values.keys() - before.keys()) & vars(owner).keys():
                delattr(owner, name)


def _assign(owner: object, values: dict[str, Any]) -> None:
    if isinstance(owner, type):
        for name, value in values.items():
            setattr(owner, name, value)
    else:
        vars(owner).update(values)


def _interpreted(builtin: Callable[..., Any]) -> Callable[..., Any]:
    semantic = interpreter.interpreter_semantic

    def call(*args: Any, **kwargs: Any) -> Any:
        kwargs["_semantic"] = semantic
        return builtin(*args, **kwargs)

    return call
