"""The worker's side: import the target, then judge one case after another."""

import faulthandler
import gc
import os
import platform
import resource
import signal
import sys
import traceback
from dataclasses import replace
from importlib import metadata
from multiprocessing.connection import Connection
from typing import NoReturn

import torch

from moehunt.cases.errors import InvalidInput
from moehunt.cases.shapes import peak_bytes
from moehunt.harness.judge.trial import Trials
from moehunt.harness.protocol import Description, Entering, HarnessFault, Origin, Preloaded, Retiring
from moehunt.harness.targets.entry import Entry
from moehunt.harness.targets.interface import read_interface
from moehunt.harness.targets.resolve import import_target
from moehunt.harness.workers import importing
from moehunt.kernels import interpreter

_LARGEST_IDLE_CACHE = 2**30  # bytes of GPU memory that a worker keeps between cases
_LARGEST_FOR_ONE_THREAD = 2**28  # bytes; on small tensors, threads only wait for each other
_VERSIONED = ("torch", "triton", "numpy", "transformers", "vllm")


def prepare(device: str) -> str | Exception:
    """What every worker shares, done before the fork. It starts no thread and no CUDA context."""
    torch.set_num_threads(1)
    gpus = torch.cuda.device_count()
    if device == "auto":
        device = "cuda" if gpus else "cpu"
    if device == "cpu":
        try:
            interpreter.enable()
        except interpreter.InterpreterUnsound as error:
            return HarnessFault(f"refusing to judge: {error}")
    elif int(device.partition(":")[2] or 0) >= gpus:
        return InvalidInput(
            f"--device {device}: torch {torch.__version__} sees {gpus or 'no'} GPU{'s' * (gpus > 1)}"
        )
    gc.freeze()  # or each worker's first collection copies every page
    return device


def serve_and_exit(connection: Connection, device: str | Exception, threads: int) -> NoReturn:
    try:
        target, origin = connection.recv()
        if origin and (module := importing.preloaded(origin)):
            connection.send(Preloaded(module))
        elif isinstance(device, Exception):
            raise device
        else:
            _serve(connection, target, origin, device, threads)
    except (EOFError, ConnectionError):  # the hunt is over
        os._exit(0)
    except (InvalidInput, HarnessFault) as error:
        connection.send(error)
    except BaseException as error:  # noqa: BLE001 (reported to the hunt, which stops)
        fault = HarnessFault(f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")
        fault.add_note(traceback.format_exc())
        connection.send(fault)
    os._exit(0)


def _serve(connection: Connection, target: str, origin: Origin | None, device: str, threads: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    if ":" in device:
        torch.cuda.set_device(device)
    if origin:
        importing.redirect(origin)
    entries = []
    for function in import_target(target):
        try:
            entries.append(Entry(function, read_interface(function, gpu=device != "cpu")))
        except InvalidInput as error:
            raise InvalidInput(f"target {target}: {error}") from error
    if origin:
        importing.check(origin, in_use=origin.caller is None)
    names = [entry.interface.name for entry in entries]  # a contract knows a function by its name
    interfaces = tuple(
        replace(entry.interface, name=f"{name} {names[:at].count(name) + 1}" if name in names[:at] else name)
        for at, (entry, name) in enumerate(zip(entries, names, strict=True))
    )
    connection.send(
        Description(interfaces, device, environment_of(device), memory_of(device), _has_interpreted_kernels())
    )

    def announce(stage: str | None) -> None:
        connection.send(Entering(stage))

    trials, laps = Trials(entries, device, announce), None
    while True:
        request = connection.recv()
        torch.set_num_threads(threads if peak_bytes(request.case) > _LARGEST_FOR_ONE_THREAD else 1)
        if request.timed is None:
            verdict = trials.run(request)
        elif laps is None:
            from moehunt.harness.workers.timing import Laps  # a hunt's workers do without it

            laps = Laps(target, device, announce)
            verdict = laps.run(request.timed)
        elif (verdict := laps.run(request.timed)).outcome == "passed":
            connection.send(verdict)  # tidying between samples would let the device cool down
            continue
        if device != "cpu" and not tidy_device():
            connection.send(Retiring(verdict))
            return
        if origin:
            importing.check(origin, in_use=verdict.is_judged)
        connection.send(verdict)


def tidy_device() -> bool:
    """False after an illegal access, which breaks every later call of the process."""
    try:
        torch.cuda.synchronize()
        torch.zeros(1, device="cuda").item()
        if torch.cuda.memory_reserved() > _LARGEST_IDLE_CACHE:
            gc.collect()
            torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True


def environment_of(device: str) -> dict[str, str]:
    environment = {"moehunt": metadata.version("moehunt"), "python": platform.python_version()}
    environment |= {name: str(sys.modules[name].__version__) for name in _VERSIONED if name in sys.modules}
    environment |= {"platform": platform.platform(), "device": device}
    if device != "cpu":
        environment |= {
            "gpu": torch.cuda.get_device_name(),
            "cuda": str(torch.version.cuda or torch.version.hip),
        }
        major, minor = torch.cuda.get_device_capability()
        environment["architecture"] = f"{'gfx' if torch.version.hip else 'sm_'}{major}{minor}"
    return environment


def memory_of(device: str) -> int:
    if device == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(torch.cuda.get_device_properties().total_memory)


def _has_interpreted_kernels() -> bool:
    """Triton's own were made before the fork and frozen, so the collector lists only the target's."""
    return any(type(each).__name__ == "InterpretedFunction" for each in gc.get_objects())
