"""A range of revisions to search: a repository's commits, or a package's releases."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from moehunt.harness.jobs import Revision

Mark = Literal["good", "bad", "skip"]


class History(ABC):
    """A revision is a full hash or a version. Marks are in the order in which they were made."""

    noun: str
    good: str
    bad: str

    @abstractmethod
    def next(self, marks: Mapping[str, Mark]) -> str | None:
        """The revision to try, given what is known; None if no other can tell more."""

    @abstractmethod
    def suspects(self, marks: Mapping[str, Mark]) -> list[str]:
        """Those that may be the first bad one, newest first."""

    @abstractmethod
    def before(self, revision: str) -> str:
        """What it was made from."""

    @abstractmethod
    def fetch(self, revision: str, home: Path) -> tuple[str, Revision]:
        """Put its code under `home`. Returns the target's name there, and how to import it."""

    @abstractmethod
    def folder(self, home: Path) -> Path:
        """Where `fetch` puts the code."""

    @abstractmethod
    def title(self, revision: str) -> str:
        """One line."""

    @abstractmethod
    def details(self, revision: str) -> str:
        """What it changed."""
