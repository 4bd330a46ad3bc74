"""Static checks for breakage that running the model cannot detect."""

import ast
from collections.abc import Iterator

from compilefix.analysis.callers import find_callers
from compilefix.analysis.constructions import get_construction
from compilefix.analysis.module_tree import require_child_addable
from compilefix.errors import RewriteDeclinedError
from compilefix.project.classes import Class
from compilefix.project.module import Module
from compilefix.project.scope import Scope
from compilefix.report import Finding
from compilefix.syntax.nodes import has_unpacking

RULE = "hazard"
NOT_SCRIPTABLE = (ast.Lambda, ast.Try, ast.NamedExpr)


def find_hazards(old: Module, new: Module) -> Iterator[Finding]:
    classes = {cls.name: cls for cls in old.classes}
    for cls in new.classes:
        if (before := classes.get(cls.name)) and cls.is_module:
            yield from _check_new_submodules(before, cls)
    functions = {str(function): function for function in old.functions}
    for function in new.functions:
        if earlier := functions.get(str(function)):
            yield from _check_callers(earlier, function)
            yield from _check_scriptability(earlier, function)


def _check_new_submodules(old: Class, new: Class) -> Iterator[Finding]:
    if not (init := new.methods.get("__init__")):
        return
    for node in init.find_nodes(ast.Attribute):
        name, value = init.get_own_attribute(node), init.get_assigned_value(node)
        if name and value and get_construction(init, value) and not any(old.find_stores(name)):
            try:
                require_child_addable(new)
            except RewriteDeclinedError as reason:
                message = f"{new.name} has a new submodule, {name}, but {reason}"
                yield Finding(
                    init.get_location(node), RULE, message, "call the layer's function instead"
                )


def _check_callers(old: Scope, new: Scope) -> Iterator[Finding]:
    """Report an incompatible signature change, unless every caller is known and updated."""
    old_names, new_names = ([p.arg for p in function.parameters] for function in (old, new))
    required = [p for p in new.parameters if not new.get_default(p)]
    if new_names[: len(old_names)] == old_names and len(required) <= len(old_names):
        return
    callers = find_callers(new)
    reasons = list(callers.unresolved_uses)
    for site in callers.sites:
        is_unpacked = isinstance(site.node, ast.Call) and has_unpacking(site.node)
        if not is_unpacked and not all(site.get_argument(new, p) for p in required):
            reasons.insert(0, f"{site.scope.get_location(site.node)} still uses the old signature")
    if reasons:
        message = f"the signature of {new} changed, but {reasons[0]}"
        yield Finding(
            new.get_location(new.node), RULE, message, "keep the signature, or update that code"
        )


def _check_scriptability(old: Scope, new: Scope) -> Iterator[Finding]:
    added = [
        node for kind in NOT_SCRIPTABLE if not old.find_nodes(kind) for node in new.find_nodes(kind)
    ]
    uses = new.project.find_mentions("script") if added else ()
    for scope, node in uses:
        if scope.get_qualified_name(node) == "torch.jit.script":
            message = f"TorchScript cannot compile this, and {scope.get_location(node)} uses it"
            yield Finding(
                new.get_location(added[0]),
                RULE,
                message,
                "use only syntax that TorchScript supports",
            )
            return
