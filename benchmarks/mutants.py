"""Small wrong edits of the statements that a rewrite has changed."""

import ast
import copy
from dataclasses import dataclass

OPERATORS = {
    ast.Add: [ast.Sub],
    ast.Sub: [ast.Add],
    ast.Mult: [ast.Add],
    ast.Div: [ast.Mult],
    ast.FloorDiv: [ast.Mult],
    ast.BitAnd: [ast.BitOr],
    ast.BitOr: [ast.BitAnd],
    ast.Lt: [ast.LtE, ast.Gt],
    ast.LtE: [ast.Lt, ast.Gt],
    ast.Gt: [ast.GtE, ast.Lt],
    ast.GtE: [ast.Gt, ast.Lt],
    ast.Eq: [ast.NotEq],
    ast.NotEq: [ast.Eq],
}
OPPOSITES = [("any", "all"), ("max", "min"), ("sum", "mean"), ("maximum", "minimum")]
METHODS = dict(OPPOSITES) | {second: first for first, second in OPPOSITES}
TAKES_AXIS = {
    "sum",
    "mean",
    "any",
    "all",
    "amax",
    "amin",
    "unsqueeze",
    "squeeze",
    "flatten",
    "size",
}


@dataclass(frozen=True)
class Mutant:
    kind: str
    description: str
    text: str


def create_mutants(original, rewritten):
    """Yield each mutant of the expressions that `rewritten` has in place of those in `original`."""
    old_statements = {ast.dump(node) for node in ast.walk(ast.parse(original))}
    tree = ast.parse(rewritten)
    for parent, node in _walk_new_code(tree, old_statements):
        for kind, replacement in _mutate_node(parent, node):
            mutated = copy.deepcopy(tree, {id(node): replacement})
            before, after = (ast.unparse(part).partition("\n")[0] for part in (node, replacement))
            description = f"{node.lineno}:{node.col_offset} {before[:60]} -> {after[:60]}"
            yield Mutant(kind, description, ast.unparse(mutated))


def _walk_new_code(parent, old_statements):
    """A guard that sends an input to the original code changes no result, so it is left out."""
    for node in ast.iter_child_nodes(parent):
        is_old = isinstance(node, ast.stmt) and ast.dump(node) in old_statements
        is_guard = node is getattr(parent, "test", None) and "compiler.is_" in ast.unparse(node)
        is_predicate = isinstance(node, ast.FunctionDef) and node.name.startswith(("_is_", "_are_"))
        if not (is_old or is_guard or is_predicate):
            yield parent, node
            yield from _walk_new_code(node, old_statements)


def _mutate_node(parent, node):
    match node:
        case ast.BinOp(left, operator, right):
            for other in OPERATORS.get(type(operator), ()):
                yield "operator", ast.BinOp(left, other(), right)
        case ast.Compare(left, [operator], comparators):
            for other in OPERATORS.get(type(operator), ()):
                yield "operator", ast.Compare(left, [other()], comparators)
        case ast.UnaryOp(ast.Invert() | ast.Not(), operand):
            yield "operator", operand
        case ast.Attribute(value, name) if name in METHODS:
            yield "operator", ast.Attribute(value, METHODS[name])
        case ast.Constant(bool(value)):
            yield "constant", ast.Constant(not value)
        case ast.Constant(int(value) | float(value)) if not isinstance(parent, ast.UnaryOp):
            yield _classify_number(parent), ast.Constant(value + 1)
        case ast.UnaryOp(ast.USub(), ast.Constant(value)):
            yield _classify_number(parent), ast.Constant(1 - value)
        case ast.Call(ast.Attribute(value, "detach" | "clone")):
            yield "dropped detach or clone", value
        case ast.Call(ast.Attribute(_, "where") as function, [test, first, second]):
            yield "swapped branch", ast.Call(function, [test, second, first])
        case ast.IfExp(test, first, second) if "compiler.is_" not in ast.unparse(test):
            yield "swapped branch", ast.IfExp(test, second, first)
        case ast.If(test, first, [_, *_] as second) if "compiler.is_" not in ast.unparse(test):
            yield "swapped branch", ast.If(test, second, first)


def _classify_number(parent):
    method = getattr(getattr(parent, "func", None), "attr", None)
    return "axis" if method in TAKES_AXIS or getattr(parent, "arg", None) == "dim" else "constant"
