"""Asking a worker for a script, and telling the user what became of it."""

import re
from pathlib import Path

from moehunt.harness.hunt.engine import Engine
from moehunt.harness.jobs import CheckJob, Refusal, Script, ScriptJob, Verdict
from moehunt.reports.records.findings import CaseFile


def write_script(engine: Engine, name: str, saved: CaseFile, verdict: Verdict, job: CheckJob | None) -> str:
    """Of the failure that shows now, or else of the one that was saved. Returns a line for the user."""
    failure, description = verdict.failure or saved.failure, engine.pool.info
    if failure is None:
        return "no script: nothing fails"
    if job is None or failure.site.startswith("lost "):
        return "no script: the target does not take this case, so there is no call to show"
    script = Script(
        path=engine.folder.resolve() / "scripts" / (re.sub(r"\W", "_", f"repro_{name}") + ".py"),
        name=name,
        target=engine.pool.target,
        failure=failure,
        note=saved.note,
        after=tuple(engine.earlier_calls(saved.after) or ()),
        flaky=saved.flaky,
        environment=description.environment,
        interpreted=description.interpreted,
        seconds=engine.pool.timeout,
    )
    written = engine.pool.submit(ScriptJob(job.case, job.function_index, job, script)).result().answer
    if not isinstance(written, Path):
        return f"no script: {written.reason if isinstance(written, Refusal) else written.summary}"
    line = f"script: {engine.folder / 'scripts' / script.path.name}"
    return (
        line + " (it needs moehunt's interpreter; one that is written on a GPU does not)" * script.interpreted
    )
