"""Builds the tests that ask whether code is being captured."""

import ast

from compilefix.analysis.modes import (
    IS_COMPILING,
    IS_DYNAMO_COMPILING,
    IS_EXPORTING,
    IS_SCRIPTING,
    require_no_script,
)
from compilefix.project.scripting import may_be_scripted
from compilefix.syntax.templates import Expression, build_conjunction, build_expression
from compilefix.transforms.draft import Draft

COMPILE_ONLY = "compile only"
"""A mode that no export takes, for code with a custom operator: a saved program could not load."""
FIRST_TORCH_WITH_MODE_QUERIES = (2, 3)


def build_mode_query(draft: Draft, mode: str = IS_COMPILING) -> ast.expr:
    """Return a call of the function `mode`, without regard to TorchScript."""
    if mode == IS_EXPORTING:
        draft.require_torch((2, 7), "code cannot ask whether it is being exported")
    draft.require_torch(
        FIRST_TORCH_WITH_MODE_QUERIES, "code cannot ask whether it is being compiled"
    )
    return build_expression(t"{mode}()")


def build_mode_test(draft: Draft, mode: str | None = None) -> ast.expr:
    """Return a test for `mode`. The default leaves the original code to an export that works."""
    mode = mode or (IS_COMPILING if draft.constraints.is_export_blocked else IS_DYNAMO_COMPILING)
    # TorchScript skips the block that `not is_scripting()` guards.
    tests: list[Expression] = [t"not {IS_SCRIPTING}()"] if may_be_scripted(draft.scope) else []
    if mode in (IS_EXPORTING, COMPILE_ONLY):
        require_no_script(draft.scope)  # it cannot compile `is_exporting`
        is_exporting = build_mode_query(draft, IS_EXPORTING)
        is_compiled = [t"{IS_DYNAMO_COMPILING}()", t"not {is_exporting}"]
        tests += is_compiled if mode == COMPILE_ONLY else [is_exporting]
    elif draft.min_torch < FIRST_TORCH_WITH_MODE_QUERIES <= draft.scope.project.torch_version:
        require_no_script(draft.scope)
        torch, name = draft.spell_name("torch"), mode.rpartition(".")[2]
        tests += [t"hasattr({torch}, 'compiler')", t"hasattr(torch.compiler, {name!r})"]
        tests.append(t"{mode}()")
    else:
        tests.append(build_mode_query(draft, mode))
    return build_conjunction(tests)
