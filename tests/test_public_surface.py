"""What programs written against a release rely on. An addition passes; a removal or a change fails.

`public_surface.json` is from fa045d9, 4d6beb9, 08d8d3b and dcaebe3. Add later releases, and change nothing.
"""

import hashlib
import inspect
import json
import os
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path
from typing import get_args, get_type_hints

import hypothesis
import pytest
import torch
import typer
from support import moehunt, write_target
from typer.core import TyperCommand
from typer.main import get_group

from moehunt.harness import cli, testing

ROOT = Path(__file__).parents[1]
RELEASED = json.loads((ROOT / "tests" / "public_surface.json").read_text(encoding="utf-8"))
SIZES = {"tokens": 3, "experts": 4, "top_k": 2, "hidden": 64, "intermediate": 32}
ONE_WORKER = ("--device", "cpu", "--workers", 1)


def assert_kept(released, current):
    """`current` has every key of `released`, with the same value as JSON."""
    assert json.loads(json.dumps({name: current.get(name, "(missing)") for name in released})) == released


def digest(content):
    return hashlib.sha256(content).hexdigest()[:8]


# The command line


def type_name(annotation):
    if type(None) in get_args(annotation):
        return type_name(get_args(annotation)[0])
    return annotation.__name__ + "".join(f"[{each.__name__}]" for each in get_args(annotation))


def parameters_of(name):
    """Each option by its flag and each argument by its position, with what it takes and its default."""
    command = get_group(cli.app) if name == "moehunt" else cli.load_command(name)
    described, position, types = {}, 0, get_type_hints(command.callback)
    for each in command.params:
        facts = {
            "type": type_name(types[each.name]),
            "default": each.default if isinstance(each.default, int | None) else str(each.default),
            "required": each.required,
            "min": each.min,
            "max": each.max,
        }
        summary = " ".join(f"{key}={value}" for key, value in facts.items() if value is not None)
        if each.param_type_name == "argument":
            position += 1
            described[f"argument {position}"] = summary
        else:
            described |= dict.fromkeys([*each.opts, *each.secondary_opts], summary)
    return described


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_command_keeps_its_arguments_flags_and_defaults(name):
    current, released = parameters_of(name), RELEASED["commands"][name]
    assert_kept(released, current)
    assert [each for each in current.keys() - released.keys() if "required=True" in current[each]] == []
    group = get_group(cli.app)
    assert name in ("moehunt", *group.list_commands(typer.Context(group)))


def received_by(command, folder):
    """The values that a command's function would get, given only what its command line requires."""
    required = {"accept": ["F.json", "--reason", "x"], "bisect": ["--good", "v1"]}
    required |= {"check": ["model"], "describe": ["model"]}
    received = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TyperCommand, "invoke", lambda self, context: received.update(context.params) or 0)
        ran = moehunt(folder, command, *required.get(command, []))
    assert ran.code == 0, ran
    return {name: value for name, value in received.items() if value not in (None, (), [])}


def commands_reached_by(setting, folder):
    """The commands whose options change with this line in `[tool.moehunt]`."""
    commands = [name for name in RELEASED["commands"] if name != "moehunt"]
    (folder / "pyproject.toml").write_text("")
    without = {name: received_by(name, folder) for name in commands}
    (folder / "pyproject.toml").write_text(f"[tool.moehunt]\n{setting}")
    return [name for name in commands if received_by(name, folder) != without[name]]


@pytest.mark.parametrize("setting", RELEASED["settings"])
def test_a_setting_reaches_the_same_commands(setting, tmp_path):
    (tmp_path / ".git").mkdir()
    reached = commands_reached_by(setting, tmp_path)
    key = setting.partition(" ")[0]
    had_the_option = [name for name in reached if key == "target" or f"--{key}" in RELEASED["commands"][name]]
    assert had_the_option == RELEASED["settings"][setting]


def table_keys_of(name):
    options = (each for each in cli.load_command(name).params if each.param_type_name == "option")
    return [each.name for each in options if each.name != "target"]


@pytest.mark.parametrize("name", RELEASED["command tables"])
def test_a_commands_table_keeps_its_keys(name):
    assert set(RELEASED["command tables"][name]) <= set(table_keys_of(name))


def test_exit_codes(tmp_path, monkeypatch):
    """0 and 1 are checked with the hunts below, and bisect's 3 in tests/bisect."""
    assert moehunt(tmp_path, "--version").code == 0
    assert moehunt(tmp_path, "hunt", "--no-such-flag").code == 2
    assert moehunt(tmp_path, "hunt", "absent.py:moe").code == 2
    monkeypatch.setattr(TyperCommand, "invoke", lambda self, context: 3)
    assert moehunt(tmp_path, "bisect", "--good", "v1").code == 3

    def interrupted(self, context):
        raise KeyboardInterrupt

    monkeypatch.setattr(TyperCommand, "invoke", interrupted)
    assert moehunt(tmp_path, "hunt").code == 130


def test_adapter_names_and_entry_points(tmp_path, monkeypatch):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "moehunt" in project["scripts"]
    assert "moehunt" in project["entry-points"]["pytest11"]
    assert set(RELEASED["extras"]) <= set(project["optional-dependencies"])
    (package := tmp_path / "theirs-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[moehunt.targets]\ntheirs = theirs:moe\n")
    monkeypatch.syspath_prepend(tmp_path)
    listed = {line.partition(" ")[0] for line in moehunt(tmp_path, "targets").out.splitlines()}
    assert {*RELEASED["adapters"], "theirs"} <= listed


@pytest.mark.parametrize("name", RELEASED["environment variables"])
def test_the_source_still_names_an_environment_variable(name):
    """What each does is tested with its command. Here, renaming it in both places fails."""
    files = (file for package in ("harness", "kernels") for file in (ROOT / package).rglob("*.py"))
    assert any(f'"{name}"' in file.read_text(encoding="utf-8") for file in files)


# Targets


def target_naming(parameters, **supports):
    names = {}
    exec(f"def target({', '.join(parameters)}): ...", names)
    names["target"].supports = supports
    return names["target"]


def arguments_of(call):
    """What a function that names the call's parameters receives: values, and tensors by layout and bytes."""

    def described(value):
        if isinstance(value, torch.Tensor):
            content = digest(value.flatten().contiguous().view(torch.uint8).numpy().tobytes())
            return f"{value.dtype} {list(value.shape)} {content}"
        return "a function" if callable(value) else repr(value)

    target, case = target_naming(call["arguments"]), testing.Case(**SIZES | call["case"])
    return {name: described(value) for name, value in testing.inputs(case, target, device="cpu").items()}


@pytest.mark.parametrize("name", RELEASED["function calls"])
def test_a_function_receives_the_same_arguments(name):
    call = RELEASED["function calls"][name]
    assert arguments_of(call) == call["arguments"]


def test_supports_keeps_its_keys_values_and_claims():
    """`cases` refuses a parameter, a key or a value that it does not know."""
    parameters = RELEASED["loader parameters"]
    for key, values in RELEASED["supports"].items():
        testing.cases(target_naming([*parameters, "tile"] if key == "knobs" else parameters, **{key: values}))
    for wrong in ({"dtyp": "bf16"}, {"dtype": "bf17"}, {"claims": ["fast"]}, {"tokens": {"most": 1}}):
        with pytest.raises(testing.InvalidInput):
            testing.cases(target_naming(parameters, **wrong))


# Python and pytest


def signature_of(name):
    """Each parameter's kind, default and, unless it is keyword-only, position."""
    module, _, path = name.partition(":")
    found = import_module(module)
    for attribute in path.split("."):
        found = getattr(found, attribute)
    if isinstance(found, type) and issubclass(found, Exception | torch.nn.Module):
        return {f"a {base.__name__}": "yes" for base in found.__mro__ if base.__module__ == "builtins"}
    described = {}
    for position, each in enumerate(inspect.signature(found).parameters.values()):
        kind = each.kind.description + ("" if each.kind >= each.VAR_POSITIONAL else f" {position}")
        is_required = each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        default = "" if each.default is each.empty else f" = {each.default!r}"
        described[each.name] = f"{kind}, required" if is_required else kind + default
    return described


@pytest.mark.parametrize("name", RELEASED["python"])
def test_a_public_name_keeps_its_signature(name):
    current, released = signature_of(name), RELEASED["python"][name]
    assert_kept(released, current)
    assert [each for each in current.keys() - released.keys() if current[each].endswith("required")] == []


def test_custom_op_names():
    import_module("moehunt.kernels.moe")
    assert [name for name in RELEASED["custom ops"] if not hasattr(torch.ops.moehunt, name)] == []


def collected_ids(folder):
    write_target(folder)
    saved = (ROOT / "tests" / "stored" / "v1" / "case.json").read_bytes()
    (folder / "F-1.json").write_bytes(saved)
    (folder / "pyproject.toml").write_text('[[tool.moehunt.known]]\nfinding = "F-1.json"\nreason = "kept"')
    (folder / "test_moe.py").write_text(
        "from moehunt.harness.testing import hunt\ntest_moe = hunt('kernel.py:minimal', cases='F-1.json')"
    )
    flags = ["--moehunt-examples=1", "--moehunt-time=1s", "--moehunt-seed=1", "--moehunt-device=cpu"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--collect-only", "-q", "--strict-markers", "-m", "moehunt", *flags],
        cwd=folder,
        env={name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done
    return [line.partition("[")[2].removesuffix("]") for line in done.stdout.splitlines() if "::" in line]


def test_pytest_options_marker_and_ids(tmp_path):
    assert set(RELEASED["pytest ids"]) <= set(collected_ids(tmp_path))


# What a seed gives

LOGGING_TARGET = """
import functools, hashlib, torch, kernel

@functools.wraps(kernel.in_fp32)
def logged(**arguments):
    digest = hashlib.sha256()
    for name, value in sorted(arguments.items()):
        if isinstance(value, torch.Tensor):
            digest.update(value.double().numpy().tobytes())
            value = value.dtype, list(value.shape)
        digest.update(repr((name, value)).encode())
    with open("calls.log", "a") as log:
        print(arguments["hidden_states"].shape[0], *arguments["w2"].shape, digest.hexdigest()[:8], file=log)
    return kernel.in_fp32(**arguments)
"""


def calls_of_a_hunt(folder, seed=1):
    """The sizes and a digest of the arguments of each distinct call, in order."""
    write_target(folder)
    (folder / "logging_target.py").write_text(LOGGING_TARGET)
    ran = moehunt(folder, "hunt", "logging_target.py:logged", "--seed", seed, "--examples", 25, *ONE_WORKER)
    assert ran.code == 0, ran
    return list(dict.fromkeys((folder / "calls.log").read_text().splitlines()))


@pytest.fixture
def recorded_hypothesis():
    """Needs the Hypothesis with which the cases were recorded. `.ci/run` installs it for these tests."""
    if hypothesis.__version__ != RELEASED["hypothesis"]:
        reason = f"a seed's cases were recorded with hypothesis=={RELEASED['hypothesis']}"
        (pytest.fail if os.environ.get("MOEHUNT_REQUIRE_RECORDED_HYPOTHESIS") else pytest.skip)(reason)


@pytest.mark.usefixtures("recorded_hypothesis")
def test_a_seed_draws_the_same_cases(tmp_path):
    """Only calls that depend on the seed were recorded. Those of the shipped cases come between them."""
    released = RELEASED["calls of seed 1"]
    assert [call for call in calls_of_a_hunt(tmp_path) if call in released] == released


def finding_ids(folder, bug):
    function, edit, only = bug["function"], bug["edit"], bug["only"]
    write_target(folder, edit)
    ran = moehunt(folder, "hunt", f"kernel.py:{function}", "--seed", 1, "--examples", 12, *only, *ONE_WORKER)
    assert ran.code == 1, ran
    files = {path.name for path in folder.glob(".moehunt/runs/*/*")}
    assert {"run.json", "report.html", "junit.xml", "findings"} <= files
    return sorted(path.stem for path in folder.glob(".moehunt/runs/*/findings/*.json"))


@pytest.mark.parametrize("name", RELEASED["findings of seed 1"])
def test_a_bug_keeps_its_finding_id(name, tmp_path, no_production_sizes):
    """An id comes from the shrunk case. These bugs shrink to the same one, whichever cases were drawn."""
    bug = RELEASED["findings of seed 1"][name]
    assert finding_ids(tmp_path, bug) == bug["ids"]
