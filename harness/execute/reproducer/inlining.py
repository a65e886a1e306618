"""A module that imports from moehunt, as one file that does not: what it needs is copied in.

Sources are read and never run, so this works where the libraries that they import are missing.
"""

import ast
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from moehunt.harness.execute.reproducer.names import bound, global_uses
from moehunt.harness.jobs import InternalError

Symbol = tuple[str, str]  # a module and one of its names
_MAIN = "__main__"
_ROOT = Path(__file__).parents[3]
_DECLARATION = re.compile(r"\w+\.supports\b|supporting\(")  # it steers a hunt, and a call needs none of it
_LINTING = re.compile(r"  # (type: ignore|noqa).*")


def is_copied(module: str) -> bool:
    """The kernels are a library like any other, and may be the one at fault."""
    return module.startswith("moehunt.") and not module.startswith("moehunt.kernels")


@dataclass(frozen=True)
class _Import:
    module: str
    name: str | None  # None: the module itself
    alias: str | None

    @property
    def key(self) -> Symbol:
        whole = self.name or self.alias
        return (self.module, self.name or "") if whole else (self.module.partition(".")[0], "")


class _Module:
    def __init__(self, source: str) -> None:
        self.lines = source.split("\n")
        self.body = [each for each in ast.parse(source).body if not _is_idle(each)]
        self.imports: dict[str, list[_Import]] = {}
        for statement in self.body:
            for name, each in _imports(statement):
                self.imports.setdefault(name, []).append(each)

    def comment_above(self, statement: ast.stmt) -> list[str]:
        end = start = _first_line(statement) - 1
        while start and self.lines[start - 1].startswith("#"):
            start -= 1
        return self.lines[start:end]


def inlined(source: str, stand_ins: Mapping[Symbol, Symbol] | None = None) -> str:
    """`source` keeps all that it defines. A comment above one of its imports heads what that brings.

    It must itself import the stand-ins, before what uses them.
    """
    return _Inliner(source, stand_ins or {}).text()


class _Inliner:
    def __init__(self, source: str, stand_ins: Mapping[Symbol, Symbol]) -> None:
        self._stand_ins = stand_ins
        self._modules = {_MAIN: _Module(source)}
        self._kept: set[ast.stmt] = set()
        self._imported: set[tuple[str, _Import]] = set()
        self._names: dict[Symbol, str] = {}
        for statement in self._modules[_MAIN].body:
            if not _imports(statement):
                self._keep(_MAIN, statement)

    def _module(self, name: str) -> _Module:
        if name not in self._modules:
            path = _ROOT.joinpath(*name.split(".")[1:])
            path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
            self._modules[name] = _Module(path.read_text(encoding="utf-8"))
            for statement in self._modules[name].body:
                if _is_effect(statement):
                    self._keep(name, statement)
        return self._modules[name]

    def _keep(self, module: str, statement: ast.stmt) -> None:
        if statement in self._kept:
            return
        self._kept.add(statement)
        if any(is_copied(each.module) for node in ast.walk(statement) for _, each in _imports(node)):
            raise InternalError(f"{module} imports from moehunt below its top level, so it cannot be copied")
        for use in _uses(statement):
            self._need((module, use.id))

    def _need(self, symbol: Symbol) -> None:
        place, name = self._stand_ins.get(symbol, symbol)
        module = self._module(place)
        for each in module.imports.get(name, ()):
            self._imported.add((place, each))
            if is_copied(each.module):
                if each.name not in set().union(*map(bound, self._module(each.module).body)):
                    raise InternalError(f"{place} imports the module {name} whole, so it cannot be copied")
                self._need((each.module, str(each.name)))
        for statement in module.body:
            if name in bound(statement) and not _imports(statement):
                self._keep(place, statement)

    def _name(self, symbol: Symbol) -> str:
        """In the one file. Of two things with one name, the later gets a number."""
        symbol = place, name = self._stand_ins.get(symbol, symbol)
        module = self._modules[place]
        if name in module.imports:
            origin = module.imports[name][0]
            if is_copied(origin.module):
                return self._name((origin.module, str(origin.name)))
            symbol = origin.key
        elif not any(name in bound(statement) for statement in module.body):
            return name  # a builtin
        if symbol not in self._names:
            spellings = (name if number == 1 else f"{name}_{number}" for number in count(1))
            self._names[symbol] = next(each for each in spellings if each not in self._names.values())
        return self._names[symbol]

    def _in_order(self, place: str, seen: set[str]) -> Iterator[tuple[str, ast.stmt]]:
        """As Python would run them."""
        seen.add(place)
        for statement in self._modules[place].body:
            yield place, statement
            for _, each in _imports(statement):
                if each.module in self._modules and each.module not in seen:
                    yield from self._in_order(each.module, seen)

    def text(self) -> str:
        """Imports rise as far as they can: the standard library's to the top, others to the last effect."""
        standard: dict[str, list[str]] = {}
        blocks: list[str | dict[str, list[str]]] = [standard]
        others, made = standard, set()
        for place, statement in self._in_order(_MAIN, set()):
            for name, each in _imports(statement):
                if (place, each) in self._imported and not is_copied(each.module):
                    start, item = _spelt(each, self._name((place, name)))
                    is_standard = each.module.partition(".")[0] in sys.stdlib_module_names
                    if (start, item) not in made:
                        (standard if is_standard else others).setdefault(start, []).append(item)
                    made.add((start, item))
            if statement in self._kept:
                blocks.append(self._copy(place, statement))
                if _is_effect(statement):
                    blocks.append(others := {})
            elif place == _MAIN:
                blocks.append("\n".join(self._modules[place].comment_above(statement)))
        texts = (each if isinstance(each, str) else _import_lines(each) for each in blocks)
        return _spaced(list(filter(None, texts)))

    def _copy(self, place: str, statement: ast.stmt) -> str:
        module = self._modules[place]
        first, last = _first_line(statement), statement.end_lineno or statement.lineno
        lines = {number: module.lines[number - 1].encode() for number in range(first, last + 1)}
        for use in sorted(set(_uses(statement)), key=lambda use: -use.col_offset):
            line, name = lines[use.lineno], self._name((place, use.id)).encode()
            if name != use.id.encode():
                lines[use.lineno] = line[: use.col_offset] + name + line[use.end_col_offset :]
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            name = self._name((place, statement.name)).encode()
            lines[statement.lineno] = re.sub(rb"(?<= )\w+", name, lines[statement.lineno], count=1)
        comment = module.comment_above(statement)
        for each in _declarations(statement):
            comment = []
            for number in range(each.lineno, (each.end_lineno or 0) + 1):
                del lines[number]
        return _LINTING.sub("", "\n".join([*comment, *(line.decode() for line in lines.values())]))


def _imports(node: ast.AST) -> list[tuple[str, _Import]]:
    """With the name that each binds."""
    if isinstance(node, ast.Import):
        return [(min(bound(each)), _Import(each.name, None, each.asname)) for each in node.names]
    if isinstance(node, ast.ImportFrom):
        return [(min(bound(each)), _Import(str(node.module), each.name, each.asname)) for each in node.names]
    return []


def _is_idle(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign):
        return bool(_DECLARATION.match(ast.unparse(statement.targets[0])))
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _is_effect(statement: ast.stmt) -> bool:
    return not bound(statement)


def _declarations(statement: ast.stmt) -> list[ast.expr]:
    return [
        each for each in getattr(statement, "decorator_list", ()) if _DECLARATION.match(ast.unparse(each))
    ]


def _uses(statement: ast.stmt) -> list[ast.Name]:
    dropped = {node for each in _declarations(statement) for node in ast.walk(each)}
    return [use for use in global_uses(statement) if use not in dropped]


def _first_line(statement: ast.stmt) -> int:
    return min([statement.lineno, *(each.lineno for each in getattr(statement, "decorator_list", ()))])


def _spelt(each: _Import, name: str) -> tuple[str, str]:
    """How its line starts, and its item on that line."""
    if each.name is None:
        return "import", each.module + f" as {name}" * (name != each.module.partition(".")[0])
    return f"from {each.module} import", each.name + f" as {name}" * (name != each.name)


def _import_lines(imports: dict[str, list[str]]) -> str:
    lines = [f"import {item}" for item in sorted(imports.get("import", ()))]
    froms = sorted((start, sorted(items)) for start, items in imports.items() if start != "import")
    return "\n".join(lines + [f"{start} {', '.join(items)}" for start, items in froms])


def _spaced(blocks: list[str]) -> str:
    def is_short(block: str) -> bool:
        return "\n" not in block and not block.startswith(("#", "import ", "from "))

    gaps = (
        "\n" if is_short(a) and is_short(b) else "\n\n\n"
        for a, b in zip(blocks, [*blocks[1:], ""], strict=True)
    )
    return "".join(block + gap for block, gap in zip(blocks, gaps, strict=True)).rstrip() + "\n"
