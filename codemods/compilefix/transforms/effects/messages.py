"""Writes a message from a captured run."""

import ast
import itertools
import keyword
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from compilefix.analysis.conditions import get_converted_tensor
from compilefix.analysis.messages import is_formatted_from_tensor
from compilefix.analysis.modes import IS_EXPORTING
from compilefix.dataflow.attributes import find_attribute_values
from compilefix.dataflow.definitions import get_definition
from compilefix.dataflow.observations import find_observations, get_observed_rank, is_observed_as
from compilefix.dataflow.operations import is_observed_tensor
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import (
    find_names,
    get_last_name,
    is_literal,
    is_name,
    is_same_code,
    is_store,
    quote_code,
)
from compilefix.syntax.templates import (
    Statements,
    build_expression,
    build_if,
    build_name,
    copy_tree,
)
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.assumptions import Aspect
from compilefix.transforms.forks.mode_tests import build_mode_query
from compilefix.transforms.outlining.operators import PASSABLE, define_for_tracing, define_operator

AUTOGRAD_ATTRIBUTES = ("grad", "grad_fn", "is_leaf", "requires_grad")

type FormatField = tuple[str, ast.expr | None]
"""A part of a format string, with the value that fills it. Literal text has none."""


def require_deliverable(draft: Draft, statement: ast.stmt) -> None:
    """Decline unless an operator can write the message of `statement`."""
    draft.require_torch((2, 13), "operators that write messages are not known to work")
    for name in find_names(statement):
        if is_formatted_from_tensor(draft.scope, name):
            raise RewriteDeclinedError(f"tensors are formatted into {name.id} in another statement")


def skip_in_export(draft: Draft, code: Statements) -> ast.stmt:
    """An exported program writes no messages, and could not be loaded with a custom operator."""
    return build_if(t"not {build_mode_query(draft, IS_EXPORTING)}", code)


def build_graph_print(draft: Draft, call: ast.Call) -> ast.stmt:
    """Return the call of torch's print operator that writes the same line as `call`."""
    if any(option.arg != "flush" for option in call.keywords):
        raise RewriteDeclinedError("torch's print operator has no sep, end or file")
    arguments = [list(_split_fields(draft, argument)) for argument in call.args]
    template = " ".join("".join(text for text, _ in fields) for fields in arguments)
    values = [value for fields in arguments for _, value in fields if value]
    return ast.Expr(build_expression(t"torch._higher_order_ops.print({template!r}, {values})"))


def _split_fields(draft: Draft, node: ast.expr) -> Iterator[FormatField]:
    match node:
        case ast.Constant(str(text)):
            yield text.replace("{", "{{").replace("}", "}}"), None
        case ast.JoinedStr(parts):
            for part in parts:
                yield from _split_fields(draft, part)
        case ast.FormattedValue(value, conversion, None | ast.JoinedStr([])):
            yield _build_field(
                draft, value, conversion="" if conversion < 0 else f"!{conversion:c}"
            )
        case ast.FormattedValue(value, -1, ast.JoinedStr([ast.Constant(str(spec))])):
            yield _build_field(draft, value, format_spec=f":{spec}")
        case ast.FormattedValue():
            raise RewriteDeclinedError("its format is computed")
        case _:
            yield _build_field(draft, node, conversion="!s")


def _build_field(
    draft: Draft, node: ast.expr, conversion: str = "", format_spec: str = ""
) -> FormatField:
    scope = draft.scope
    tensor = get_converted_tensor(scope, node)
    draft.assume(node, aspects=Aspect.ALL if tensor else Aspect.TYPE)
    if tensor:  # a tensor of rank 0 is formatted like its number
        value = build_expression(t"{tensor}.detach()")
        if get_observed_rank(scope, tensor):
            value = build_expression(t"{value}.reshape([])")
        return f"{{{format_spec}}}", value
    placeholder = f"{{{conversion}{format_spec}}}"
    if is_observed_tensor(scope, node):
        return placeholder, build_expression(t"{node}.detach()")
    if is_observed_as(scope, node, *PASSABLE):
        _require_constant_float(scope, node)
        return placeholder, node
    raise RewriteDeclinedError(f"torch's print operator cannot take {quote_code(node)}")


def build_operator_call(
    draft: Draft,
    statements: Sequence[ast.stmt],
    translate: Callable[[ast.expr], ast.expr] | None = None,
    condition: ast.expr | None = None,
    stem: str = "_write_message",
) -> ast.stmt:
    """Define a custom operator that runs `statements` if `condition` holds, and return its call.

    `translate` returns the caller's code for a variable or attribute that `statements` read.
    """
    scope = draft.scope
    require_observations(scope)
    original = ast.Module(list(statements))
    inputs: dict[str, ast.expr] = {}
    types: dict[str, str] = {}
    parameter_names: dict[ast.AST, str] = {}
    used_names = {variable.id for variable in find_names(original)}
    for node in _find_inputs(scope, original):
        if isinstance(node, ast.Name) and _is_temporary(scope, node, statements):
            continue
        name = next((name for name, other in inputs.items() if is_same_code(other, node)), None)
        name = name or getattr(node, "id", None) or _create_parameter_name(node, used_names)
        inputs.setdefault(name, node)
        types.setdefault(name, _assume_passable(draft, node))
        parameter_names[node] = name
    values = {name: translate(node) if translate else node for name, node in inputs.items()}
    arguments = [t"{v}.detach()" if types[name] == TENSOR else v for name, v in values.items()]
    body = _copy_with_parameters(original, parameter_names).body
    for part in (part for statement in body for part in ast.walk(statement)):
        if isinstance(part, ast.Attribute) and part.attr in AUTOGRAD_ATTRIBUTES:
            raise RewriteDeclinedError(
                f"it reads .{part.attr}, and an operator receives detached tensors"
            )
    if condition:
        name = _create_parameter_name(condition, used_names)
        types[name], body = TENSOR, [build_if(build_name(name), body)]
        arguments.append(condition)
    return ast.Expr(build_expression(t"{define_operator(draft, stem, types, body)}({arguments})"))


def require_observations(scope: Scope) -> None:
    if not scope.project.observed:
        raise RewriteDeclinedError("it needs a custom operator, which is added only after a run")


def _create_parameter_name(node: ast.expr, used_names: set[str]) -> str:
    """Add a name for `node` to `used_names`. Equal operators get equal names, and so are merged."""
    stem = re.sub(r"^[_\d]+|_+\d*$", "", get_last_name(node) or "") or "condition"
    candidates = (f"{stem}_{number}" if number > 1 else stem for number in itertools.count(1))
    name = next(n for n in candidates if n not in used_names and not keyword.iskeyword(n))
    used_names.add(name)
    return name


def _copy_with_parameters(tree: ast.Module, names: Mapping[ast.AST, str]) -> ast.Module:
    """Copy `tree` with a variable for each key of `names`. `substitute` would skip f-strings."""
    result = copy_tree(tree)
    originals = dict(zip(ast.walk(result), ast.walk(tree), strict=True))

    class AttributeReplacer(ast.NodeTransformer):
        def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
            name = names.get(originals[node])
            return build_name(name) if name else self.generic_visit(node)

    AttributeReplacer().visit(result)
    return result


def _assume_passable(draft: Draft, node: ast.Name | ast.Attribute) -> str:
    """Return the type that an operator declares for `node`, and have the fork test it."""
    scope = draft.scope
    if _is_class_name(scope, node):
        return "builtins.str"
    types = {value.type for value in find_observations(scope, node)}
    if len(types) != 1 or not types <= {*PASSABLE} or not isinstance(node.ctx, ast.Load):
        raise RewriteDeclinedError(
            f"{quote_code(node)} was not observed to be a tensor, number or string"
        )
    _require_constant_float(scope, node)
    draft.assume(node, aspects=Aspect.TYPE if TENSOR in types else Aspect.DTYPE)
    return types.pop()


def _is_class_name(scope: Scope, node: ast.AST) -> bool:
    match node:
        case ast.Attribute(
            ast.Call(ast.Name("type"), [instance], []) | ast.Attribute(instance, "__class__"),
            "__name__",
        ):
            return is_name(instance, scope.self_name)
    return False


def _require_constant_float(scope: Scope, node: ast.expr) -> None:
    """Dynamo specialises on a float that an operator takes, and recompiles for each value."""
    if is_literal(node) or all(v.type != "builtins.float" for v in find_observations(scope, node)):
        return
    values = find_attribute_values(scope, node)
    if not values or any(method.name != "__init__" for method, _ in values):
        raise RewriteDeclinedError(
            f"each new value of the float {quote_code(node)} would cost a recompile"
        )


def _is_temporary(scope: Scope, name: ast.Name, statements: Sequence[ast.stmt]) -> bool:
    """Return whether `name` is a variable that one of `statements` assigns as a whole."""
    target = name if is_store(name) else get_definition(scope, name)
    return bool(
        target and scope.get_assigned_value(target) and scope.get_statement(target) in statements
    )


def _find_inputs(scope: Scope, node: ast.AST) -> Iterator[ast.Name | ast.Attribute]:
    """Yield the local variables, and the attributes of `self`, that `node` reads."""
    root = node
    while isinstance(root, ast.Attribute):
        root = root.value
    if isinstance(node, ast.Attribute) and _is_class_name(scope, node):
        yield node
    elif isinstance(node, ast.Attribute) and is_name(root, scope.self_name):
        if scope.get_call(node) or is_observed_tensor(scope, node.value):
            yield from _find_inputs(scope, node.value)
        else:
            yield node
    elif isinstance(node, ast.Name) and node.id in scope.bindings:
        yield node
    else:
        for part in ast.iter_child_nodes(node):
            yield from _find_inputs(scope, part)


def define_trace_time_call(draft: Draft, function: ast.expr) -> str:
    """Define a function that calls `function` while Dynamo traces, and return its name."""
    if any(_find_inputs(draft.scope, function)):
        raise RewriteDeclinedError(f"{quote_code(function)} is not defined at module level")
    name = "_" + re.sub(r"\W+", "_", ast.unparse(function)).lstrip("_")
    parameters = ast.arguments(
        vararg=ast.arg("args"),
        kwonlyargs=[ast.arg("stacklevel")],
        kw_defaults=[ast.Constant(1)],
        kwarg=ast.arg("kwargs"),
    )
    body = t"{copy_tree(function)}(*args, stacklevel=stacklevel + 1, **kwargs)"
    define_for_tracing(draft, name, parameters, body)
    return name
