"""`[tool.moehunt]`: what the commands get from it, and the errors for a wrong one."""

import os
import random
import re
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from msgspec.structs import replace
from support import SMALL
from typer import BadParameter
from typer.core import TyperCommand

from moehunt.cases.checkpoints.write import write_checkpoint
from moehunt.cases.errors import InvalidInput
from moehunt.cases.search.space import Space
from moehunt.cases.tensors.generate import generate
from moehunt.harness import cli
from moehunt.harness.config.editing import add_known
from moehunt.harness.config.options import parse_only
from moehunt.harness.config.table import find_settings, hunt_only, parse_settings
from moehunt.harness.hunt.baseline import Baseline, own_file
from moehunt.reports.records.findings import load_case
from moehunt.reports.records.known import KnownFinding

SAMPLE = (Path(__file__).parent / "v1.toml").read_text(encoding="utf-8")
FILE, FINDING = Path("../pyproject.toml"), Path("../F-ae08.json")
TARGET = "../noyaux é/kernel.py:my_moe"


@pytest.fixture(autouse=True)
def _in_a_subfolder_of_a_project(tmp_path, monkeypatch):
    for name in ("noyaux é", "sub", ".git"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "sub")
    Path(TARGET.partition(":")[0]).touch()
    shutil.copy(Path(__file__).parents[1] / "stored" / "v1" / "case.json", FINDING)
    FILE.write_text(SAMPLE, encoding="utf-8")


@pytest.fixture
def received(monkeypatch):
    """What a command's function gets from a command line, without running it."""
    monkeypatch.setattr(TyperCommand, "invoke", lambda command, context: context.params)

    def plain(value):
        return [*map(plain, value)] if isinstance(value, list | tuple) else str(value)

    return lambda *words: {
        name: plain(value) for name, value in cli.run(list(words)).items() if value not in (None, (), [])
    }


def test_the_released_sample_gives_a_hunt_its_options(received):
    assert received("hunt").items() >= {
        "target": TARGET,
        "python": "../.venv/bin/python",
        "contract": "../noyaux é/contract.json",
        "cases": ["../saved cases"],
        "only": ["dtype=bf16", "dtype=fp32", "hidden=64", "renormalize=True"],
        "device": "cpu",
        "workers": "2",
        "timeout": "1m",
        "examples": "200",
        "time": "90",
        "seed": "7",
    }.items()  # fmt: skip
    Path("../.venv").mkdir()
    for written, meant in {".venv": "../.venv", "python3.12": "python3.12"}.items():
        FILE.write_text(f'tool.moehunt.python = "{written}"')
        assert received("check", "x")["python"] == meant


def test_a_commands_table_applies_to_that_command_alone(received):
    bench, nightly, faults = received("bench"), received("nightly"), received("faults")
    assert (bench["targets"], bench["shape"]) == ([TARGET], ["mixtral", "../model/config.json"])
    assert (bench["tokens"], bench["profile"], bench.get("timeout")) == (["1", "16"], "False", None)
    assert (nightly["time"], nightly["runs"], nightly.get("examples")) == ("1h", "../history", None)
    assert (faults["examples"], faults.get("python")) == ("500", None)


def test_the_command_line_wins(received):
    hunt = received("hunt", "--time", "1h", "--only", "tokens=1", "--seed", "0")
    assert (hunt["time"], hunt["only"], hunt["seed"], hunt.get("examples")) == ("1h", ["tokens=1"], "0", None)
    assert received("bench", "vllm")["targets"] == ["vllm"]
    assert "only" not in received("bisect", "--good", "v1", "--bench")


def test_settings_of_the_target_apply_to_no_other_target(received):
    assert "contract" in received("hunt", str(Path(TARGET).resolve()))
    other = received("hunt", "torch")
    assert other["workers"] == "2" and not {"contract", "cases", "only", "python"} & other.keys()
    assert [each.reason for each in Baseline.of(TARGET).known] == ["kept for speed"]
    assert Baseline.of("vllm").known[-1].case.swiglu_limit == 0.5 and len(Baseline.of("vllm").known) > 1
    assert not {"F-ae08", "F-715d"} & {each.id for each in Baseline.of("triton").known}
    assert own_file("vllm", "known") == Path("../vllm.known.json")


def test_a_setting_may_stand_for_a_required_option(received):
    FILE.write_text('[tool.moehunt.bisect]\ngood = "v1"')
    assert received("bisect")["good"] == "v1"


def test_every_command_has_a_table_and_the_plugin_knows_the_keys_of_the_hunts():
    FILE.write_text("".join(f"[tool.moehunt.{name}]\n" for name in cli.COMMANDS))
    assert find_settings(Path.cwd(), cli.option_types).commands.keys() == cli.COMMANDS.keys()
    assert hunt_only("hunt").keys() == cli.option_types("hunt").keys()
    FILE.write_text("[tool.moehunt.hunt]\nexmaples = 3")
    with pytest.raises(InvalidInput, match="did you mean 'examples'"):
        find_settings(Path.cwd())


def test_a_wrong_value_is_blamed_on_where_it_was_written(received):
    FILE.write_text("[tool.moehunt.bench]\ntp = 0")
    for words, place in ((), "tp in [tool.moehunt.bench] of ../pyproject.toml"), (("--tp", "-1"), "'--tp'"):
        with pytest.raises(BadParameter) as raised:
            received("bench", *words)
        assert place in raised.value.format_message()


def reordered(text):
    tables = [block.splitlines() for block in text.split("\n\n")[1:]]
    return "\n\n".join("\n".join([name, *lines[::-1]]) for name, *lines in (*tables[2::-1], *tables[3:]))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        reordered,
        lambda text: text.replace('"bf16"', '"bfloat16"'),
        lambda text: text.replace('"bf16"', '"torch.bfloat16"'),
    ],
)
def test_line_endings_order_and_dtype_spellings_change_nothing(saved):
    def meaning():
        settings = find_settings(Path.cwd(), cli.option_types)
        only = parse_only(settings.options["only"][:3], [Space({})])
        return settings.options | {"only": only}, settings.commands, settings.known

    expected = meaning()
    FILE.write_bytes(saved(SAMPLE).encode())
    assert meaning() == expected


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("examples =", "exmaples =", "[tool.moehunt]: unknown key 'exmaples'; did you mean 'examples'?"),
        ("moehunt.bench", "moehunt.bnech", "did you mean 'bench'?"),
        ("profile", "profil", "[tool.moehunt.bench]: unknown key 'profil'; did you mean 'profile'?"),
        ("workers = 2", 'workers = "2"', "workers must be a whole number from 1 to 256, not '2'"),
        ("workers = 2", "workers = true", "workers must be a whole number from 1 to 256, not True"),
        ("workers = 2", "workers = 0", "workers must be a whole number from 1 to 256, not 0"),
        ('"1m"', '"soon"', "timeout 'soon' is no duration"),
        ('"cpu"', '"gpu"', "use cpu, cuda or cuda:N"),
        (
            '"saved cases"',
            '"saved\\tests"',
            "cases must be a path in quotes that is not empty and has no control",
        ),
        ("hidden = 64", "hidden = { max = 64 }", "hidden must have a value or a list of values"),
        ('reason = "kept for speed"', "", "entry 1 of [[tool.moehunt.known]]: it needs a reason"),
        ("finding =", "findng =", "did you mean 'finding'?"),
        ("F-ae08.json", "gone.json", "gone.json"),
        ("swiglu_limit = 0.5", "swiglu_limt = 0.5", "did you mean 'swiglu_limit'?"),
        ('"F-715d"', '"../F"', "cannot name a file"),
        ("top_k = 1", "top_k = 2", "top_k is at most experts"),
        ("seed = 7", "seed = ", "is not valid TOML: Invalid value (at line 16"),
    ],
)
def test_a_wrong_setting_is_named(old, new, words):
    FILE.write_text(SAMPLE.replace(old, new), encoding="utf-8")
    with pytest.raises(InvalidInput, match=r"^\.\./pyproject\.toml") as raised:
        cli.run(["hunt"])
    assert words in str(raised.value)


def test_any_value_in_any_place_is_read_or_refused():
    values = [
        "-1",
        "1e400",
        "nan",
        "true",
        '""',
        '"~x/:"',
        '"\\u0000"',
        "[]",
        "[[1]]",
        "{}",
        "{a=[]}",
        "07:32:00",
    ]
    places = [at + 2 for at in range(len(SAMPLE)) if SAMPLE.startswith("= ", at)]
    draw, refused = random.Random(0), 0
    for _ in range(60):
        head, tail = SAMPLE[: (at := draw.choice(places))], SAMPLE[at:]
        is_inner = "{" in head.rpartition("\n")[2]
        rest = re.sub(r"^(\[.*?\]|[^,}]*)" if is_inner else "^.*", "", tail, count=1)
        refused += 1
        with suppress(InvalidInput):
            parse_settings((head + draw.choice(values) + rest).encode(), FILE, cli.option_types)
            refused -= 1
    assert 0 < refused < 60


@pytest.mark.parametrize(
    "content", [b"not even TOML", b'[tool.uv]\n<<<<<<< HEAD\ndependencies = ["moehunt"]', b"# \xe9 moehunt"]
)
def test_a_pyproject_without_the_table_is_passed_over(content):
    Path("pyproject.toml").write_bytes(content)
    assert find_settings(Path.cwd()).file == FILE
    Path(".git").mkdir()
    assert find_settings(Path.cwd()).file is None


@pytest.mark.parametrize(
    "text",
    ['[ tool . "moehunt" ]\nseed = 5', "[tool]\na = 1\nmoehunt.seed = 5", "tool = {moehunt = {seed = 5}}"],
)
def test_the_table_is_found_however_it_is_spelt_and_a_broken_one_is_an_error(text):
    FILE.write_text(text)
    assert find_settings(Path.cwd()).options == {"seed": 5}
    FILE.write_text(text + "\n<<<<<<< HEAD")
    with pytest.raises(InvalidInput, match="not valid TOML"):
        find_settings(Path.cwd())


def test_another_users_settings_in_a_shared_folder_choose_no_target(received, monkeypatch):
    FILE.parent.chmod(0o1777)
    assert received("hunt")["target"] == TARGET
    monkeypatch.setattr(os, "getuid", lambda: FILE.stat().st_uid + 1)
    assert received("hunt")["target"] == "triton"
    FILE.parent.chmod(0o777)  # a checkout that a container mounts
    assert received("hunt")["target"] == TARGET


@pytest.mark.parametrize("words", [["hunt"], ["nightly"], ["bench"], ["bisect", "--good", "v1"]])
def test_the_python_setting_applies_to_every_command_that_runs_its_target(received, capsys, words):
    assert received(*words)["python"] == "../.venv/bin/python"
    assert "python" not in received(*words, "torch")
    assert capsys.readouterr().err == ""


def test_check_reads_the_settings_contract():
    Path("../noyaux é/contract.json").write_text("{")
    checkpoint = Path("model")
    checkpoint.mkdir()
    case = SMALL.replace(family="qwen3_moe", routing="router")
    write_checkpoint(case, generate(case, "cpu").layer, checkpoint)
    with pytest.raises(InvalidInput, match=r"contract\.json"):
        cli.run(["check", "model"])


def test_accept_starts_no_table_that_would_hide_the_settings():
    with pytest.raises(InvalidInput, match=r"use --known \.\./pyproject\.toml"):
        cli.run(["accept", str(FINDING), "--reason", "x", "--known", "pyproject.toml"])
    assert find_settings(Path.cwd()).file == FILE


def test_accept_writes_earlier_cases_and_knobs():
    case = SMALL.replace(knobs={"block m": 16})
    finding = KnownFinding(
        id="F-1", reason="x", case=case, after=(SMALL, case), failure=load_case(FINDING).failure
    )
    for each in (finding, replace(finding, id="F-2")):
        add_known(FILE, each, TARGET)
    assert Baseline.of(TARGET).known[-2:] == (finding, replace(finding, id="F-2"))


def test_accept_adds_to_the_file_and_keeps_every_byte():
    before = ("\ufeff" + SAMPLE.rstrip().replace("\n", "\r\n")).encode()
    FILE.write_bytes(before)
    FILE.chmod(0o640)
    finding, reason = shutil.copy(FINDING, "F-new.json"), 'à "quoted"\\ reason\nin \x1b[1mtwo\x7f lines'
    for target in (TARGET, "../noyaux é/kernel.py:other"):
        assert cli.run(["accept", finding, "--reason", reason, "--target", target]) == 0
        added, saved = Baseline.of(target).known[-1], load_case(FINDING)
        assert (added.id, added.reason, added.case) == ("F-new", reason, saved.case)
        assert (added.failure.summary, added.failure.rounds) == (saved.failure.summary, saved.failure.rounds)
    after = FILE.read_bytes()
    assert after.startswith(before) and after.count(b"\n") == after.count(b"\r\n")
    assert FILE.stat().st_mode & 0o777 == 0o640
    with pytest.raises(InvalidInput, match="already a known finding"):
        cli.run(["accept", finding, "--reason", "again"])
    FILE.write_text(inline := "[tool.moehunt]\nknown = []\n")
    with pytest.raises(InvalidInput, match="cannot add to"):
        cli.run(["accept", finding, "--reason", "x", "--known", str(FILE)])
    assert FILE.read_text() == inline
