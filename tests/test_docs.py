"""The docs' tables against the code that they describe."""

import re
from pathlib import Path

from moehunt.cases.case import DEFAULTS
from moehunt.cases.checkpoints.families import FAMILIES
from moehunt.cases.formats.table import FORMATS
from moehunt.harness import testing
from moehunt.harness.config.table import OPTIONS
from moehunt.harness.faults.planting import catalog, unplantable
from moehunt.harness.targets.parameters import FUNCTION_PARAMETERS, LOADER_PARAMETERS
from moehunt.kernels.api.dispatch import INPUTS

ROOT = Path(__file__).parents[1]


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
        (DEFAULTS, page("targets.md") + page("hunting.md")),
        ((*OPTIONS, *testing.__all__), page("testing.md").replace("(", "`")),
        ((*catalog(), *unplantable()), page("faults.md")),
    ):
        assert [name for name in names if f"`{name}`" not in text] == []


def test_ci_runs_the_readmes_test_command():
    command = next(
        line for line in (ROOT / "README.md").read_text().splitlines() if line.endswith("nox -s tests")
    )
    assert command in (ROOT / ".ci" / "run").read_text()


def test_links_lead_to_files():
    for file in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        prose = re.sub(r"```.*?```", "", file.read_text(), flags=re.S)
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", prose):
            assert (file.parent / link).exists(), (file, link)
