"""Replaces the call of a one-line function with the expression that it returns."""

import ast
from collections.abc import Iterator

from compilefix.dataflow.attributes import find_attribute_values
from compilefix.editing.rendering import find_formatted_nodes
from compilefix.project.call_graph import resolve_function
from compilefix.project.references import find_references
from compilefix.project.scope import Scope
from compilefix.project.visibility import find_publishing_file
from compilefix.syntax.nodes import find_names, is_docstring, is_name, walk_expressions
from compilefix.transforms.normalization.respelling import Respelling, find_statement_headers


def respell_function_calls(scope: Scope) -> Iterator[Respelling]:
    for statement, header in find_statement_headers(scope):
        respelling = Respelling(statement)
        for call in walk_expressions(header):
            if inlined := get_inlined_function(scope, call):
                callee, respelling.expressions[call] = inlined
                if len(find_references(callee).calls) == 1:
                    respelling.uncalled_functions.append(callee.node)
        if respelling.expressions:
            yield respelling


def get_inlined_function(scope: Scope, call: ast.AST) -> tuple[Scope, ast.expr] | None:
    """Return the callee of `call` and its result, if that expression can replace `call`."""
    if not isinstance(call, ast.Call) or call in find_formatted_nodes(scope.module):
        return None
    callee = resolve_function(scope, call.func)
    if not callee or callee.module is not scope.module or callee is scope:
        return None
    result = _get_only_result(callee)
    names = [parameter.arg for parameter in callee.positional_parameters]
    is_positional = not call.keywords and len(call.args) == len(names) == len(callee.parameters)
    if not (result and is_positional) or (callee.owner and not _is_final(scope, call, callee)):
        return None
    # The same names make the text of `result` valid at the call site.
    is_same_namespace = all(map(is_name, call.args, names, strict=True)) and not any(
        read.id in scope.bindings and read.id not in callee.bindings for read in find_names(result)
    )
    return (callee, result) if is_same_namespace else None


def _get_only_result(function: Scope) -> ast.expr | None:
    """Return the value of a function that consists of one `return`, and binds no variable."""
    binds_variable = len(function.bindings) > len(function.parameters) + bool(function.owner)
    is_plain = isinstance(function.node, ast.FunctionDef) and not function.node.decorator_list
    match [statement for statement in function.node.body if not is_docstring(statement)]:
        case [ast.Return(result)] if result and is_plain and not binds_variable:
            needs_frame = any(
                isinstance(node, ast.Yield | ast.YieldFrom | ast.NamedExpr)
                or is_name(node, "super")
                for node in ast.walk(result)
            )
            return None if needs_frame else result
    return None


def _is_final(scope: Scope, call: ast.Call, method: Scope) -> bool:
    """Return whether `call` is `self.method(...)`, and nothing overrides or replaces the method."""
    classes = scope.owner.related_classes if scope.owner else []
    is_unique = sum(method.name in cls.methods for cls in classes) == 1
    is_own = scope.get_own_attribute(call.func) and scope.self_name == method.self_name
    may_be_replaced = find_publishing_file(method) or find_attribute_values(scope, call.func)
    return bool(is_own and is_unique) and not may_be_replaced
