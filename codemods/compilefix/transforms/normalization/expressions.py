"""Inlines temporaries, and turns `torch.sum(x)` into `x.sum()`."""

import ast
import itertools
from collections.abc import Iterator

from compilefix.dataflow.effects import is_pure_call, is_stateless_call
from compilefix.dataflow.observations import is_observed_as
from compilefix.dataflow.operations import get_operation
from compilefix.editing.rendering import find_formatted_nodes
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import get_child_expressions, walk_expressions
from compilefix.torch_model.operators import Trait
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.normalization.respelling import Respelling, find_statement_headers

METHOD_NAMES = ("abs", "exp", "log", "sqrt", "isnan", "isinf", "isfinite", "nonzero")


def respell_expressions(scope: Scope) -> Iterator[Respelling]:
    absorbed: set[ast.stmt] = set()
    for statement, header in reversed(find_statement_headers(scope)):
        if statement in absorbed:
            continue
        respelling = Respelling(statement)
        values = [header, *_inline_temporaries(scope, respelling, header)]
        absorbed.update(respelling.statements)
        for call in walk_expressions(*values):
            if isinstance(call, ast.Call) and call not in find_formatted_nodes(scope.module):
                respelling.expressions.update(_respell_call(scope, call))
        if respelling.expressions:
            yield respelling


def _inline_temporaries(scope: Scope, respelling: Respelling, header: ast.expr) -> list[ast.expr]:
    """Absorb the assignments directly above the statement, and return their values."""
    block = scope.get_block(respelling.statement)
    values: list[ast.expr] = []
    for assignment in reversed(block[: block.index(respelling.statement)]):
        match assignment:
            case ast.Assign([ast.Name(name)], value) if len(scope.bindings[name]) == 1:
                reads = scope.find_reads(name)
            case _:
                break
        expanded = respelling.expand_node(ast.Expr(header))
        if len(reads) != 1 or not _can_evaluate_at(scope, value, reads[0], expanded):
            break
        respelling.expressions[reads[0]] = value
        respelling.statements[assignment] = []
        values.append(value)
    return values


def _can_evaluate_at(scope: Scope, value: ast.expr, read: ast.Name, header: ast.AST) -> bool:
    """Return whether `value` gives the same result at `read` as just before `header`."""
    earlier = list(itertools.takewhile(lambda node: node is not read, _walk_evaluated(header)))
    is_reached = any(node is read for node in ast.walk(header))
    if not is_reached or scope.may_be_skipped(read) or read in find_formatted_nodes(scope.module):
        return False
    # `value` may rebind the `self.table` of `self.table.gather(...)`.
    callees = {call.func for call in ast.walk(header) if isinstance(call, ast.Call)}
    are_lookups = all(
        isinstance(n, ast.Name | ast.Constant)
        or (isinstance(n, ast.Attribute) and (n in callees or scope.get_qualified_name(n)))
        for n in earlier
    )
    is_assertion = isinstance(scope.get_statement(read), ast.Assert)  # `python -O` skips it
    return (are_lookups and not is_assertion) or all(
        _has_no_effect(scope, node) for node in (*earlier, *ast.walk(value))
    )


def _walk_evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the expressions in `node`, each after its operands."""
    for child in get_child_expressions(node):
        yield from _walk_evaluated(child)
        yield child


def _has_no_effect(scope: Scope, node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return not isinstance(node, ast.NamedExpr | ast.Await | ast.Yield | ast.YieldFrom)
    is_function = scope.get_qualified_name(node.func) and is_pure_call(scope, node)
    return bool(is_function or get_operation(scope, node).name or is_stateless_call(scope, node))


def _respell_call(scope: Scope, call: ast.Call) -> dict[ast.expr, ast.expr]:
    operation = get_operation(scope, call)
    has_method = operation.has(Trait.REDUCTION) or operation.name in METHOD_NAMES
    name = scope.get_qualified_name(call.func)
    if has_method and name == f"torch.{operation.name}" and call.args:
        tensor, *others = call.args
        if is_observed_as(scope, tensor, TENSOR):
            return {call: ast.Call(ast.Attribute(tensor, operation.name), others, call.keywords)}
    return {}
