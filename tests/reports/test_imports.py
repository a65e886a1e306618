"""Only the nightly report may import the libraries for charts and statistics, which are slow to load."""

import subprocess
import sys

from support import write_target

HEAVY = ("pandas", "plotly", "ruptures", "scipy")


def test_a_hunt_runs_and_writes_its_page_without_them(tmp_path):
    write_target(tmp_path)
    (tmp_path / "pyproject.toml").write_text("[tool.moehunt.nightly]\nrepeats = 3\n[tool.moehunt.report]\n")
    hunt = ["hunt", "kernel.py:minimal", "--examples=2", "--workers=1", "--device=cpu", "--only=dtype=fp32"]
    program = (
        "import sys; from moehunt.harness.cli import run\n"
        f"print(run({[*hunt, '--out=run']}), [name for name in {HEAVY} if name in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.endswith("\n0 []\n"), done
    assert "Accuracy" in (tmp_path / "run/report.html").read_text()
