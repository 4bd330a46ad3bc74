"""Makes a module's Python counter an input of the graph, and not a constant of it."""

import ast

from compilefix.analysis.arithmetic import NUMBER_BUILTINS, is_discontinuous
from compilefix.analysis.modes import IS_DYNAMO_COMPILING, is_eager_only
from compilefix.dataflow.definitions import find_uses
from compilefix.dataflow.observations import is_observed_as
from compilefix.errors import RewriteDeclinedError
from compilefix.project.classes import Class
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import get_last_name, is_docstring, is_same_code, split_method_call
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.draft import Draft
from compilefix.transforms.dynamo_settings import enable_dynamo_setting
from compilefix.transforms.forks.mode_tests import build_mode_test
from compilefix.transforms.scalars.promotion import ScalarPromotion
from compilefix.transforms.scalars.tensor_arithmetic import PromotedScalar, create_scalar

COUNTER_SETTING = "allow_unspec_int_on_nn_module"
CUDA_GRAPH_MODES = r"""["'](reduce-overhead|max-autotune|(triton\.)?cudagraphs)["']"""
INEXACT_OPERATORS = ast.Mult | ast.Div | ast.Pow | ast.LShift
SYMBOLIC_FUNCTIONS = {*NUMBER_BUILTINS, "builtins.isinstance"} | {
    f"math.{name}" for name in ("sqrt", "sin", "cos", "tanh")
}
"""Functions that Dynamo traces without the value of their argument."""


def trace_counter(cls: Class, name: str, draft: Draft) -> str:
    for scope, use in _make_graph_input(cls, name, draft):
        _require_same_result(scope, use, name)
    return f"compiled runs take {name} as an input"


def promote_counter(cls: Class, name: str, draft: Draft) -> str:
    promoted: dict[Scope, dict[ast.expr, PromotedScalar]] = {}
    for scope, use in _make_graph_input(cls, name, draft):
        if scope.get_observations(use) and not _sets_counter(scope.get_statement(use), name):
            # `torch.as_tensor` would make a constant of it again.
            promoted.setdefault(scope, {})[use] = create_scalar(t"torch.full((), {use})", False)
        else:
            _require_same_result(scope, use, name)
    for scope, known in promoted.items():
        ScalarPromotion(draft.enter_scope(scope), known).promote_uses(*known)
    return f"compiled runs take {name} as an input, and compute with it in a tensor"


def trace_all_counters(draft: Draft) -> str:
    comment = "Keeps torch.compile from compiling again for each value of a counter."
    enable_dynamo_setting(draft, COUNTER_SETTING, (2, 7), comment)
    return "a Dynamo setting lets the ints of all modules change"


def _make_graph_input(cls: Class, name: str, draft: Draft) -> list[tuple[Scope, ast.Attribute]]:
    """Make each method of the call read the counter first, and return the affected uses."""
    draft.require_torch((2, 8), "a setting of Dynamo cannot be changed for one block")
    for module in cls.project.find_code(CUDA_GRAPH_MODES):
        raise RewriteDeclinedError(
            f"{module.path.name} asks for CUDA graphs, and each count would get its own"
        )
    uses = [
        (scope, node)
        for scope, node in cls.project.find_mentions(name)
        if isinstance(node, ast.Attribute) and not is_eager_only(scope, node)
        if scope.owner in cls.related_classes or not scope.get_own_attribute(node)
    ]
    is_set = any(
        s.name == "__init__" and s.is_always_evaluated(node) for s, node in cls.find_stores(name)
    )
    for scope in dict.fromkeys(scope for scope, node in uses if scope.get_own_attribute(node)):
        if scope.get_observations(scope.node) and scope.name != "__init__":
            _insert_first_read(draft.enter_scope(scope), name, is_set)
    return uses


def _insert_first_read(draft: Draft, name: str, is_set: bool) -> None:
    """Dynamo classifies a value when it first inspects it, which a bare read does not do."""
    body, instance = draft.scope.node.body, draft.scope.self_name
    counter = t"{instance}.{name}" if is_set else t"getattr({instance}, {name!r}, None)"
    code = t"""
        if {build_mode_test(draft, IS_DYNAMO_COMPILING)}:
            # Looking at the counter here saves a recompile for each of its values.
            with torch._dynamo.patch_dynamo_config({COUNTER_SETTING}=True):
                isinstance({counter}, int)
        """
    [expected] = ast.parse(draft.render_statements(code)).body
    if not any(is_same_code(statement, expected) for statement in body):
        draft.insert_before(next(s for s in body if not is_docstring(s)), code)


def _require_same_result(scope: Scope, use: ast.expr, counter: str) -> None:
    """Follow the count from `use` until it meets a tensor.

    The compiler regroups arithmetic on it, and has 64 bits for an int. So a result such as
    `int((n / 10 + 0.1) * 10)` can differ from Python's by 1.
    """
    pending, visited = [(use, True)], set()
    while pending:
        visited.add(start := pending.pop())
        node, is_exact = start
        statement = scope.get_statement(node)
        for outer in scope.get_ancestors(node):
            if _is_tensor_operation(scope, outer):
                break
            is_exact &= not is_observed_as(scope, node, "builtins.float")
            if not is_exact and _is_rounding(scope, outer):
                location = scope.get_location(node)
                raise RewriteDeclinedError(
                    f"compiled, the number at {location} may round otherwise"
                )
            is_exact &= not isinstance(getattr(outer, "op", None), INEXACT_OPERATORS)
            targets = _get_targets(outer)
            variables = [target for target in targets if isinstance(target, ast.Name)]
            if outer is statement and _sets_counter(statement, counter):
                if not is_exact:
                    location = scope.get_location(outer)
                    raise RewriteDeclinedError(f"{location} does more to {counter} than to count")
            elif variables and variables == targets:
                reads = (read for variable in variables for read in find_uses(scope, variable))
                numbers = (read for read in reads if not is_observed_as(scope, read, TENSOR))
                pending += {(read, is_exact) for read in numbers} - visited
            elif scope.get_observations(node) and _passes_value_on(scope, outer):
                location = scope.get_location(node)
                raise RewriteDeclinedError(f"{location} passes the count to other Python code")
            if outer is statement:
                break
            node = outer if isinstance(outer, ast.expr) else node


def _is_tensor_operation(scope: Scope, node: ast.AST) -> bool:
    match node:
        case ast.Call(function):
            is_torch = (scope.get_qualified_name(function) or "").startswith("torch.")
            return is_torch or is_observed_as(
                scope, (split_method_call(node) or [function])[0], TENSOR
            )
        case ast.Subscript(tensor) | ast.Assign([ast.Subscript(tensor)]):
            return is_observed_as(scope, tensor, TENSOR)
    return is_observed_as(scope, node, TENSOR)


def _is_rounding(scope: Scope, node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and get_last_name(node.func) in ("round", "trunc", "bool"):
        return True
    return is_discontinuous(scope, node)


def _passes_value_on(scope: Scope, node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return scope.get_qualified_name(node.func) not in SYMBOLIC_FUNCTIONS
    return not isinstance(node, ast.expr | ast.keyword | ast.If | ast.Assert | ast.Expr)


def _get_targets(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Assign(targets):
            return targets
        case ast.AugAssign(target) | ast.AnnAssign(target) | ast.NamedExpr(target):
            return [target]
    return []


def _sets_counter(statement: ast.stmt, counter: str) -> bool:
    return [getattr(target, "attr", None) for target in _get_targets(statement)] == [counter]
