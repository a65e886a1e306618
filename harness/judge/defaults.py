"""torch's default dtype and device. A target may change them; the judge needs the usual ones."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_USUAL = torch.float32, torch.device("cpu")


class TargetDefaults:
    """Made after the target's import. From then on, its defaults hold only while its own code runs."""

    def __init__(self) -> None:
        self._theirs = _exchange(*_USUAL)

    @contextmanager
    def applied(self) -> Iterator[None]:
        _exchange(*self._theirs)
        try:
            yield
        finally:
            self._theirs = _exchange(*_USUAL)


def _exchange(dtype: torch.dtype, device: torch.device) -> tuple[torch.dtype, torch.device]:
    before = torch.get_default_dtype(), torch.get_default_device()
    torch.set_default_dtype(dtype)
    if device != before[1]:
        torch.set_default_device(None if device == _USUAL[1] else device)
    return before
