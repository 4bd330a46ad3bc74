"""Declines a rewrite that depends on a project-wide search of code that cannot be parsed."""

from compilefix.engine.candidates import Candidate
from compilefix.errors import RewriteDeclinedError
from compilefix.project.project import Project, UnparsedCodeError
from compilefix.project.scope import Scope
from compilefix.transforms.draft import Draft


def require_complete_searches(candidate: Candidate, alternative: int) -> None:
    """Decline if finding `candidate`, or writing its fix `alternative`, searches unparsed code.

    Analyses cache their results, so a search cannot be attributed to the rewrite that depends on
    it. The rule therefore runs again in a strict copy of the project, where such a search raises.
    """
    project = candidate.scope.project
    if not project.has_incomplete_search:
        return
    try:
        _repeat_fix(project.strict_copy, candidate, alternative)
    except UnparsedCodeError as error:
        del project.strict_copy  # the exception may have left an analysis half computed
        raise RewriteDeclinedError(str(error)) from None


def _repeat_fix(project: Project, candidate: Candidate, alternative: int) -> None:
    module = project.get_module(candidate.scope.module.path)
    assert module
    scope = module.definitions.get(candidate.scope.node, module.top)
    assert isinstance(scope, Scope)
    for match in candidate.rule.find(scope):
        if match.node is candidate.match.node and match.message == candidate.match.message:
            match.fixes[alternative](Draft(scope, match.node))
            return
    raise RewriteDeclinedError("it may depend on code that cannot be parsed")
