"""Gives a device parameter a default, and omits its argument where the model is exported."""

import ast

from compilefix.analysis.callers import CallSite, find_callers
from compilefix.analysis.modes import require_no_script
from compilefix.dataflow.observations import is_observed_as
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import is_docstring, is_none, is_pure
from compilefix.syntax.templates import build_if
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.draft import Draft


def add_device_default(parameter: ast.arg, draft: Draft) -> str:
    scope, name = draft.scope, parameter.arg
    require_no_script(scope)
    later_parameters = scope.parameters[scope.parameters.index(parameter) + 1 :]
    if scope.get_default(parameter) or not all(map(scope.get_default, later_parameters)):
        raise RewriteDeclinedError(
            f"{name} has a default already, or precedes a parameter without one"
        )
    if _may_be_none(scope, parameter):
        raise RewriteDeclinedError(f"{name} may be None already, with another meaning")
    exports = [site for site in find_callers(scope).sites if isinstance(site.node, ast.Tuple)]
    if not exports:
        raise RewriteDeclinedError(
            "no example and no call of torch.export passes its arguments as a literal tuple"
        )
    for site in exports:
        _omit_argument(site, site.get_argument(scope, parameter), draft.enter_scope(site.scope))
    # As a string, the union also works for an annotation that does not support `|`.
    annotation = parameter.annotation and ast.Constant(
        f"{ast.unparse(parameter.annotation)} | None"
    )
    draft.replace_item(
        parameter, [ast.arguments(args=[ast.arg(name, annotation)], defaults=[ast.Constant(None)])]
    )
    tensor = _find_reference_input(scope)
    first = next(statement for statement in scope.node.body if not is_docstring(statement))
    draft.insert_before(first, build_if(t"{name} is None", t"{name} = {tensor}.device"))
    return f"{name} defaults to the device of {tensor}"


def _may_be_none(scope: Scope, parameter: ast.arg) -> bool:
    """Return whether the function tests `parameter` for None, or a caller passes None."""
    for read in scope.find_reads(parameter.arg):
        match scope.get_parent(read):
            case ast.Compare(_, _, [ast.Constant(None)]) | ast.UnaryOp() | ast.BoolOp():
                return True
            case ast.If(test) | ast.IfExp(test) if test is read:
                return True
    return any(is_none(site.get_argument(scope, parameter)) for site in find_callers(scope).sites)


def _omit_argument(site: CallSite, argument: ast.expr | None, draft: Draft) -> None:
    is_device = argument and (
        is_pure(argument) or site.scope.get_qualified_name(getattr(argument, "func", argument))
    )
    container = site.scope.get_parent(argument) if argument and is_device else None
    if isinstance(container, ast.Tuple) and argument is container.elts[-1]:
        draft.replace(container, ast.Tuple(container.elts[:-1]))
    elif isinstance(container, ast.Dict):
        items = {key: value for key, value in site.named if value is not argument}
        draft.replace(
            container, ast.Dict([ast.Constant(key) for key in items], list(items.values()))
        )
    else:
        raise RewriteDeclinedError(
            f"the device cannot be omitted at {site.scope.get_location(site.node)}"
        )


def _find_reference_input(scope: Scope) -> str:
    """Return the input whose device is the default. A moved input may be on another device."""
    tensors = [
        p for p in scope.parameters if is_observed_as(scope, p, TENSOR) and not scope.get_default(p)
    ]
    reads = (read for parameter in scope.parameters for read in scope.find_reads(parameter.arg))
    for read in reads:
        use = scope.get_parent(read)
        while isinstance(use, ast.Subscript):
            use = scope.get_parent(use)
        if isinstance(use, ast.Attribute) and use.attr in ("to", "cuda", "cpu"):
            raise RewriteDeclinedError(f"line {read.lineno} moves {read.id} to another device")
    if not tensors:
        raise RewriteDeclinedError(
            "there is no required tensor input from which to take the device"
        )
    return tensors[0].arg
