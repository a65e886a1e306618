"""What OLD and NEW are, and starting their workers."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from moehunt.cases.errors import InvalidInput
from moehunt.harness.bisect.commits import Commits, repository
from moehunt.harness.bisect.history import Checkouts, target_file
from moehunt.harness.config.options import RunOptions
from moehunt.harness.jobs import Revision
from moehunt.harness.targets.resolve import split_name
from moehunt.harness.workers.environment import find_environment
from moehunt.harness.workers.pool import Pool

P = TypeVar("P", bound=Pool)


@dataclass(frozen=True)
class Side:
    role: str  # "OLD" or "NEW"
    target: str
    title: str  # for people
    python: Path | None
    checkouts: Checkouts | None = None  # these two are set for a git revision
    origin: Revision | None = None
    revision: str = ""  # as the user named it

    def start(self, kind: type[P], options: RunOptions, workers: int | None, within: float | None) -> P:
        """A pool of this `kind`, which has imported the target `within` so many seconds."""
        try:
            return kind(
                self.target,
                device=options.device,
                workers=workers,
                timeout=options.timeout,
                python=self.python,
                start_within=within,
                origin=self.origin,
            )
        except InvalidInput as error:
            raise self.error(error) from error

    def error(self, cause: InvalidInput) -> InvalidInput:
        """`cause`, with the target that it is about."""
        reason = self.without_scratch(str(cause))
        if self.origin and self.origin.caller:
            return InvalidInput(
                f"{self.origin.caller.name} is not in {self.revision}, and today's file cannot stand in: "
                f"{reason}. Test a new target with `moehunt hunt`"
            )
        return InvalidInput(f"{self.role} ({self.title}): {reason}")

    def without_scratch(self, text: str) -> str:
        return self.checkouts.relative_paths(text) if self.checkouts else text


def named_side(role: str, target: str, python: Path | None) -> Side:
    split_name(target)  # raises if it is misspelt
    return Side(role, target, f"{target} in {python}" if python else target, python)


def revision_sides(
    options: RunOptions, old_python: Path | None, against: str, setup: str | None, scratch: Path
) -> tuple[Side, Side, list[str]]:
    """The target at the revision `against`, the target as it is now, and notes on what they are.

    The revision is checked out under `scratch` and built there with the shell command `setup`.
    """
    target = options.target
    split_name(target)
    environment = find_environment(old_python) if old_python else None
    new_environment = find_environment(options.python) if options.python else None
    repo = repository(target, None, new_environment, advice="run this in its checkout, or name OLD and NEW")
    commits = Commits(target, repo, "", against, scratch, bad_flag="--against")
    title, notes = " ".join(commits.title(commits.bad).split()), []
    checkouts = Checkouts(commits, scratch, setup, environment)
    old_target, origin = checkouts.build(commits.bad)
    old_title = f"{target} at {against}, {title}"
    if origin.caller:
        old_title = f"today's {target}, which {against} lacks, on the modules of {title}"
    file = target_file(target, new_environment)
    if file and "site-packages" in file.parts:
        new_title = f"{target} as installed in {file.parent}, and not the working tree"
    else:
        new_title = f"{target} in the working tree"
        if commits.is_checked_out(commits.bad):
            notes.append(f"no tracked file differs from {against}, so OLD and NEW are the same code")
    old = Side("OLD", old_target, old_title, old_python, checkouts, origin, against)
    return old, Side("NEW", target, new_title, options.python), notes
