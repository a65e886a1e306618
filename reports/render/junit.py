"""junit.xml: a test for each path, one for each finding, and the summary as the suite's output."""

import re
from xml.etree import ElementTree

from moehunt.reports.records.run import Run
from moehunt.reports.render.text import fault_outcome, fault_text, finding_text, headline, summary
from moehunt.reports.render.timing_text import slowdown_text, timing_outcome

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def junit_xml(run: Run) -> str:
    suite = ElementTree.Element("testsuite", name=f"moehunt {run.command}", timestamp=run.started.isoformat())

    def test(name: str, outcome: str | None = None, message: str = "", text: str = "") -> None:
        case = ElementTree.SubElement(suite, "testcase", classname=run.target, name=name)
        if outcome:
            ElementTree.SubElement(case, outcome, message=message).text = text

    for path in run.paths:
        name = " ".join(filter(None, (path.format, path.input_quant, f"{path.dtype} to {path.out_dtype}")))
        if not path.judged:
            test(name, "skipped", "no case was judged")
        elif not path.failed:
            test(name)
    for finding in run.findings:
        test(
            finding.id,
            "failure" if finding.known is None else "skipped",
            headline(finding),
            finding_text(finding),
        )
    for fault in run.faults:
        outcome = "failure" if fault.missed else None if fault.planted else "skipped"
        test(fault.name, outcome, fault_outcome(fault), fault_text(fault))
    for timing in run.timings:
        outcome = (
            "failure" if timing.slower else {"failed": "failure", "refused": "skipped"}.get(timing.outcome)
        )
        message = slowdown_text(timing) if timing.slower else timing_outcome(timing)
        test(f"{timing.cell} {timing.target}", outcome, message)
    if reason := run.why_unproven:
        test("a case is judged", "failure", reason, "\n".join(summary(run)))
    ElementTree.SubElement(suite, "system-out").text = "\n".join(summary(run))  # with what was not checked
    counts = {"tests": "testcase", "failures": "*/failure", "skipped": "*/skipped", "errors": "*/error"}
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in counts.items()} | {
        "time": f"{run.seconds:.1f}"
    }
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return _NOT_XML.sub("\ufffd", ElementTree.tostring(root, encoding="unicode", xml_declaration=True)) + "\n"
