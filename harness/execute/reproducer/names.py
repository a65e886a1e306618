"""Which module-level names a statement binds, and where it uses them."""

import ast
from collections.abc import Iterator

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def bound(node: ast.AST) -> set[str]:
    """In the scope that holds the node."""
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, (ast.Lambda, *_COMPREHENSIONS)):
        return set()
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    caught = {node.name} if isinstance(node, ast.ExceptHandler) and node.name else set()
    return caught.union(*map(bound, ast.iter_child_nodes(node)))


def global_uses(node: ast.AST, local: frozenset[str] = frozenset()) -> Iterator[ast.Name]:
    if isinstance(node, ast.Name) and node.id not in local:
        yield node
    inside: list[ast.AST] = []
    own: set[str] = set()
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        inside = [node.body] if isinstance(node, ast.Lambda) else [*node.body]
        own = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}.union(
            *map(bound, inside)
        )
        own -= {name for each in inside if isinstance(each, ast.Global) for name in each.names}
    elif isinstance(node, _COMPREHENSIONS):
        yield from global_uses(node.generators[0].iter, local)  # evaluated outside
        inside = [*ast.iter_child_nodes(node)]
        own = own.union(*(bound(each.target) for each in node.generators))
    for child in ast.iter_child_nodes(node):
        uses = global_uses(child, local | own if child in inside else local)
        if isinstance(node, ast.ClassDef) and isinstance(child, ast.Assign | ast.AnnAssign):
            uses = (each for each in uses if not isinstance(each.ctx, ast.Store))  # a field
        yield from uses
