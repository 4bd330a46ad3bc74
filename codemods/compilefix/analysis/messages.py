"""Statements that print, log or warn."""

import ast
import re

from compilefix.analysis.conditions import get_converted_tensor
from compilefix.dataflow.effects import find_unsafe_expression
from compilefix.dataflow.observations import is_observed_as
from compilefix.dataflow.operations import get_operation, get_user, may_be_tensor
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import get_last_name, get_string, quote_code, split_method_call
from compilefix.torch_model.operators import Trait

LOG_METHODS = re.compile(r"(debug|info|warn|warning|error|critical|log)(_once)?")
LOGGER_NAMES = re.compile(r"_*(log|logger|logging)", re.IGNORECASE)
PURE_CONVERSIONS = (
    "item",
    "tolist",
    "numpy",
    "cpu",
    "format",
    "join",
    "str",
    "repr",
    "round",
    "type",
)


def get_message_channel(scope: Scope, statement: ast.stmt) -> str | None:
    """Return `print`, `warn` or `log` if `statement` writes a message."""
    call = statement.value if isinstance(statement, ast.Expr) else None
    if not isinstance(call, ast.Call):
        return None
    name = scope.get_qualified_name(call.func)
    if name in ("builtins.print", "warnings.warn"):
        return name.rpartition(".")[2]
    receiver, method = split_method_call(call) or (call, "")
    if not LOG_METHODS.fullmatch(method):
        return None
    if types := [
        value.type for value in scope.get_observations(receiver) if value.type != "builtins.module"
    ]:
        return "log" if all("Logger" in type_name for type_name in types) else None
    return "log" if LOGGER_NAMES.fullmatch(get_last_name(receiver) or "") else None


def only_writes_messages(scope: Scope, statement: ast.stmt) -> bool:
    """Return whether `statement` is a message, or an `if` that contains only messages."""
    if isinstance(statement, ast.If):
        return all(
            only_writes_messages(scope, inner) for inner in (*statement.body, *statement.orelse)
        )
    return get_message_channel(scope, statement) is not None


def is_formatted_from_tensor(scope: Scope, node: ast.AST) -> bool:
    """Return whether `node` is a string variable into which a tensor was formatted."""
    if not isinstance(node, ast.Name) or not is_observed_as(scope, node, "builtins.str"):
        return False
    statements = (scope.get_statement(binding) for binding in scope.bindings.get(node.id, ()))
    parts = (part for s in statements if hasattr(s, "value") for part in ast.walk(s))
    return any(
        isinstance(part, ast.expr)
        and may_be_tensor(scope, part)
        and not get_operation(scope, get_user(scope, part)).has(Trait.METADATA)
        for part in parts
    )


def require_no_other_effect(scope: Scope, statement: ast.stmt) -> None:
    """Decline if an argument may have an effect, as in `print(self.step())`."""
    for node in ast.walk(statement):
        if isinstance(node, ast.NamedExpr):
            raise RewriteDeclinedError("it also assigns a variable")
        if not isinstance(node, ast.Call) or isinstance(scope.get_parent(node), ast.Expr):
            continue
        is_string_method = get_string((split_method_call(node) or (None,))[0]) is not None
        is_conversion = (
            is_string_method
            or get_last_name(node.func) in PURE_CONVERSIONS
            or get_converted_tensor(scope, node)
        )
        if not is_conversion and find_unsafe_expression(scope, node) is node:
            raise RewriteDeclinedError(f"{quote_code(node)} may have a side effect")
