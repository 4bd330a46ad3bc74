"""Replaces a loss of torch that checks tensor values in Python with one that can be captured."""

import ast

from compilefix.analysis.modes import require_no_script
from compilefix.dataflow.attributes import get_layer_class
from compilefix.dataflow.operations import is_observed_tensor
from compilefix.errors import RewriteDeclinedError
from compilefix.syntax.nodes import bind_arguments, quote_code
from compilefix.syntax.templates import build_keywords, build_name, copy_tree
from compilefix.transforms.assertions import build_unsafe_assertion
from compilefix.transforms.draft import Draft
from compilefix.transforms.effects.checks import (
    build_outlined_raise,
    require_host_check,
    require_no_handler,
)
from compilefix.transforms.forks.mode_tests import build_mode_query

GAUSSIAN_NLL_LOSS = "torch.nn.functional.gaussian_nll_loss"
OPTIONS = ("full", "eps", "reduction")
NEGATIVE_VARIANCE = "var has negative entry/entries"
HOOK_REGISTRATIONS = r"\bregister_\w*(forward|backward)\w*_hook\b"


def replace_gaussian_nll_loss(call: ast.Call, is_on_host: bool, draft: Draft) -> str:
    """With `is_on_host`, a custom operator raises the original exception in compiled runs."""
    scope = draft.scope
    variance = bind_arguments(call, ("input", "target", "var", *OPTIONS)).get("var")
    if not (call.args and variance and is_observed_tensor(scope, variance)):
        raise RewriteDeclinedError("its variance was not observed to be a tensor")
    require_no_handler(scope, scope.get_statement(call), build_name("ValueError"))
    require_no_script(scope)
    if scope.get_qualified_name(call.func) != GAUSSIAN_NLL_LOSS:
        _pass_layer_options(draft, call)
        for module in scope.project.find_code(HOOK_REGISTRATIONS) if is_on_host else ():
            raise RewriteDeclinedError(f"{module.path.name} may register a hook on the loss")
    if is_on_host:
        require_host_check(draft, variance)
    name = _define_loss(draft.enter_scope(draft.module.top), is_on_host)
    if name in scope.bindings:
        raise RewriteDeclinedError(f"the name {name} has another meaning here")
    draft.replace(call.func, build_name(name))
    return "captured runs compute the loss's formula and check its variance; ONNX drops the check"


def _pass_layer_options(draft: Draft, call: ast.Call) -> None:
    layer = call.func
    if get_layer_class(draft.scope, layer) != "GaussianNLLLoss":
        raise RewriteDeclinedError(
            f"{quote_code(layer)} may be another loss in another configuration"
        )
    options = {option: t"{copy_tree(layer)}.{option}" for option in OPTIONS}
    draft.add_arguments(call, build_keywords(**options))


def _define_loss(draft: Draft, is_on_host: bool) -> str:
    """Define the replacement and return its name. One file may need both variants."""
    if is_on_host:
        name, failure = "_gaussian_nll_loss", t"raise ValueError({NEGATIVE_VARIANCE!r})"
        check = build_outlined_raise(draft, t"(var < 0).any()", failure, NEGATIVE_VARIANCE)
    else:
        name = "_gaussian_nll_loss_async"
        check = build_unsafe_assertion(draft, t"~(var < 0).any()", NEGATIVE_VARIANCE)
    draft.define_function(t"""
        def {name}(mean, target, var, full=False, eps=1e-6, reduction="mean"):
            # torch's loss, with a check of `var` that stays in a captured graph.
            if {build_mode_query(draft)} and torch.is_tensor(var) and var.is_floating_point():
                {check}
                return helpers.compute_gaussian_nll(mean, target, var, full, eps, reduction)
            return {GAUSSIAN_NLL_LOSS}(mean, target, var, full, eps, reduction)
    """)
    return name
