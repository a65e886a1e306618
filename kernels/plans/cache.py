"""Which plan serves a call. The first call of a kind runs as it is, the second is recorded, the rest replay.

So a token count that comes only once pays for no recording.
"""

import functools
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
import triton
from torch import Tensor

from moehunt.kernels.launch import INTERPRETED
from moehunt.kernels.plans.plan import Addresses, Plan
from moehunt.kernels.plans.recording import ALIGNMENT, Recorder, this_thread
from moehunt.kernels.tuning import tile_table

MAX_ENTRIES = 1024  # the least recently used is dropped
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_IN_THE_KEY = msgspec.msgpack.Ext(0, b"")
_RUNTIME, _COMPILATION = triton.knobs.runtime, triton.knobs.compilation
_recording = threading.Lock()  # torch's dispatch modes and Triton's hooks both have global state


@dataclass
class _Entry:
    has_run: bool = False
    is_recorded: bool = False
    plan: Plan | None = None


@functools.lru_cache(maxsize=MAX_ENTRIES)
def _entry(*key: Hashable) -> _Entry:
    return _Entry()


def run(name: str, arguments: object, call: Callable[[], Tensor]) -> Tensor:
    """`call()`, or the replay of its plan.

    What `call` allocates and launches must follow from `name`, `arguments` and the tile tables, and not from
    any tensor's values. `arguments` are tensors, dtypes and plain values, in tuples, lists and dicts.
    """
    if (recorder := this_thread.recorder) is not None:
        with recorder:  # torch leaves a dispatch mode while an op runs
            return call()
    tiles = tile_table.generation()
    if tiles is None or _is_hooked() or (described := _describe(arguments)) is None:
        return call()
    key, tensors, addresses = described
    entry = _entry(name, tiles, _RUNTIME.debug, _COMPILATION.instrumentation_mode, *key)
    if entry.plan is not None:
        return _replay(entry.plan, addresses)
    if not entry.has_run or entry.is_recorded or not _recording.acquire(blocking=False):
        result = call()
        entry.has_run = True
        return result
    try:
        result, plan = Recorder(tensors).record(call)
    finally:
        _recording.release()
    entry.is_recorded, entry.plan = True, plan
    return result


def _is_hooked() -> bool:
    """Whether a tool, such as Proton, wants to see Triton's launches."""
    before, after = _RUNTIME.launch_enter_hook, _RUNTIME.launch_exit_hook
    return bool(getattr(before, "calls", True) or getattr(after, "calls", True))


def _describe(arguments: object) -> tuple[list[Hashable], list[Tensor], Addresses] | None:
    """The key, the tensors and their addresses. None if a plan cannot take these arguments."""
    key: list[Hashable] = []
    tensors: list[Tensor] = []
    addresses: Addresses = []

    def add(value: Any) -> msgspec.msgpack.Ext:
        if type(value) in _PLAIN_TENSORS and not (value.requires_grad and torch.is_grad_enabled()):
            address = value.data_ptr()
            tensors.append(value)
            addresses.append(address)
            place = value.device, address % ALIGNMENT, addresses.index(address)
            key.append((value.shape, value.stride(), value.dtype, value.is_neg(), place))
        elif type(value) is torch.dtype:
            key.append(value)
        else:
            raise TypeError(type(value).__name__)
        return _IN_THE_KEY

    try:
        # As bytes, 2 differs from 2.0 and 0.0 from -0.0, and a list can be hashed.
        key.append(msgspec.msgpack.encode(arguments, enc_hook=add))
    except (TypeError, OverflowError, RuntimeError):  # the last from a tensor without memory, as a sparse one
        return None
    return (key, tensors, addresses) if tensors and tensors[0].is_cpu == INTERPRETED else None


def _replay(plan: Plan, addresses: Addresses) -> Tensor:
    if INTERPRETED:
        return plan.replay(addresses, 0)
    index = plan.device.index
    stream = torch._C._cuda_getCurrentRawStream(index)
    if torch._C._cuda_getDevice() == index:
        return plan.replay(addresses, stream)
    with torch.cuda.device(index):
        return plan.replay(addresses, stream)
