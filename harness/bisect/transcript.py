"""What a bisection prints."""

import re
from collections.abc import Sequence

from moehunt.harness.bisect.history import History
from moehunt.harness.bisect.search import Look
from moehunt.reports.render.text import counted

_TITLE_COLUMNS, _LISTED = 48, 12
_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # a commit's subject may hold any


class Transcript:
    def __init__(self, history: History) -> None:
        self._history = history
        self._columns = _TITLE_COLUMNS if history.noun == "commit" else len(history.title(history.bad))
        self.lines: list[str] = []

    def say(self, text: str = "") -> None:
        self.lines.append(_CONTROLS.sub("?", text))
        print(self.lines[-1], flush=True)

    def row(self, label: str, text: str) -> None:
        self.say(f"{label:<11}" + text.strip("\n").replace("\n", "\n" + " " * 11))

    def step(self, revision: str, look: Look) -> None:
        title, columns = self._history.title(revision), self._columns
        self.row(look.mark, f"{title[:_TITLE_COLUMNS]:<{columns}}  {look.summary}")

    def culprit(self, revision: str, before: Look, after: Look) -> None:
        self.say(f"\nfirst bad {self._history.noun}: {self._history.title(revision)}")
        self.row("", self._history.details(revision))
        for label, look in (("before", before), ("after", after)):
            self.row(label, f"{look.summary}\n{look.evidence}")
        self.say(revision)

    def unfinished(self, why: str, suspects: Sequence[str]) -> None:
        self.say(f"\n{counted(len(suspects), self._history.noun)} in the remaining range, newest first:")
        shown = suspects if len(suspects) <= _LISTED else [*suspects[: _LISTED - 1], None, suspects[-1]]
        for revision in shown:
            self.row("", self._history.title(revision) if revision else "...")
        self.say(why)
