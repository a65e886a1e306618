"""Answers questions about the GPUs without initializing CUDA, after which no forked process could use it.

The engines ask for the compute capability and the like as they are imported.
"""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch


@contextmanager
def answered_by_child() -> Iterator[None]:
    """In this block, `torch.cuda`'s queries come from a child process. Its other functions are unchanged."""
    query, asker = torch.cuda.get_device_properties, {os.getpid()}
    of_gpu = cache(lambda index: _in_child(lambda: _plain(query(index))))

    def properties(device: Any = None) -> Any:
        return of_gpu(device if isinstance(device, int) else torch.device(device or "cuda").index or 0)

    def until_exit(original: Callable[..., Any], answer: Callable[..., Any]) -> Callable[..., Any]:
        """A library may keep the function that it finds, and torch calls it while the child initializes."""

        @wraps(original)
        def either(*arguments: Any, **keywords: Any) -> Any:
            return (answer if os.getpid() in asker else original)(*arguments, **keywords)

        return either

    # `get_device_capability` and `get_device_name` read the properties.
    answers: dict[str, Any] = {
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "get_device_properties": properties,
    }
    patches: dict[str, Any] = {name: until_exit(getattr(torch.cuda, name), answers[name]) for name in answers}
    try:
        with patch.multiple(torch.cuda, **patches):
            yield
    finally:
        asker.clear()


def _plain(properties: object) -> SimpleNamespace:
    """torch's own class cannot be pickled."""
    values = {name: getattr(properties, name) for name in dir(properties) if not name.startswith("_")}
    return SimpleNamespace(**{name: each for name, each in values.items() if isinstance(each, int | str)})


def _in_child(function: Callable[[], Any]) -> Any:
    """Raises EOFError if `function` fails."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.write(writing, pickle.dumps(function()))
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(pid, 0)
    return pickle.loads(answer)
