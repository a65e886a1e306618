"""A comparison as Markdown. Users' text goes into code, where links, mentions and HTML have no effect."""

import re
from collections.abc import Iterable

from moehunt.reports.records.findings import printable
from moehunt.reports.records.run import Run
from moehunt.reports.render import comparison, text

_MAX_CHARACTERS = 60_000  # GitHub takes 65,536 in a comment
_MAX_LINE = 500


def inline_code(words: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", words)), default=0))
    return f"{fence} {' '.join(words.split())} {fence}" if words else ""


def _code(words: str) -> str:
    return inline_code(printable(words)[:_MAX_LINE].strip())


def _block(lines: Iterable[str]) -> str:
    """Its fence is longer than any run of backticks in it, so no line can end it."""
    body = "\n".join(part[:_MAX_LINE] for line in lines for part in printable(line).splitlines())
    fence = "`" * (1 + max(2, *map(len, re.findall("`*", body))))
    return f"{fence}text\n{body}\n{fence}"


def _folded(title: str, lines: Iterable[str]) -> str:
    return f"<details><summary>{title}</summary>\n\n{_block(lines)}\n\n</details>"


def pull_request_markdown(run: Run) -> str:
    """For a job's summary or a comment. Whole sections are left out to keep it short enough for that."""
    compared = run.comparison
    assert compared is not None
    state = "interrupted" if run.stopped_by == "interrupt" else "failed" if run.failed else "passed"
    parts = [
        f"## moehunt compare: {state}",
        _code(text.status_line(run)),
        f"- OLD: {_code(compared.old)}\n- NEW: {_code(compared.new)}",
    ]
    for finding in sorted(run.findings, key=lambda each: each.known is not None):
        title = "New finding" if finding.known is None else "Known finding"
        parts.append(f"### {title}\n\n{_block([text.finding_text(finding)])}")
    if times := [f"- {_code(each.config)}: {_code(comparison.time_text(each))}" for each in compared.times]:
        parts.append("### Time\n\n" + "\n".join(times))
    parts.append(_folded("What was not checked", text.limits(run)))
    if groups := comparison.groups(compared):
        parts.insert(-1, "### Path by path")
        parts[-1:-1] = [
            f"- **{each.label}** {_code(each.detail)}".rstrip()
            + "\n\n  "
            + ", ".join(map(_code, each.shown_paths))
            for each in groups
        ]
    cut = False
    while sum(len(each) + 2 for each in parts) > _MAX_CHARACTERS:
        cut = bool(parts.pop(-2))
    return "\n\n".join(parts + ["This is cut short; report.html has the rest."] * cut) + "\n"
