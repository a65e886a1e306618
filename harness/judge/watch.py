"""The boundary between moehunt's code and the target's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

import torch

from moehunt.harness.jobs import InternalError
from moehunt.harness.judge.raised import Failed, Refused, failure_of, first_line, missing_compiler

_STANDARD = torch.float32, torch.device("cpu")


class TargetDefaults:
    """torch's default dtype and device, which a target may change and the judge needs unchanged.

    Make it after importing the target. From then on, the target's defaults hold only while its own code runs.
    """

    def __init__(self) -> None:
        self._theirs = _exchange(*_STANDARD)

    @contextmanager
    def applied(self) -> Iterator[None]:
        _exchange(*self._theirs)
        try:
            yield
        finally:
            self._theirs = _exchange(*_STANDARD)

    def hand_back(self) -> None:
        """Leaves the target's defaults in force, as they were after its import."""
        _exchange(*self._theirs)


def _exchange(dtype: torch.dtype, device: torch.device) -> tuple[torch.dtype, torch.device]:
    before = torch.get_default_dtype(), torch.get_default_device()
    torch.set_default_dtype(dtype)
    if device != before[1]:
        torch.set_default_device(None if device == _STANDARD[1] else device)
    return before


class Watcher:
    """`with watcher(stage):` goes around the target's code. What that raises becomes `Refused` or `Failed`.

    `on_stage` gets the stage on entry and None on exit, so the parent can attribute a crash or a timeout.
    """

    def __init__(self, device: str, on_stage: Callable[[str | None], None] = lambda stage: None) -> None:
        self.longest = 0.0  # seconds, of one stay in the target's code
        self._device, self._on_stage, self.defaults = device, on_stage, TargetDefaults()

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        self._synchronize()
        self._on_stage(stage)
        started = monotonic()
        try:
            with self.defaults.applied():
                yield
            self._synchronize()
        except (Failed, Refused, InternalError):  # from a rank, which watches its own call
            raise
        except NotImplementedError as error:
            raise Refused(first_line(error) or "NotImplementedError") from error
        except (Exception, SystemExit) as error:
            if reason := missing_compiler(error):
                raise Refused(reason) from error
            raise Failed(failure_of(error, stage)) from error
        finally:
            self.longest = max(self.longest, monotonic() - started)
            self._on_stage(None)

    def device_works(self) -> bool:
        """False after an illegal memory access, which breaks every later call of the process."""
        try:
            self._synchronize()
        except RuntimeError:
            return False
        return True

    def _synchronize(self) -> None:
        if self._device != "cpu":
            torch.zeros(1, device=self._device)  # a launch that failed is reported by the next one
            torch.cuda.synchronize()
