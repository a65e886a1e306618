"""What `moehunt compare` adds to a run: how OLD and NEW differ on each path, and in their time."""

from typing import Literal

from msgspec import Struct, field

# What one case showed, the most important first. These are stored, so they never change.
Outcome = Literal[
    "new_wrong",
    "newly_refused",
    "old_wrong",
    "both_wrong",
    "other_rounding",  # both pass, and a step is known to round otherwise
    "other_bits",
    "atomics",  # the bits differ, as OLD's may from call to call
    "same_bits",
    "only_new",  # OLD refuses it
    "both_refuse",
]


class ComparedPath(Struct, kw_only=True, omit_defaults=True):
    """A code path's probe, or the other cases of one format and dtype."""

    name: str
    cases: dict[Outcome, int] = field(default_factory=dict)
    details: dict[Outcome, str] = field(default_factory=dict)  # from one of those cases


class TimeChange(Struct, kw_only=True, omit_defaults=True):
    """Both targets on one benchmark config. A change of 0.1 means that NEW takes 10% longer."""

    config: str
    reason: str = ""  # why it was not timed
    old_us: float = 0.0
    new_us: float = 0.0
    change: float = 0.0  # the median over the pairs of samples
    low: float = 0.0  # its confidence interval
    high: float = 0.0
    pairs: int = 0


class Comparison(Struct, kw_only=True):
    old: str  # for people: the target, and where it came from
    new: str
    bitwise: bool = False
    compared: int = 0  # cases for which both gave values, and not those of an empty batch
    paths: list[ComparedPath] = field(default_factory=list)
    times: list[TimeChange] = field(default_factory=list)

    def count(self, outcome: Outcome) -> int:
        return sum(path.cases.get(outcome, 0) for path in self.paths)

    @property
    def why_unproven(self) -> str | None:
        if not self.compared:
            return "nothing was compared: no case with tokens got an output from both"
        if self.bitwise and self.count("atomics"):
            return "--bitwise proves nothing: OLD declares atomics, so its own bits may vary"
        if self.times and all(each.reason for each in self.times):
            return "--bench could time nothing"
        return None
