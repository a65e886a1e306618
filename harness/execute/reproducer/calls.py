"""A call of the target as source: how the function is reached, its inputs, and a loader's checkpoint."""

import inspect
import sys
import tempfile
from operator import attrgetter
from pathlib import Path
from textwrap import indent

from moehunt.cases.case import Case
from moehunt.cases.checkpoints.write import LAYER, write_checkpoint
from moehunt.cases.tensors.problem import Problem
from moehunt.harness.execute.reproducer.inlining import is_copied
from moehunt.harness.execute.reproducer.literals import Literals, table
from moehunt.harness.targets.arguments import Arguments, call_arguments, layer_arguments
from moehunt.harness.targets.entry import Entry, loader_arguments
from moehunt.harness.targets.resolve import split_name

_PADDED = ("hidden_states", "router_logits")
_GIVEN = ("topk_weights", "topk_ids")


def reaching(target: str, index: int, entry: Entry, name: str) -> str:
    """Statements that bind `name` to the target's function number `index`."""
    place, attribute = split_name(target)
    if is_copied(place):
        function = inspect.unwrap(entry.function)
        if getattr(function, "__module__", "").startswith("moehunt.kernels"):
            return f"from moehunt.kernels.moe import {function.__name__} as {name}"
        members = vars(sys.modules[place])
        if own := next((each for each, value in members.items() if value is entry.function), None):
            return f"from {place} import {own} as {name}"
        return f"from {place} import {attribute}\n{name} = {attribute}[{index}]"
    folder, module = Path.cwd(), place
    if place.endswith(".py"):
        path = Path(place).resolve()
        folder = path.parent
        module = next(
            key
            for key, each in sys.modules.items()
            if inspect.getattr_static(each, "__file__", None) == str(path)
        )
        for _ in range(module.count(".")):
            folder = folder.parent
    lines = [f"sys.path.insert(0, {str(folder)!r})"]
    if (
        place.endswith(".py") and not module.endswith(f".{path.stem}") and module != path.stem
    ):  # its name is taken
        lines += [
            f'spec = util.spec_from_file_location("{module}", {str(path)!r})',
            "spec.loader.exec_module(sys.modules.setdefault(spec.name, util.module_from_spec(spec)))",
        ]
    is_listed = isinstance(attrgetter(attribute)(sys.modules[module]), tuple | list)
    return "\n".join([*lines, f"{name} = import_module({module!r}).{attribute}" + f"[{index}]" * is_listed])


def call_source(
    entry: Entry,
    case: Case,
    problem: Problem,
    real: tuple[Path, int] | None,
    literals: Literals,
    function: str,
    suffix: str = "",
) -> str:
    """Defines `inputs()` and `ranks()`, with the suffix on both names."""
    arguments, custom = call_arguments(case, problem), case.routing == "custom"
    if entry.signature.is_loader:
        inputs = {name: value for name, value in arguments.items() if value is not None}
        body = _loading(entry, case, problem, real, literals, function, suffix)
    else:
        named = entry.named(case, arguments | layer_arguments(case, problem, entry.signature.parameters))
        inputs = named | {name: arguments[name] for name in _GIVEN if custom}
        passed = "with_routing_function(arguments)" if custom else "arguments"
        unused = [f"{name}=None" for name in _GIVEN if custom and name in named]
        body = f"return [lambda arguments: {_called(entry, function, ', '.join([f'**{passed}', *unused]))}]"
    lines = []
    for name, value in inputs.items():
        literal = literals.of(name + suffix, value)
        is_padded = case.row_padding and name in _PADDED and value is not None
        lines.append(f"{name}=padded({literal}, {case.row_padding})," if is_padded else f"{name}={literal},")
    return table(f"inputs{suffix}", lines) + f"\n\n\ndef ranks{suffix}():\n{indent(body, '    ')}"


def _called(entry: Entry, function: str, keywords: str) -> str:
    if not entry.positional:
        return f"{function}({keywords})"
    taken = [each.name for each in entry.positional if each.name in entry.signature.parameters]
    passed = (each.name if each.name in taken else repr(each.default) for each in entry.positional)
    return f"(lambda {', '.join(taken)}, **rest: {function}({', '.join(passed)}, **rest))({keywords})"


def _loading(
    entry: Entry,
    case: Case,
    problem: Problem,
    real: tuple[Path, int] | None,
    literals: Literals,
    function: str,
    suffix: str,
) -> str:
    if real:
        folder = f"Path({str(real[0].resolve())!r})"
    else:
        with tempfile.TemporaryDirectory(prefix="moehunt-") as scratch:
            write_checkpoint(case, problem.layer, Path(scratch))
            files = (
                f'    "{path.name}": {literals.of_file(path.name + suffix, path)},\n'
                for path in sorted(Path(scratch).iterdir())
            )
            folder = f"written({{\n{''.join(files)}}})"

    def loaded(arguments: Arguments) -> str:
        spelt = {name: literals.of(name, value) for name, value in entry.named(case, arguments).items()}
        spelt |= {"checkpoint": "folder"} | ({"device": "DEVICE"} if "device" in spelt else {})
        return _called(entry, function, ", ".join(f"{name}={value}" for name, value in spelt.items()))

    layers = "".join(
        f"    of_layer({loaded(each)}{', with_routing_function' * (case.routing == 'custom')}),\n"
        for each in loader_arguments(case, problem, Path(), real[1] if real else LAYER)
    )
    return f"folder = {folder}\nreturn [\n{layers}]"
