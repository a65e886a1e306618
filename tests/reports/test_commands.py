"""The commands on the pages of real nights, run as they are printed."""

import html
import re
import shlex

import pytest
from histories.repo import Repo
from support import edited, moehunt

ACTIVATE = "activate(gate_up.float(), activation, swiglu_limit)"
START = "    results = hidden_states.new_zeros("
IGNORED = (ACTIVATE, ACTIVATE.replace("swiglu_limit", "None"))
BOTCHED = (ACTIVATE, ACTIVATE.replace("swiglu_limit", "swiglu_limit and limit"))
REFUSED = (START, f"    if swiglu_limit:\n        raise NotImplementedError('no limit')\n{START}")
SLOW = (START, f"    __import__('time').sleep(2)\n{START}")
UNROUNDED = ("w1, None, expert).to(dtype)\n        product", "w1, None, expert)\n        product")
TINY = ("tokens=1", "experts=1", "hidden=8", "intermediate=8", "dtype=fp32", "activation=silu")
WITH_LIMIT = (*TINY, "swiglu_limit=0.5")
NO_LIMIT = (*TINY, "swiglu_limit=none")
ROUNDING = ("tokens=16", "hidden=64", "intermediate=64", "dtype=bf16", "activation=silu", "swiglu_limit=none")


class Project:
    def __init__(self, folder, file):
        self.repo, self.file, self.target = Repo(folder), file, f"{file}:like_a_kernel"
        self.repo.commit("Add the layer", {".gitignore": ".moehunt\n__pycache__\n", file: edited()})

    def commit(self, *edits):
        return self.repo.commit("Change the layer", {self.file: edited(*edits)})

    def run(self, command, *words, only=()):
        filters = [word for each in only for word in ("--only", each)]
        return moehunt(
            self.repo.folder, command, self.target, "--workers", 1, "--device", "cpu", *filters, *words
        )

    def night(self, only, *words):
        return self.run("nightly", "--examples", 3, "--no-bench", *words, only=only)

    def run_the_page(self, culprit, replayed="still fails"):
        """Runs each command from the folder that the page names. Returns them as lists of words."""
        page = (self.repo.folder / ".moehunt/report.html").read_text()
        folder = html.unescape(re.search('<code class="folder">(.*?)</code>', page)[1].replace("<wbr>", ""))
        printed = dict.fromkeys(re.findall('<div class="command"><code[^>]*>(.*?)</code>', page))
        commands = [shlex.split(html.unescape(each))[1:] for each in printed]
        assert [words[0] for words in commands[:2]] == ["replay", "bisect"]
        for words in commands:
            ran = moehunt(folder, *words)
            if words[0] == "replay":
                assert ran.code == 1 and f"{words[1]}: {replayed}" in ran.out, ran
            else:
                assert ran.code == 0 and (words[0] != "bisect" or ran.out.endswith(f"\n{culprit}\n")), ran
        return commands


@pytest.fixture
def spaced(tmp_path):
    return Project(tmp_path / "my project", "my kernels/layer.py")


def test_a_bug_that_a_hunt_missed_and_a_fix_that_is_none(tmp_path):
    project = Project(tmp_path / "project", "layer.py")
    culprit = project.commit(IGNORED)
    assert project.night(NO_LIMIT).code == 0
    project.repo.pad(1)
    assert project.night(WITH_LIMIT).code == 1
    project.commit(BOTCHED)
    ran = project.night(NO_LIMIT)
    assert ran.code == 1 and "Its case failed in another way: NameError" in ran.out, ran
    assert "--good" not in project.run_the_page(culprit, "fails in another way")[1]

    project.commit(REFUSED)
    assert "Its case was refused" in project.night(NO_LIMIT).out
    assert project.run_the_page(culprit, "refused")[2][0] == "accept"
    assert project.night(NO_LIMIT).code == 0


def test_a_hang_keeps_its_timeout(spaced):
    culprit = spaced.commit(SLOW)
    assert spaced.run("nightly", "--examples", 1, "--no-bench", "--timeout", "1s", only=NO_LIMIT).code == 1
    assert all("1s" in words for words in spaced.run_the_page(culprit))


def test_a_broken_contract_keeps_its_file_and_is_bisected_from_where_it_last_passed(spaced):
    contract = ("--contract", "our pins.json")
    assert spaced.run("fingerprint", "--pin", *contract, only=ROUNDING).code == 0
    spaced.commit(UNROUNDED)
    assert spaced.night(ROUNDING, *contract).code == 1
    good = spaced.commit()
    assert "fixed: F-" in spaced.night(ROUNDING).out  # the replay takes the contract from the finding
    culprit = spaced.commit(UNROUNDED)
    assert spaced.night(ROUNDING, *contract).code == 1
    _, for_the_case, for_the_rounding = spaced.run_the_page(culprit)
    assert good[:12] in for_the_case and "--rounding" in for_the_rounding
