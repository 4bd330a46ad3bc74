"""Defines functions that Dynamo calls without tracing their bodies."""

import ast
import hashlib
from collections.abc import Mapping, Sequence

from compilefix.editing.edits import expand_source_tokens
from compilefix.errors import RewriteDeclinedError
from compilefix.project.module import Module
from compilefix.syntax.templates import (
    Statements,
    build_expression,
    build_keywords,
    build_name,
    build_statements,
)
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.draft import Draft

PASSABLE = (TENSOR, "builtins.int", "builtins.float", "builtins.bool", "builtins.str")
BY_VALUE_PICKLERS = r"(import|from) (cloudpickle|dill|ray|dask|submitit|joblib|pyspark)\b"


def define_for_tracing(
    draft: Draft, name: str, parameters: ast.arguments, body: Statements
) -> None:
    """Define the function `name`, which Dynamo runs while tracing and treats as a constant."""
    draft.require_torch((2, 1), "Dynamo cannot evaluate a function while tracing")
    decorator = build_name("torch.compiler.assume_constant_result")
    draft.define_function(ast.FunctionDef(name, parameters, build_statements(body), [decorator]))


def define_operator(
    draft: Draft, stem: str, types: Mapping[str, str], body: Statements, written: Sequence[str] = ()
) -> str:
    """Define a custom operator that runs `body` for its writes or effects, and return its name.

    `types` maps each parameter to one of `PASSABLE`, and `written` lists those that `body` mutates.
    Two operators of one qualified name silently replace each other. So the namespace comes from
    the importing module's `__name__`, and the name has a digest of the code.
    """
    module, top = draft.module, draft.enter_scope(draft.module.top)
    _require_no_pickling_by_value(module)
    parameters = ast.arguments(args=[ast.arg(p, build_name(cls)) for p, cls in types.items()])
    function = ast.FunctionDef(stem, parameters, build_statements(body), [], ast.Constant(None))
    text = expand_source_tokens(top.render_statements(function), module.source)
    function.name = name = f"{stem}_{hashlib.sha256(text.encode()).hexdigest()[:6]}"
    mutated = ast.Tuple([ast.Constant(parameter) for parameter in written])
    # The operator reads values on the host, so a CUDA graph must not replay it.
    options = build_keywords(mutates_args=mutated, tags=t"(torch.Tag.cudagraph_unsafe,)")
    decorator = t"torch.library.custom_op({_build_qualified_name(name)}, {options})"
    function.decorator_list = [build_expression(decorator)]
    code: list[Statements] = [function]
    if not written:  # without an effect, the call would be removed as dead code
        code.append(t"{name}.register_fake(lambda *_: None)")
        code.append(t"{name}.register_effect(torch.library.EffectType.ORDERED)")
    draft.add_top_level_code(code)
    return name


def _build_qualified_name(name: str) -> ast.expr:
    namespace = ast.FormattedValue(build_expression(t"__name__.encode().hex()"), -1)
    return ast.JoinedStr([ast.Constant("module_"), namespace, ast.Constant(f"::{name}")])


def _require_no_pickling_by_value(module: Module) -> None:
    """cloudpickle serialises a script's classes with their globals, and fails on an operator."""
    is_script = module.path.suffix != ".py" or module.has_code("__main__")
    for other in module.project.find_code(BY_VALUE_PICKLERS) if is_script else ():
        raise RewriteDeclinedError(
            f"{other.path.name} may pickle this script's classes, and so the operator"
        )
