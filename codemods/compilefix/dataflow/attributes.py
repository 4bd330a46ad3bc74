"""The values that the project assigns to the attributes of a module, and so its layers' classes."""

import ast
from collections.abc import Iterator

from compilefix.dataflow.definitions import get_definition
from compilefix.dataflow.observations import is_observed_floating
from compilefix.project.classes import Class
from compilefix.project.project import cache_per_project
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import get_keyword, get_method_name, get_string, split_method_call
from compilefix.torch_model.layers import LAYERS, RETURNS_SELF, has_weights, may_return_argument
from compilefix.torch_model.types import PARAMETER_TYPES, TENSOR_FACTORIES

type AttributeValue = tuple[Scope, ast.expr | None]
"""An assigned expression with its function. None stands for an unknown value."""


@cache_per_project
def find_attribute_values(
    scope: Scope, node: ast.expr, with_updates: bool = True
) -> list[AttributeValue]:
    """Return each value that the project may assign to `node`; none unless that is `self.name`."""
    if not (scope.owner and (name := scope.get_own_attribute(node))):
        return []
    family = scope.owner.related_classes
    values: list[AttributeValue] = [
        (other, other.get_assigned_value(store))
        for other, store in scope.project.find_mentions(name)
        if isinstance(store, ast.Attribute) and not isinstance(store.ctx, ast.Load)
        if other.owner in family or not other.get_own_attribute(store)
        if with_updates or not isinstance(other.get_parent(store), ast.AugAssign)
    ]
    for method in (method for cls in family for method in cls.methods.values()):
        values += [(method, buffer) for buffer in find_registered_buffers(method, name)]
    return values


def find_registered_buffers(method: Scope, name: str) -> Iterator[ast.expr]:
    """Yield the `tensor` of each `register_buffer(name, tensor)` in `method`."""
    for call in method.find_nodes(ast.Call):
        is_buffer = get_method_name(call) == "register_buffer" and len(call.args) > 1
        if is_buffer and get_string(call.args[0]) == name:
            yield call.args[1]


def get_layer_class(scope: Scope, node: ast.expr) -> str | None:
    """Return the class of `torch.nn` that every assignment to the attribute `node` constructs."""
    names = {get_constructed_class(*value) for value in find_attribute_values(scope, node)}
    return names.pop() if len(names) == 1 else None


def get_constructed_class(scope: Scope, value: ast.expr | None) -> str | None:
    """Return `Linear` for `nn.Linear(...).to(device)`."""
    while (call := split_method_call(value)) and call[1] in RETURNS_SELF:
        value = call[0]
    name = scope.get_qualified_name(value.func) if isinstance(value, ast.Call) else None
    namespace, _, cls = (name or "").rpartition(".")
    return cls if namespace == "torch.nn" else None


def is_constructed_with_weights(scope: Scope, layer: ast.expr) -> bool:
    """Return whether the class of `scope` assigns only layers with weights to `layer`.

    It does not search the project, which keeps `check` fast.
    """
    name = scope.get_own_attribute(layer)
    return name is not None and scope.owner is not None and _has_weights(scope.owner, name)


@cache_per_project
def _has_weights(cls: Class, name: str) -> bool:
    values = [(method, method.get_assigned_value(s)) for method, s in cls.find_stores(name)]
    return bool(values) and all(constructs_weighted_layer(*value) for value in values)


def constructs_weighted_layer(scope: Scope, value: ast.expr | None) -> bool:
    """A `Sequential` counts if it lists only layers of `torch.nn`, and starts with such a one."""
    name = get_constructed_class(scope, value)
    if name == "Sequential" and isinstance(value, ast.Call) and value.args:
        members = [get_constructed_class(scope, member) for member in value.args]
        return has_weights(members[0]) and all(has_weights(m) or m in LAYERS for m in members)
    return has_weights(name)


def is_allocating_layer(scope: Scope, layer: ast.expr) -> bool:
    """Return whether `layer` is constructed with weights, and no code makes it an identity."""
    return is_constructed_with_weights(scope, layer) and not may_return_input(scope, layer)


def may_return_input(scope: Scope, layer: ast.expr) -> bool:
    """Return whether some assignment to the attribute `layer` makes it return its argument."""
    return any(
        may_return_argument(get_constructed_class(owner, part))
        for owner, value in find_attribute_values(scope, layer)
        for part in ([value.body, value.orelse] if isinstance(value, ast.IfExp) else [value])
    )


def is_never_in_place(scope: Scope, layer: ast.expr) -> bool:
    """Return whether the attribute `layer` always holds a torch layer that preserves its input."""
    values = find_attribute_values(scope, layer)
    return bool(get_layer_class(scope, layer)) and all(_preserves_input(*v) for v in values)


def _preserves_input(scope: Scope, value: ast.expr | None) -> bool:
    name = get_constructed_class(scope, value)
    if not (name and isinstance(value, ast.Call)):
        return False
    if name == "Sequential":
        return _preserves_input(scope, next(iter(value.args), None))
    may_be_in_place = value.args or get_keyword(value, "inplace")
    return has_weights(name) or not (may_return_argument(name) or may_be_in_place)


def is_tensor_attribute(scope: Scope, node: ast.expr) -> bool:
    """Return whether the project assigns only tensors to the attribute `node`.

    Code outside the project may assign a number, so a guard still tests such an attribute.
    """
    values = find_attribute_values(scope, node, False)
    return bool(values) and all(_constructs_tensor(*value) for value in values)


def _constructs_tensor(scope: Scope, value: ast.expr | None) -> bool:
    name = scope.get_qualified_name(value.func) if isinstance(value, ast.Call) else None
    return name in PARAMETER_TYPES or name in TENSOR_FACTORIES


def may_be_parameter(scope: Scope, node: ast.expr) -> bool:
    """Return whether some configuration may train the attribute `node`."""
    for owner, value in find_attribute_values(scope, node, False):
        is_argument = isinstance(value, ast.Name) and isinstance(
            get_definition(owner, value), ast.arg
        )
        if is_argument and is_observed_floating(scope, node):
            return True
        if value and any(_constructs_trainable(owner, part) for part in ast.walk(value)):
            return True
    return False


def _constructs_trainable(scope: Scope, node: ast.AST) -> bool:
    if not (isinstance(node, ast.Call) and scope.get_qualified_name(node.func) in PARAMETER_TYPES):
        return False
    flag = get_keyword(node, "requires_grad") or next(iter(node.args[1:]), None)
    return not (isinstance(flag, ast.Constant) and flag.value is False)
