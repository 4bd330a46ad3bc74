"""Builds syntax trees from template strings.

An interpolated node becomes a subtree, and a list of nodes is spliced into the surrounding list. A
`str` is an identifier, unless it has the conversion `!r`. Any other value is a constant.

In the template's own text, a builtin or a dotted name under one of `LIBRARIES` becomes a single
`Name` whose `id` is the qualified name. `Draft` spells it as the edited file does.
"""

import ast
import builtins
import copy
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from string.templatelib import Interpolation, Template
from typing import Any

LIBRARIES = frozenset({"torch", "numpy", "math", "random", "copy", "typing", "helpers"})
PLACEHOLDER = re.compile(r"_placeholder_(\d+)_")
COMMENT_LINE = re.compile(r"^( *)(#.*)$", re.MULTILINE)

type Expression = Template | ast.expr
type Statements = Template | ast.stmt | Iterable[Statements]
type Substitution = Callable[[ast.expr], ast.expr | None]


class VerbatimStatement(ast.stmt):
    """Lines that are written as they are, such as a comment."""

    def __init__(self, text: str = "") -> None:
        self.text = text


def build_expression(code: Expression) -> ast.expr:
    if isinstance(code, ast.expr):
        return code
    [statement] = _instantiate(t"(" + code + t")")
    assert isinstance(statement, ast.Expr)
    return statement.value


def build_statements(code: Statements) -> list[ast.stmt]:
    if isinstance(code, ast.stmt):
        return [code]
    if isinstance(code, Template):
        return _instantiate(code)
    return [statement for part in code for statement in build_statements(part)]


def build_name(name: str) -> ast.Name:
    """Return a read of the variable `name`, or of a library's member if `name` is qualified."""
    return ast.Name(name, ast.Load())


def build_if(test: Expression, body: Statements, orelse: Statements = ()) -> ast.If:
    return ast.If(build_expression(test), build_statements(body), build_statements(orelse))


def build_conjunction(tests: Iterable[Expression]) -> ast.expr:
    parts = list(map(build_expression, tests))
    return ast.BoolOp(ast.And(), parts) if parts[1:] else parts[0]


def build_equality(operands: Iterable[Expression]) -> ast.expr:
    first, *others = map(build_expression, operands)
    return ast.Compare(first, [ast.Eq() for _ in others], others)


def build_subscript(value: ast.expr, indices: Sequence[ast.expr]) -> ast.expr:
    return ast.Subscript(value, ast.Tuple(list(indices)) if indices[1:] else indices[0])


def build_keywords(**values: Expression | None) -> list[ast.keyword]:
    """Return a keyword argument for each of `values` that is not None."""
    return [ast.keyword(name, build_expression(v)) for name, v in values.items() if v is not None]


def substitute[Node: ast.AST](node: Node, replace: Substitution) -> Node:
    """Return `node` with each outermost part replaced for which `replace` returns a new one.

    Only the nodes above a replaced part are copied. The others keep their positions and facts.
    """

    def visit(value: Any) -> Any:
        if isinstance(value, list):
            items = list(map(visit, value))
            return value if all(a is b for a, b in zip(items, value, strict=True)) else items
        if not isinstance(value, ast.AST) or isinstance(value, ast.JoinedStr | ast.TemplateStr):
            return value
        return (isinstance(value, ast.expr) and replace(value)) or substitute(value, replace)

    fields = {name: visit(value) for name, value in ast.iter_fields(node)}
    is_unchanged = all(value is getattr(node, name) for name, value in fields.items())
    return node if is_unchanged else type(node)(**fields)


def copy_tree[Node: ast.AST](node: Node) -> Node:
    """Return a deep copy without positions, which is written without the original's layout."""
    result = copy.deepcopy(node)
    for part in ast.walk(result):
        for attribute in part._attributes:
            vars(part).pop(attribute, None)
    return result


def unparse_tree(node: ast.AST) -> str:
    """Unparse a generated tree, whose statements have no positions."""
    return ast.unparse(ast.fix_missing_locations(copy.deepcopy(node)))


def _instantiate(template: Template) -> list[ast.stmt]:
    values: list[object] = []

    def create_placeholder(value: object) -> str:
        values.append(value)
        return f"_placeholder_{len(values) - 1}_"

    text = "".join(
        part if isinstance(part, str) else create_placeholder(_convert_interpolation(part))
        for part in template
    )
    text = COMMENT_LINE.sub(lambda m: m[1] + create_placeholder(VerbatimStatement(m[2])), text)
    tree = copy_tree(ast.parse(textwrap.dedent(text)))
    parameters = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    return list(_PlaceholderFiller(values, parameters).visit(tree).body)


def _convert_interpolation(interpolation: Interpolation[Any]) -> object:
    value = interpolation.value
    if interpolation.conversion == "r" or value is None or isinstance(value, int | float):
        return ast.Constant(value)
    return value


class _PlaceholderFiller(ast.NodeTransformer):
    def __init__(self, values: list[object], parameters: set[str]) -> None:
        self._values, self._parameters = values, parameters

    def generic_visit(self, node: ast.AST) -> ast.AST:
        for field in ("attr", "arg", "name"):
            if isinstance(identifier := getattr(node, field, None), str):
                setattr(node, field, self._get_value(identifier))
        super().generic_visit(node)
        if isinstance(node, ast.Call):  # an interpolated list may hold keyword arguments
            arguments: list[ast.AST] = [*node.args, *node.keywords]
            node.args = [item for item in arguments if isinstance(item, ast.expr)]
            node.keywords = [item for item in arguments if isinstance(item, ast.keyword)]
        return node

    def visit_Expr(self, node: ast.Expr) -> Any:
        value = self._get_value(node.value.id) if isinstance(node.value, ast.Name) else None
        if isinstance(value, ast.stmt | list):
            return build_statements(value)
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        parts, root = [self._get_value(node.attr)], node.value
        while isinstance(root, ast.Attribute):
            parts, root = [self._get_value(root.attr), *parts], root.value
        if isinstance(root, ast.Name) and root.id in LIBRARIES:
            return build_name(".".join([root.id, *parts]))
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> Any:
        if not PLACEHOLDER.fullmatch(node.id):
            is_builtin = hasattr(builtins, node.id) and not node.id.startswith("_")
            is_builtin &= node.id not in self._parameters
            return build_name(f"builtins.{node.id}") if is_builtin else node
        value = self._get_value(node.id)
        if isinstance(value, str):
            assert all(map(str.isidentifier, value.split("."))), f"{value!r} is not an identifier"
            return ast.Name(value, node.ctx)
        if isinstance(value, list):
            return [build_expression(v) if isinstance(v, Template) else v for v in value]
        return build_expression(value)

    def _get_value(self, identifier: str) -> Any:
        found = PLACEHOLDER.fullmatch(identifier)
        return self._values[int(found[1])] if found else identifier
