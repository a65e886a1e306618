"""The docs against the code and the figures that they describe."""

import re
import runpy
import statistics
from pathlib import Path

import pytest
import torch

from moehunt.cases.case import DEFAULTS, Case
from moehunt.cases.checkpoints.families import FAMILIES
from moehunt.cases.formats.table import FORMATS
from moehunt.cases.ops import OPS
from moehunt.cases.search.parameters import FUNCTION_PARAMETERS, LOADER_PARAMETERS
from moehunt.cases.tensors.generate import generate
from moehunt.harness import testing
from moehunt.harness.config.table import OPTIONS
from moehunt.harness.faults.planting import catalog, unplantable
from moehunt.kernels.api.dispatch import INPUTS
from moehunt.reference.arithmetic.budget import Budget
from moehunt.reference.expectation import Expectation
from moehunt.reports.records.known import load_known

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()


def page(name):
    return (ROOT / "docs" / name).read_text()


def formats_table():
    def cell(values):
        return ", ".join("none" if value is None else str(value) for value in values)

    rows = [
        "| `format` | written by | bits | `weight_scales` | zero points | act-order | `input_quant` |",
        "|---" * 7 + "|",
    ]
    for name, row in list(FORMATS.items())[1:]:
        scales = cell(row.weight_scales) + (f" of {row.group_size}" if row.group_size else "")
        options = ["yes" if True in values else "no" for values in (row.zero_points, row.act_order)]
        rows.append(
            "| "
            + " | ".join(
                [f"`{name}`", row.tool, cell(row.weight_bits), scales, *options, cell(row.input_quant)]
            )
            + " |"
        )
    return "\n".join(rows)


def test_the_formats_table_is_the_dispatch_table():
    assert formats_table() in page("formats.md")
    listed = {(row.storage, inputs) for row in FORMATS.values() for inputs in row.input_quant}
    assert listed == {(storage, inputs) for storage, allowed in INPUTS.items() for inputs in allowed}


def test_every_public_name_is_documented():
    for names, text in (
        (FAMILIES, page("formats.md")),
        ((*FUNCTION_PARAMETERS, *LOADER_PARAMETERS), page("targets.md")),
        (DEFAULTS, page("targets.md") + page("cases.md")),
        (OPS, page("targets.md")),
        (OPTIONS, page("settings.md")),
        (testing.__all__, page("testing.md").replace("(", "`")),
        ((*catalog(), *unplantable()), page("faults.md")),
    ):
        assert [name for name in names if f"`{name}`" not in text] == []


def test_ci_runs_the_readmes_test_command():
    command = next(line for line in README.splitlines() if line.endswith("nox -s tests"))
    assert command in (ROOT / ".ci" / "run").read_text()


def test_links_lead_to_files_and_headings():
    def prose(file):
        return re.sub(r"```.*?```", "", file.read_text(), flags=re.S)

    def anchors(file):
        headings = re.findall(r"^#+ (.*)", prose(file), re.M)
        return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]

    for file in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for link in re.findall(r"\]\((?!http)([^)]+)", prose(file)):
            path, _, anchor = link.partition("#")
            linked = file.parent / path if path else file
            assert linked.exists(), (file, link)
            assert not anchor or anchor in anchors(linked), (file, link)


def test_the_readme_lists_every_page():
    assert [file.name for file in ROOT.glob("docs/*.md") if f"(docs/{file.name})" not in README] == []


def test_the_command_reference_is_current():
    generated = runpy.run_path(ROOT / "docs" / "generate_cli.py")["text"]()
    assert page("cli.md") == generated, "run `python docs/generate_cli.py`"


def test_the_defects_page_is_current():
    generated = runpy.run_path(ROOT / "docs" / "generate_defects.py")["text"]()
    assert page("defects.md") == generated, "run `python docs/generate_defects.py`"


def test_the_readme_claims_only_the_defects_that_a_published_model_reaches():
    files = (ROOT / "harness" / "adapters").glob("*/*.known.json")
    known = (each for file in files for each in load_known(file))
    reached = {each.id for each in known if each.defect.reach == "published"}  # two adapters may show one
    assert f"It found [{len(reached)} defects that a published model reaches]" in README


def rows(text, heading):
    """The cells of the first table after a heading, without the table's own header."""
    table = re.search(r"^\|.*?\n(?!\|)", text.partition(heading)[2], re.M | re.S)[0]
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def test_the_worked_budget_is_what_the_reference_computes(monkeypatch):
    text = page("judge.md")
    x, w_gate, w_up, w_down, weight = map(float, re.findall(r"`(?:x|w_\w+|weight) = ([\d.]+)`", text))
    case = Case(tokens=1, experts=1, top_k=1, hidden=1, intermediate=1, dtype="bf16", routing="given")
    problem, steps = generate(case), []
    problem.hidden_states.fill_(x)
    problem.topk_weights.fill_(weight)
    for role, value in {"gate": w_gate, "up": w_up, "down": w_down}.items():
        problem.layer.experts[0].projections[role].parts["weight"].fill_(value)

    def recorded(method):
        def record(*arguments):
            steps.append(method(*arguments))
            return steps[-1]

        return record

    for name in ("linear", "activated", "output"):
        monkeypatch.setattr(Budget, name, recorded(getattr(Budget, name)))
    output = Expectation(problem).output
    computed = [
        [f"{float(each):.4f}" for each in (step.value, step.variance.sqrt(), step.allowed)] for step in steps
    ]
    assert [row[1:] for row in rows(text, "## A worked budget")] == computed

    def kernel(w_gate=w_gate, w_up=w_up, weight=weight):
        """Stores each step in bf16."""
        gate, up = (torch.tensor(x).bfloat16() * each for each in (w_gate, w_up))
        return float(((torch.nn.functional.silu(gate) * up * w_down).float() * weight).bfloat16())

    results = [
        kernel(),
        kernel(w_up, w_gate),
        kernel(weight=1),
        kernel(weight=torch.tensor(weight).bfloat16()),
    ]
    judged = [[f"{y:.4f}", f"{abs(y - float(output.value)) / float(output.allowed):.2f}"] for y in results]
    assert [row[1:3] for row in rows(text, "### What passes")] == judged


@pytest.mark.parametrize(("gpu", "heading"), [("H200", "## Measured"), ("H100", "### On an H100")])
def test_the_readmes_speedups_are_the_means_of_the_measured_table(gpu, heading):
    table = rows(page("benchmarks.md"), heading)
    means = [row[1] for row in table if row[1]]
    claimed = {name: speedups for name, *speedups in rows(README, "## How fast")}
    assert claimed.keys() == {"H200", "H100"}
    assert claimed[gpu] == [f"{each}x" for each in means]
    for index, mean in enumerate(means):
        ratios = re.findall(r"\(([\d.]+)", str(table[3 * index : 3 * index + 3]))
        # Each of the 15 ratios, and the mean, is rounded to two decimals.
        assert statistics.geometric_mean(map(float, ratios)) == pytest.approx(float(mean), abs=0.01)


def test_the_readmes_scores_are_those_of_their_pages():
    faults, readme = rows(page("faults.md"), "## Score"), " ".join(README.split())
    on_cpu = [row for row in faults if "GPU" not in row[1]]
    hunt, grid = sum(row[1].isdigit() for row in on_cpu), sum(row[3] == "caught" for row in on_cpu)
    assert f"Of {len(on_cpu)} [planted bugs]" in readme
    for text in (readme, " ".join(page("faults.md").split())):
        assert re.search(rf"hunt caught (all )?{hunt}\b.* caught {grid}\.", text)
    functions, _, cases = rows(page("judge.md"), "## False alarms")[0][1:]
    assert f"in {int(functions) * int(cases.replace(',', '')):,} cases" in readme
