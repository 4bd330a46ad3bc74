"""A method such as `train_step` is called on the result of `torch.compile(model)`.

The wrapper compiles only `model(...)`. Its other methods are those of the original, in which `self`
is not compiled, so nothing is captured and nothing warns.

`model.compile()` compiles the module in place, so its own methods reach the compiled code too.
The `state_dict` loses the wrapper's `_orig_mod.` prefix, so this needs `--unsafe-fixes`. No example
runs a training script, so it is written only with `--no-validate`.
"""

import ast
import re
from collections.abc import Iterator
from functools import partial

from compilefix.analysis.origins import infer_classes
from compilefix.errors import RewriteDeclinedError
from compilefix.project.call_graph import find_reachable_scopes
from compilefix.project.classes import Class
from compilefix.project.project import Project
from compilefix.project.scope import Scope
from compilefix.protocol.allowances import Allowance
from compilefix.rules.rule import Match
from compilefix.source.file import Span
from compilefix.syntax.nodes import (
    get_arguments,
    get_last_name,
    has_unpacking,
    is_literal,
    is_same_code,
)
from compilefix.torch_model.layers import RETURNS_SELF
from compilefix.transforms.draft import Draft

EXAMPLE = """
import torch
from torch import nn


class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x).relu()

    def train_step(self, x):
        return self(x).square().mean()


def train(x):
    model = torch.compile(Net(4, 4))
    return model.train_step(x)
"""

MODULE_METHOD = re.compile(
    r"forward|apply|compile|to_empty|zero_grad|share_memory|add_module|(register|get|set)_\w+"
    r"|(load_)?state_dict|(named_)?(parameters|buffers|children|modules)|_\w+"
)


def scopes(project: Project) -> Iterator[Scope]:
    for path in project.focus:
        source = project.get_source(path)
        if source and "compile(" in source.text and (module := project.get_module(path)):
            yield from module.find_scopes(r"compile\(")


def find(scope: Scope) -> Iterator[Match]:
    for call in scope.find_nodes(ast.Call):
        is_compile = call.args and get_last_name(call.func) == "compile"
        if not (is_compile and scope.get_qualified_name(call.func) == "torch.compile"):
            continue
        target = scope.get_assignment_target(call)
        for user, use in _find_method_calls(scope, target) if target else ():
            name = get_last_name(use.func) or ""
            methods = _resolve_methods(scope, call.args[0], name)
            if target and (
                any(map(_may_run_model, methods))
                if methods
                else _is_likely_model_run(scope, target, user, use)
            ):
                yield Match(
                    call,
                    f"{ast.unparse(target)}.{name}() runs the model that is not compiled",
                    "call the module's own compile(), or compile that method",
                    [partial(_compile_in_place, call, target, methods)],
                )
                break


def _find_method_calls(scope: Scope, target: ast.expr) -> Iterator[tuple[Scope, ast.Call]]:
    for user, use in _find_target_uses(scope, target):
        method = user.get_parent(use)
        if isinstance(method, ast.Attribute) and (call := user.get_call(method)):
            is_builtin = method.attr in RETURNS_SELF or MODULE_METHOD.fullmatch(method.attr)
            if not is_builtin:
                yield user, call


def _resolve_methods(scope: Scope, model: ast.expr, name: str) -> list[Scope]:
    """Return the project's methods that `model.name` may be; none for a library's method."""
    if inferred_classes := infer_classes(scope, model):
        classes = [kind for kind in inferred_classes if isinstance(kind, Class)]
        return [method for cls in classes if (method := cls.get_method(name))]
    classes = [c for module in scope.project.find_modules(rf"def {name}\(") for c in module.classes]
    return [cls.methods[name] for cls in classes if name in cls.methods and cls.is_module]


def _may_run_model(method: Scope) -> bool:
    return _has_self_call(method) or any(
        f.name == "forward" for f in _find_reachable_methods(method)
    )


def _has_self_call(method: Scope) -> bool:
    return any(
        any(map(f.get_call, f.find_reads(f.self_name or "")))
        for f in _find_reachable_methods(method)
    )


def _find_reachable_methods(method: Scope) -> list[Scope]:
    return [function for function in find_reachable_scopes([method]) if function.owner]


def _is_likely_model_run(scope: Scope, target: ast.expr, user: Scope, call: ast.Call) -> bool:
    """Return whether `call` has inputs, and its result is used or `target` is never called."""
    is_result_used = not isinstance(user.get_parent(call), ast.Expr)
    has_only_methods = all(
        isinstance(other.get_parent(use), ast.Attribute) or use is target
        for other, use in _find_target_uses(scope, target)
    )
    has_inputs = not all(map(is_literal, get_arguments(call)))
    return has_inputs and (is_result_used or has_only_methods)


def _find_target_uses(scope: Scope, target: ast.expr) -> Iterator[tuple[Scope, ast.expr]]:
    if isinstance(target, ast.Name):
        statement_end = Span.from_node(scope.get_statement(target))[2:]
        yield from (
            (scope, read)
            for read in scope.find_reads(target.id)
            if Span.from_node(read)[:2] >= statement_end
        )
    elif scope.owner and (name := scope.get_own_attribute(target)):
        for method in scope.owner.methods.values():
            nodes = method.find_nodes(ast.Attribute)
            yield from ((method, node) for node in nodes if method.get_own_attribute(node) == name)


def _compile_in_place(call: ast.Call, target: ast.expr, methods: list[Scope], draft: Draft) -> str:
    scope = draft.scope
    draft.require_torch((2, 2), "a module has no compile()")
    if has_unpacking(ast.Call(call.func, call.args, [])) or len(call.args) > 1:
        raise RewriteDeclinedError("its arguments cannot be determined statically")
    if methods and not any(map(_has_self_call, methods)):
        raise RewriteDeclinedError(
            f"{methods[0]} calls forward itself, which compile() leaves uncompiled"
        )
    for user, use in _find_target_uses(scope, target):
        if get_last_name(user.get_parent(use)) == "forward":
            raise RewriteDeclinedError(
                f"the forward at {user.get_location(use)} would no longer be compiled"
            )
    for module in scope.project.find_code("_orig_mod"):
        raise RewriteDeclinedError(f"{module.path.name} relies on the wrapper's _orig_mod")
    draft.allow(Allowance.NEW_STATE_KEYS)
    [model] = call.args
    code = [] if is_same_code(model, target) else [t"{target} = {model}"]
    code.append(t"{target}.compile({call.keywords})")
    draft.replace_statement(scope.get_statement(call), code)
    return "the module is compiled in place"
