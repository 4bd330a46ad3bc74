"""Queries that need only a node, and not its surroundings."""

import ast
from collections.abc import Iterator, Sequence
from typing import TypeGuard

from compilefix.errors import RewriteDeclinedError

FormattedString = ast.JoinedStr | ast.TemplateStr
Function = ast.FunctionDef | ast.AsyncFunctionDef
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
LOOPS = ast.For | ast.AsyncFor | ast.While | Comprehension
CLOSURES = Function | ast.Lambda | ast.GeneratorExp

PURE_FUNCTIONS = frozenset({"len", "int", "float", "tuple", "list", "min", "max", "abs", "round"})
PURE_METHODS = frozenset({"size", "dim", "numel", "device"})


def is_generated(node: ast.AST) -> bool:
    """Return whether a pass has built `node`, which then has no position in a file."""
    return not hasattr(node, "lineno")


def is_name(node: ast.AST | None, name: str | None) -> TypeGuard[ast.Name]:
    return isinstance(node, ast.Name) and node.id == name


def is_none(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def is_literal(node: ast.expr) -> bool:
    """Return whether `node` is an immutable constant, such as `-1` or `(2, "a")`."""
    match node:
        case ast.UnaryOp(ast.USub() | ast.UAdd(), ast.Constant(int() | float())) | ast.Constant():
            return True
        case ast.Tuple(elements):
            return all(map(is_literal, elements))
    return False


def get_number(node: ast.AST | None) -> float | None:
    """Return the value of an int or float literal, which may be negative."""
    value = ast.literal_eval(node) if isinstance(node, ast.expr) and is_literal(node) else None
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def get_string(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def is_same_code(first: ast.AST, second: ast.AST) -> bool:
    """Return whether two nodes are written alike. One may be a store, and the other a read."""
    return _get_structure(first) == _get_structure(second)


def _get_structure(node: object) -> object:
    if isinstance(node, list):
        return list(map(_get_structure, node))
    if not isinstance(node, ast.AST):
        return type(node), node
    return type(node), [_get_structure(v) for name, v in ast.iter_fields(node) if name != "ctx"]


def quote_code(node: ast.AST) -> str:
    """Return the start of the code of `node` in backticks, for a message."""
    return f"`{ast.unparse(node).partition('\n')[0][:60]}`"


def get_last_name(node: ast.AST) -> str | None:
    """Return `c` for both `c` and `a.b.c`."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else None


def split_method_call(node: ast.AST | None) -> tuple[ast.expr, str] | None:
    """Return the receiver and the method's name, if `node` is `receiver.method(...)`."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.value, node.func.attr
    return None


def get_method_name(node: ast.AST) -> str:
    """Return an empty string unless `node` is `receiver.method(...)`."""
    call = split_method_call(node)
    return call[1] if call else ""


def is_super(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and is_name(node.func, "super")


def find_names(node: ast.AST) -> Iterator[ast.Name]:
    return (part for part in ast.walk(node) if isinstance(part, ast.Name))


def walk_expressions(*nodes: ast.AST) -> Iterator[ast.expr]:
    return (part for node in nodes for part in ast.walk(node) if isinstance(part, ast.expr))


def get_child_expressions(node: ast.AST) -> list[ast.expr]:
    """Return the nearest expressions below `node`, through keywords and comprehension clauses."""
    found: list[ast.expr] = []
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.expr):
            found.append(child)
        elif isinstance(child, ast.keyword | ast.comprehension | ast.withitem):
            found += get_child_expressions(child)
    return found


def is_store(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def is_pure(node: ast.AST) -> bool:
    """Return whether `node` is cheap and has no effect, so that it may be evaluated twice."""
    for part in ast.walk(node):
        if isinstance(part, ast.Call):
            allowed = PURE_METHODS if isinstance(part.func, ast.Attribute) else PURE_FUNCTIONS
            if get_last_name(part.func) not in allowed:
                return False
        elif isinstance(part, ast.NamedExpr | ast.Await | ast.Yield | ast.YieldFrom):
            return False
    return True


def get_arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def get_keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def has_unpacking(call: ast.Call) -> bool:
    """Return whether `call` has `*` or `**` arguments."""
    has_star = any(isinstance(argument, ast.Starred) for argument in call.args)
    return has_star or any(keyword.arg is None for keyword in call.keywords)


def bind_arguments(call: ast.Call, parameters: Sequence[str]) -> dict[str, ast.expr]:
    """Return the arguments of `call` by parameter name, in the order of evaluation."""
    if has_unpacking(call) or len(call.args) > len(parameters):
        raise RewriteDeclinedError("its arguments cannot be bound to parameters statically")
    named = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    return dict(zip(parameters, call.args, strict=False)) | named


def get_indices(subscript: ast.Subscript) -> list[ast.expr]:
    index = subscript.slice
    return index.elts if isinstance(index, ast.Tuple) and index.elts else [index]


def is_full_slice(index: ast.AST) -> bool:
    return isinstance(index, ast.Slice) and not (index.lower or index.upper or index.step)


def is_ellipsis(index: ast.AST) -> bool:
    return isinstance(index, ast.Constant) and index.value is Ellipsis


def get_conjuncts(test: ast.expr) -> list[ast.expr]:
    return test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]


def get_assignments(statement: ast.AST) -> list[tuple[ast.Name, ast.expr]]:
    """Return each variable that `statement` sets with its value, as in `a, b = x, y`."""
    match statement:
        case ast.Assign([ast.Name() as name], value):
            return [(name, value)]
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            names = [target for target in targets if isinstance(target, ast.Name)]
            values = [value for value in values if not isinstance(value, ast.Starred)]
            if len(names) == len(targets) == len(values):
                return list(zip(names, values, strict=True))
    return []


def get_blocks(statement: ast.AST) -> Iterator[list[ast.stmt]]:
    """Yield the lists of statements directly inside a compound statement."""
    for field in ("body", "orelse", "finalbody"):
        if isinstance(block := getattr(statement, field, None), list):
            yield block
    for clause in (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield clause.body


def is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and get_string(statement.value) is not None
