"""If-conversion of one `if` statement or conditional expression."""

import ast

from compilefix.analysis.conditions import depends_on_values, split_conjunction, split_disjunction
from compilefix.analysis.messages import only_writes_messages
from compilefix.dataflow.effects import require_hoistable
from compilefix.dataflow.gradients import carries_gradient
from compilefix.dataflow.operations import is_observed_tensor
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.syntax.exits import may_exit
from compilefix.syntax.templates import build_conjunction, build_if
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.regions import add_fork, add_fork_unless_proven
from compilefix.transforms.if_conversion.branches import Branch, MergedCode
from compilefix.transforms.if_conversion.converter import IfConverter
from compilefix.transforms.if_conversion.guard_removal import find_clamped_variable
from compilefix.transforms.if_conversion.guarded_writes import find_guarded_writes
from compilefix.transforms.if_conversion.requirements import NanGradientError, allow_copy
from compilefix.transforms.simplifier import inline_temporaries

SUMMARY = "both sides are computed, and torch.where picks the result"


def is_tensor_branch(scope: Scope, node: ast.AST) -> bool:
    """Checks, messages, guards and the exits of loops have rules of their own."""
    if not (isinstance(node, ast.If | ast.IfExp) and depends_on_values(scope, node.test)):
        return False
    return isinstance(node, ast.IfExp) or not (
        isinstance(node.body[-1], ast.Raise | ast.Break)
        or only_writes_messages(scope, node)
        or find_guarded_writes(scope, node)
        or find_clamped_variable(scope, node)
    )


def find_merged_tests(scope: Scope, branch: ast.If | ast.IfExp) -> list[ast.expr]:
    """Return the tests of all branches that are converted along with `branch`."""
    is_absorbing = isinstance(branch, ast.If) and may_exit([branch])
    roots = [branch, *(_get_following(scope, branch) if is_absorbing else [])]
    nodes = (n for root in roots for n in ast.walk(root) if isinstance(n, ast.If | ast.IfExp))
    return [node.test for node in nodes if is_tensor_branch(scope, node)]


def convert_if_statement(branch: ast.If, draft: Draft) -> str:
    scope = draft.scope
    _require_both_sides_observed(scope, branch)
    sufficient_tests, test = split_disjunction(scope, branch.test)
    python_tests, tests = split_conjunction(scope, test)
    following = _get_following(scope, branch)
    converter = IfConverter(draft, branch, _find_steps_to_recompute(scope, branch, tests))
    side = Branch(converter.output)
    is_absorbing = converter.convert_branch(side, branch, tests, following)
    returns = any(isinstance(n, ast.Return) for s in (branch, *following) for n in ast.walk(s))
    if converter.breaking_sides or (converter.has_continue and returns):
        raise RewriteDeclinedError("it leaves a loop")
    code = converter.build_code(side)
    is_partial = bool(python_tests or sufficient_tests)
    if converter.has_continue:
        code.append(ast.Continue())
    if python_tests:
        code = [build_if(build_conjunction(python_tests), code or ast.Pass(), branch.orelse)]
    if sufficient_tests:
        is_sufficient = ast.BoolOp(ast.Or(), sufficient_tests)
        code = [build_if(is_sufficient, branch.body, code)]
    absorbed = following if is_absorbing and not is_partial else []
    converter.results.write_region(branch, code or ast.Pass(), absorbed)
    return SUMMARY


def convert_if_expression(choice: ast.IfExp, draft: Draft) -> str:
    scope, statement = draft.scope, draft.scope.get_statement(choice)
    _require_both_sides_observed(scope, choice)
    converter = IfConverter(draft, statement)
    value = converter.convert_value(Branch(converter.output), choice)
    allow_copy(draft, value.sources, [choice])
    are_tensors = all(is_observed_tensor(scope, source) for source in value.sources)
    if not are_tensors:
        draft.assume(*value.sources)  # a number can stand in only for a tensor of rank 0
    write_expression(converter.output, choice, value.code)
    is_equal = are_tensors and len({carries_gradient(scope, s) for s in value.sources}) == 1
    (add_fork_unless_proven if is_equal else add_fork)(draft, [choice])
    return SUMMARY


def write_expression(output: MergedCode, node: ast.expr, code: ast.expr) -> None:
    """Replace `node` with `code`, and put the statements of `output` before its statement."""
    draft, scope = output.draft, output.draft.scope
    *statements, last = inline_temporaries(scope, [*output.statements, ast.Expr(code)])
    assert isinstance(last, ast.Expr)
    require_hoistable(scope, node)
    if statements:
        draft.insert_before(scope.get_statement(node), statements)
    draft.replace(node, last.value)


def _get_following(scope: Scope, node: ast.AST) -> list[ast.stmt]:
    statement = scope.get_statement(node)
    block = scope.get_block(statement)
    return block[block.index(statement) + 1 :]


def _find_steps_to_recompute(
    scope: Scope, branch: ast.If, tests: list[ast.expr]
) -> frozenset[ast.expr]:
    """Return the earlier operations that one side needs, and can mask only by repeating them."""
    trial = IfConverter(Draft(scope), branch)
    try:
        trial.convert_branch(Branch(trial.output), branch, tests, _get_following(scope, branch))
    except NanGradientError as error:
        return error.steps
    return frozenset()


def _require_both_sides_observed(scope: Scope, branch: ast.If | ast.IfExp) -> None:
    for test in find_merged_tests(scope, branch):
        if not {True, False} <= {value.truth for value in scope.get_observations(test)}:
            raise RewriteDeclinedError(
                f"no run took `{ast.unparse(test)}` both ways, so the shapes of one side are"
                " unknown; give an example of it with --example FILE:FUNC"
            )
    if scope.is_in_try(branch):
        raise RewriteDeclinedError("it is inside a try statement")
