"""A call of the target as source: how its function is imported, its inputs, and a loader's checkpoint."""

import inspect
import re
import sys
from operator import attrgetter
from pathlib import Path
from textwrap import indent

from torch import Tensor

from moehunt.harness import adapters
from moehunt.harness.execute.ranks.target import GroupTarget, split_of
from moehunt.harness.execute.reproducer.literals import Expression, Literals, source_literal, table
from moehunt.harness.judge.op import Op
from moehunt.harness.targets.autograd import explicit_gradients, with_gradients
from moehunt.harness.targets.resolve import IMPORTED
from moehunt.harness.targets.target import (
    PADDED_INPUTS,
    Arguments,
    BuilderTarget,
    Callee,
    LoaderTarget,
    Target,
)

_GIVEN = ("topk_weights", "topk_ids")
_ADAPTERS = "moehunt_adapters"  # what the copy of the adapters' package is called in a script
_GROUP = {"process_group": Expression("dist.group.WORLD")}


def import_source(name: str, functions: dict[str, tuple[int, Target]]) -> str:
    """Statements that bind each key of `functions` to that function of the target `name`."""
    module, attribute, root = IMPORTED[name]
    inner = {key: inspect.unwrap(target.function) for key, (_, target) in functions.items()}
    if all(getattr(each, "__module__", "").startswith("moehunt.kernels") for each in inner.values()):
        return "\n".join(
            f"from moehunt.kernels.moe import {each.__name__} as {key}" for key, each in inner.items()
        )
    module_name, file = module.__name__, Path(str(module.__file__))
    if module_name.startswith(adapters.__name__):
        module_name = module_name.replace(adapters.__name__, _ADAPTERS)
        lines = [f"sys.path.insert(0, str(written({_adapter_files(file.parent)})))"]
    else:
        lines = [f"sys.path.insert(0, {str(root)!r})"] if root else []
    if module_name.startswith("moehunt_target_"):  # its file's own name is taken by another module
        lines += [
            f"spec = util.spec_from_file_location({module_name!r}, {str(file)!r})",
            "spec.loader.exec_module(sys.modules.setdefault(spec.name, util.module_from_spec(spec)))",
        ]
    is_tuple = isinstance(attrgetter(attribute)(sys.modules[module.__name__]), tuple | list)
    for key, (index, _) in functions.items():
        lines.append(f"{key} = import_module({module_name!r}).{attribute}{f'[{index}]' if is_tuple else ''}")
    return "\n".join(lines)


def _adapter_files(folder: Path) -> str:
    """The adapter's folder, the helpers beside it and the adapters that it builds on, as a dict.

    They import nothing else from moehunt.
    """
    folders, entries = [folder], []
    for each in folders:  # it grows
        text = "".join(file.read_text(encoding="utf-8") for file in each.glob("*.py"))
        named = {folder.parent / name for name in re.findall(rf"{re.escape(adapters.__name__)}\.(\w+)", text)}
        folders += [other for other in named if other.is_dir() and other not in folders]
    for file in sorted(file for each in (folder.parent, *folders) for file in each.glob("*.py")):
        source = file.read_text(encoding="utf-8").replace(adapters.__name__, _ADAPTERS)
        entries.append(f'"{_ADAPTERS}/{file.relative_to(folder.parent)}": {source_literal(source)},\n')
    return "{\n" + "".join(entries) + "}"


def call_source(
    target: Target, op: Op, literals: Literals, function: str, suffix: str = "", *, ranks: bool = True
) -> str:
    """Defines `inputs()` and, if asked, `ranks()`, with the suffix on both names."""
    case, arguments = op.case, op.call_arguments()
    is_custom = case.routing == "custom"
    inputs = {name: value for name, value in arguments.items() if value is not None}
    target = target.local if isinstance(target, GroupTarget) else target
    body, callee = "", target.callee
    if isinstance(target, LoaderTarget):
        body = _loading(target, op, literals, function, suffix) if ranks else ""
    else:
        if isinstance(target, BuilderTarget) and op.training and not target.signature.takes_grad_output:
            every = arguments | op.fixed_arguments(callee.names) | _group_of(op)
            weights = target.named(case, every, callee)
            body, inputs = _building_anew(callee, function), weights | inputs
            function, callee = "layer(given)", target.layer_callee
        elif isinstance(target, BuilderTarget):
            body = _building(target, op, literals, function, suffix) if ranks else ""
            function, callee = "layer", target.layer_callee
        named = target.named(case, arguments | op.fixed_arguments(callee.names) | _group_of(op), callee)
        inputs = named | inputs
        given = "with_routing_function(given)" if is_custom else "given"
        keywords = {name: "None" if is_custom and name in _GIVEN else f'{given}["{name}"]' for name in named}
        body += f"return [{_on_tensors(target, op, f'lambda given: {_called(callee, function, keywords)}')}]"
    lines = []
    for name, value in inputs.items():
        literal = literals.of(name + suffix, value)
        is_padded = case.row_padding and name in PADDED_INPUTS and isinstance(value, Tensor)
        lines.append(f"{name}=padded({literal}, {case.row_padding})," if is_padded else f"{name}={literal},")
    source = table(f"inputs{suffix}", lines)
    return source if not ranks else source + f"\n\n\ndef ranks{suffix}():\n{indent(body, '    ')}"


def _group_of(op: Op) -> Arguments:
    return _GROUP if op.case.rank_tokens else {}


def own_part(op: Op, arguments: str) -> str:
    """From the source of a whole layer's `arguments`, that of what this process gets."""
    return (
        f"{split_of(op.case)}.arguments_of(dist.get_rank(), {arguments})"
        if op.case.rank_tokens
        else arguments
    )


def own_calls(op: Op, ranks: str) -> str:
    """From the name of a function that `call_source` has defined, the source of this process's calls."""
    if op.case.two_layers:
        return f"[between_layers(*{ranks}(), *{ranks}(), {op.case.experts})]"
    return f"{ranks}()"


def _on_tensors(target: Target, op: Op, call: str) -> str:
    arrays, overwritten = target.signature.arrays, target.signature.overwrites
    call = f'on_arrays({call}, "{arrays}")' if arrays else call
    call = f'in_place({call}, "{overwritten}")' if overwritten else call
    wrapper = explicit_gradients if target.signature.takes_grad_output else with_gradients
    return f"{wrapper.__name__}({call}, {op.training})" if op.training else call


def _building_anew(callee: Callee, function: str) -> str:
    """Defines `layer(given)`, for a builder whose weights are trained."""
    build = _called(callee, function, {name: f'weights["{name}"]' for name in callee.names})
    weights = f"{{name: given[name] for name in {callee.names}}}"
    return f"def layer(given):\n{indent(f'return trainable(lambda weights: {build}, {weights})', '    ')}\n\n"


def _building(target: BuilderTarget, op: Op, literals: Literals, function: str, suffix: str) -> str:
    named = target.named(op.case, target.build_arguments(op) | _group_of(op), target.callee)
    entries = "".join(
        f"{name}={literals.of(f'built{suffix}.{name}', value)},\n" for name, value in named.items()
    )
    weights = own_part(op, f"dict(\n{indent(entries, '    ')})")
    if target.signature.arrays:
        weights = f'as_arrays({weights}, "{target.signature.arrays}")'
    keywords = {name: f'weights["{name}"]' for name in named}
    return f"weights = {weights}\nlayer = {_called(target.callee, function, keywords)}\n"


def _called(callee: Callee, function: str, keywords: dict[str, str]) -> str:
    """The call, from the source of each argument."""
    spelled = dict(keywords)
    passed = [spelled.pop(each.name, repr(each.default)) for each in callee.positional]
    passed += [f"{name}={source}" for name, source in spelled.items()]
    return f"{function}(\n" + "".join(f"    {each},\n" for each in passed) + ")"


def _loading(target: LoaderTarget, op: Op, literals: Literals, function: str, suffix: str) -> str:
    def loaded(arguments: Arguments) -> str:
        spelled = {name: literals.of(name, value) for name, value in target.named(op.case, arguments).items()}
        spelled |= {"checkpoint": "folder"} | ({"device": "DEVICE"} if "device" in spelled else {})
        return _called(target.callee, function, spelled)

    with op.checkpoint() as checkpoint:
        folder = f"Path({str(checkpoint.folder.resolve())!r})"
        if checkpoint.temporary:
            files = sorted(checkpoint.folder.iterdir())
            entries = (
                f'    "{path.name}": {literals.of_file(path.name + suffix, path)},\n' for path in files
            )
            folder = f"written({{\n{''.join(entries)}}})"
        adapt = ", with_routing_function" if op.case.routing == "custom" else ""
        shards = list(target.load_arguments(op, checkpoint))
        if op.case.rank_tokens:
            shards = [shards[0] | _GROUP | {"ep_rank": Expression("dist.get_rank()")}]
        layers = "".join(
            _on_tensors(target, op, f"of_layer({loaded(each)}{adapt})") + ",\n" for each in shards
        )
    return f"folder = {folder}\nreturn [\n{indent(layers, '    ')}]"
