"""Paths and targets as a file spells them, made to hold from the current folder."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from moehunt.harness.targets.resolve import split_name


def upwards(folder: Path) -> Iterator[Path]:
    """The folder and those above it, as far as the top of its repository."""
    for each in (folder, *folder.parents):
        yield each
        if (each / ".git").exists():
            return


def is_a_strangers(file: Path) -> bool:
    """Settings choose code to run, and anyone may leave some in a folder such as /tmp."""
    is_shared = bool(file.parent.stat().st_mode & stat.S_ISVTX)
    return file.lstat().st_uid != os.getuid() and (is_shared or not os.access(file, os.R_OK))


def path_from(folder: Path, written: str | Path) -> Path:
    path = Path(os.path.expanduser(written))  # noqa: PTH111 (pathlib's raises for an unknown user)
    return path if path.is_absolute() else Path(os.path.relpath(folder / path))


def program_from(folder: Path, written: str | Path) -> Path:
    """A bare name that the folder lacks is for PATH."""
    path = path_from(folder, written)
    return path if os.sep in str(written) or path.exists() else Path(written)


def target_from(folder: Path, written: str) -> str:
    place, attribute = split_name(written, must_exist=False)
    return f"{path_from(folder, place)}:{attribute}" if place.endswith(".py") else written


def is_same_target(one: str, other: str) -> bool:
    def spelt_out(target: str) -> tuple[object, str]:
        place, _, attribute = target.rpartition(":")
        return Path(place).resolve() if place.endswith(".py") else place, attribute

    return spelt_out(one) == spelt_out(other)
