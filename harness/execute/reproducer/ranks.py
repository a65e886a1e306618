"""How a script starts its own ranks, for a target with a process group. Scripts embed this file."""

import faulthandler
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from moehunt.harness.execute.ranks.rendezvous import join_group, placement
from moehunt.harness.execute.ranks.split import Split
from moehunt.harness.judge.outputs import OutputSpec, checked_outputs

_GRACE_SECONDS = 1  # after one rank has failed, for the others to say where they are


def continue_on_ranks(size: int, device: str) -> None:
    """Only the ranks return. The parent waits for them, prints what they printed, and exits."""
    folder, running = Path(tempfile.mkdtemp()), {}
    where = placement(size, device, torch.cuda.device_count())
    print(f"{size} ranks on {where.backend}", flush=True)
    for rank in range(size):
        if (pid := os.fork()) == 0:
            log = os.open(folder / str(rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log, stream.fileno())
                stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
            faulthandler.enable()
            join_group(str(folder / "rendezvous"), rank, where)
            side_channel()
            return
        running[pid] = rank
    try:
        codes = _exit_codes(running)
        printed = [(folder / str(rank)).read_text(errors="replace") for rank in range(size)]
    finally:
        shutil.rmtree(folder)
    for text in dict.fromkeys(printed):
        print(
            f"---- rank {', '.join(str(rank) for rank in range(size) if printed[rank] == text)}\n{text}",
            end="",
        )
    for rank, code in codes.items():
        if not re.search("^(OK|DEFECT|UNABLE): ", printed[rank], re.MULTILINE):
            ending = signal.Signals(-code).name if code < 0 else f"exit code {code}"
            timed_out = re.search(r"^Timeout \(", printed[rank], re.MULTILINE)
            print(f"DEFECT: rank {rank} {'gives no answer' if timed_out else f'ended with {ending}'}")
            sys.exit(1)
    sys.exit(2 if 2 in codes.values() else int(1 in codes.values()))


def _exit_codes(running: dict[int, int]) -> dict[int, int]:
    """By rank, of those that end by themselves. Once one has failed, the others may wait for it for ever."""
    codes, deadline = {}, float("inf")
    try:
        while running and time.monotonic() < deadline:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid:
                codes[running.pop(pid)] = os.waitstatus_to_exitcode(status)
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS) if status else deadline
            time.sleep(0.01)
    finally:
        for pid in running:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return codes


@cache
def side_channel() -> Any:
    """For this script's own messages, so that none can be mistaken for one of the target's."""
    return dist.new_group(backend="gloo")


def gathered(
    calls: Sequence[Callable[[Any], Any]], split: Split, specs: Mapping[str, OutputSpec], *, of_whole: bool
) -> list[Callable[[Any], Any]]:
    """This rank's call, made to return all ranks' rows. With `of_whole` it takes all their arguments."""

    def after_the_call(own: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        everyone: list[Any] = [None] * len(split.tokens)
        dist.all_gather_object(everyone, {name: each.cpu() for name, each in own.items()}, side_channel())
        return {name: each.to(own[name].device) for name, each in split.joined(everyone).items()}

    def call(arguments: dict[str, Any]) -> Any:
        result = calls[0](split.arguments_of(dist.get_rank(), arguments) if of_whole else arguments)
        whole = after_the_call(checked_outputs(result, split.specs_of(dist.get_rank(), specs)))
        return whole if isinstance(result, dict) else whole["output"]

    return [call]
