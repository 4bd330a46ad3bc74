"""Replaces a layer that is constructed and called with a call of the layer's function."""

import ast
from collections.abc import Iterator

from compilefix.analysis.constructions import Construction
from compilefix.dataflow.definitions import is_rebound
from compilefix.dataflow.facts import is_proven_integer, is_proven_shape
from compilefix.dataflow.operations import is_factory_result
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import (
    bind_arguments,
    find_names,
    get_arguments,
    get_method_name,
    has_unpacking,
    is_literal,
    is_none,
    is_pure,
)
from compilefix.syntax.templates import build_expression, build_name
from compilefix.torch_model import layers
from compilefix.torch_model.layers import Layer
from compilefix.transforms.draft import Draft

BATCH_NORM = "torch.nn.functional.batch_norm"


def convert_to_functional(construction: Construction, draft: Draft) -> str:
    scope, layer, variable = construction.scope, construction.layer, construction.variable
    if not (layer and layer.function):
        raise RewriteDeclinedError(f"{construction.name} has no function that does the same")
    applications = construction.find_applications()
    if not all(map(construction.is_sole_callee, applications)):
        raise RewriteDeclinedError("its variable may hold another module too")
    if not applications or any(has_unpacking(call) or call.keywords for call in applications):
        raise RewriteDeclinedError("it is not called with plain positional inputs")
    require_pure_moves(construction)

    keywords, assignments = [], []
    for parameter, value, code in _convert_arguments(construction, layer):
        is_moved_early = variable and construction.moves and parameter in layers.BUFFERS
        can_defer = all(_can_defer_argument(construction, value, call) for call in applications)
        if is_moved_early or not can_defer:
            if not variable:
                raise RewriteDeclinedError(f"its {parameter} would be evaluated after its input")
            name = draft.create_variable(parameter, alternative=f"{variable.id}_{parameter}")
            assignments.append(t"{name} = {code}")
            code = build_name(name)
        keywords.append(_build_keyword(scope, layer, parameter, value, code))
    keywords += [ast.keyword(name, ast.Constant(value)) for name, value in layer.fixed_arguments]

    for call in applications:
        draft.replace(call, t"{layer.function}({call.args}, {keywords})")
    if assignments:
        draft.replace_statement(scope.get_statement(construction.call), assignments)
    elif variable:
        draft.remove(scope.get_statement(construction.call))
    return f"{construction.name} became a call of {draft.spell_name(layer.function)}"


def require_pure_moves(construction: Construction) -> None:
    if not all(
        is_pure(argument) for move in construction.moves for argument in get_arguments(move)
    ):
        raise RewriteDeclinedError("the arguments of its .to(...) may have effects")


def _convert_arguments(
    construction: Construction, layer: Layer
) -> Iterator[tuple[str, ast.expr, ast.expr]]:
    """Yield each parameter of the function, with the constructor's argument and the new code."""
    for parameter, value in bind_arguments(construction.call, layer.parameters).items():
        is_unused = parameter in layer.unused_parameters
        if parameter not in layer.parameters or (is_unused and not is_pure(value)):
            raise RewriteDeclinedError(
                f"the function has no parameter for the argument {parameter}"
            )
        is_batch_norm_size = parameter == "num_features" and layer.function == BATCH_NORM
        needs_weight = is_batch_norm_size and _has_tensors(construction, layer.parameters)
        if is_none(value) or (is_unused and not needs_weight):
            continue
        if needs_weight:  # without a weight, the statistics of a 16-bit input have 16 bits
            weight = build_expression(t"torch.ones({value})")
            yield "weight", value, _apply_moves(construction, weight)
        elif parameter in layers.BUFFERS and construction.moves:
            if not is_factory_result(construction.scope, value):
                raise RewriteDeclinedError(f"its {parameter} is moved with it, and may be None")
            yield parameter, value, _apply_moves(construction, value)
        else:
            yield parameter, value, value


def _apply_moves(construction: Construction, tensor: ast.expr) -> ast.expr:
    """Return `tensor` with the calls such as `.to(device)` that follow the constructor."""
    for move in construction.moves:
        tensor = build_expression(t"{tensor}.{get_method_name(move)}({move.args}, {move.keywords})")
    return tensor


def _build_keyword(
    scope: Scope, layer: Layer, parameter: str, value: ast.expr, code: ast.expr
) -> ast.keyword:
    """Return the argument that passes `code`, which holds the constructor's argument `value`."""
    size = layer.size_parameter
    if not size or parameter != size.name:
        return ast.keyword(parameter, code)
    if is_proven_integer(scope, value):
        repeated = t"({code},) * {size.repeat_count}" if size.repeat_count > 1 else t"({code},)"
        return ast.keyword(size.function_name, build_expression(repeated))
    if is_proven_shape(scope, value) or isinstance(value, ast.Tuple | ast.List):
        return ast.keyword(size.function_name, code)
    raise RewriteDeclinedError(f"cannot infer whether its {parameter} is an int or a tuple")


def _has_tensors(construction: Construction, parameters: tuple[str, ...]) -> bool:
    """Return whether a batch norm has a weight or statistics, which fix its dtype and device."""
    arguments = bind_arguments(construction.call, parameters)
    flags = [arguments.get(name, ast.Constant(True)) for name in ("affine", "track_running_stats")]
    constants = [flag.value for flag in flags if isinstance(flag, ast.Constant)]
    if not any(constants) and len(constants) < len(flags):
        raise RewriteDeclinedError("it may have no weight and no running statistics")
    return any(constants)


def _can_defer_argument(construction: Construction, value: ast.expr, call: ast.Call) -> bool:
    """Return whether `value` is the same when evaluated after the inputs of `call`."""
    scope = construction.scope
    if is_literal(value) or (not construction.variable and all(map(is_pure, call.args))):
        return True
    if not is_pure(value):
        return not construction.variable and _is_constant_tensor(scope, value)
    for node in ast.walk(value):
        attribute = scope.get_own_attribute(node)
        stores = scope.owner.find_stores(attribute) if scope.owner and attribute else ()
        if any(method.name != "__init__" for method, _ in stores):
            return False
    if construction.variable and any(
        isinstance(n, ast.Subscript | ast.Call) for n in ast.walk(value)
    ):
        return False  # a list or a tensor may be written to in between
    return not any(
        is_rebound(scope, name.id, construction.call, call) for name in find_names(value)
    )


def _is_constant_tensor(scope: Scope, node: ast.expr) -> bool:
    factories = ("torch.tensor", "torch.Tensor", "torch.FloatTensor", "torch.ones")
    is_factory_call = (
        isinstance(node, ast.Call) and scope.get_qualified_name(node.func) in factories
    )
    return isinstance(node, ast.Call) and is_factory_call and all(map(is_pure, get_arguments(node)))
