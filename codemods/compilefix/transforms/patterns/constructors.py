"""Replaces the legacy tensor constructors with functions that can be traced."""

import ast

from compilefix.dataflow.definitions import resolve_value
from compilefix.dataflow.observations import is_observed_as
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import get_last_name, has_unpacking, is_pure
from compilefix.syntax.templates import Expression, build_keywords
from compilefix.torch_model.types import ARRAY, NUMBERS, TENSOR
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.assumptions import Aspect
from compilefix.transforms.forks.regions import add_fork

DTYPES = {
    "torch.FloatTensor": "float32",
    "torch.DoubleTensor": "float64",
    "torch.HalfTensor": "float16",
    "torch.LongTensor": "int64",
    "torch.IntTensor": "int32",
    "torch.ByteTensor": "uint8",
    "torch.BoolTensor": "bool",
}
LEGACY_CONSTRUCTORS = frozenset({TENSOR, *DTYPES})
ARRAY_FACTORIES = {
    f"numpy.{name}" for name in ("array", "arange", "linspace", "zeros", "ones", "eye", "stack")
}
DEFAULT_DEVICE_SETTERS = r"set_default_(tensor_type|device)|with torch\.device"


def holds_tensors(scope: Scope, data: ast.expr) -> bool:
    return any(TENSOR in value.holds for value in scope.get_observations(data))


def replace_constructor(call: ast.Call, name: str, draft: Draft) -> str:
    """Replace `call` of the constructor `name`, which has one positional argument."""
    scope, [data] = draft.scope, call.args
    options = _build_options(scope, call, name)
    if holds_tensors(scope, data):
        function = "torch.stack"
        draft.replace(call, _build_stack(draft, data, options))
    else:
        # Like the constructor, as_tensor shares the memory of an array.
        function = "torch.as_tensor" if is_observed_as(scope, data, ARRAY) else "torch.tensor"
        draft.replace(call, t"{function}({data}, {options})")
    # A constructor reads a number as a size, so an argument of unproven type needs a guard.
    if not _is_numpy_result(scope, data):
        draft.assume(data, aspects=Aspect.TYPE)
        add_fork(draft, [call])
    return f"{name} became {function}"


def _build_options(scope: Scope, call: ast.Call, name: str) -> list[ast.keyword]:
    """Return the `dtype` and `device` arguments that reproduce the result of `call`."""
    if has_unpacking(call) or any(k.arg not in ("dtype", "device") for k in call.keywords):
        raise RewriteDeclinedError("it has other options than dtype and device")
    if not all(is_pure(keyword.value) for keyword in call.keywords):
        raise RewriteDeclinedError("its options would be evaluated more than once")
    options: dict[str, Expression] = {k.arg: k.value for k in call.keywords if k.arg}
    observed = scope.get_observations(call.args[0])
    if name == TENSOR:
        options["dtype"] = t"torch.get_default_dtype()"
    elif name in DTYPES:
        options["dtype"] = t"torch.{DTYPES[name]}"
    elif "dtype" not in options and any(value.holds != {TENSOR} for value in observed):
        raise RewriteDeclinedError("its dtype depends on all of the values together")
    if name not in DTYPES and "device" not in options:
        for module in scope.project.find_code(DEFAULT_DEVICE_SETTERS):
            raise RewriteDeclinedError(
                f"{module.path.name} may give it another device than the CPU"
            )
    options.setdefault("device", ast.Constant("cpu"))
    return build_keywords(**options)


def _build_stack(draft: Draft, data: ast.expr, options: list[ast.keyword]) -> Expression:
    scope = draft.scope
    if any(value.holds - {TENSOR, *NUMBERS} for value in scope.get_observations(data)):
        raise RewriteDeclinedError("the list is nested")
    if not isinstance(resolve_value(scope, data), ast.List | ast.Tuple):
        raise RewriteDeclinedError("the list may be empty or nested in another call")
    if isinstance(data, ast.Name):
        draft.assume_condition(t"len({data}) > 0")
    item = draft.create_variable("value")
    scalar = t"torch.as_tensor({item}, {options}).reshape(())"
    return t"torch.stack([{scalar} for {item} in {data}]).detach()"


def _is_numpy_result(scope: Scope, data: ast.expr) -> bool:
    value = resolve_value(scope, data)
    return isinstance(value, ast.Call) and scope.get_qualified_name(value.func) in ARRAY_FACTORIES


def replace_resize(call: ast.Call, tensor: ast.expr, draft: Draft) -> str:
    """Replace `call`, which is `tensor.new().resize_(...)` or `tensor.new().resize_as_(...)`."""
    if isinstance(tensor, ast.Attribute) and tensor.attr == "data":
        tensor = tensor.value
    size: Expression = ast.Tuple(call.args)
    if get_last_name(call.func) == "resize_as_":
        size = t"{call.args[0]}.shape"
    elif len(call.args) == 1 and not has_unpacking(call):
        size = call.args[0]
    draft.replace(call, t"{tensor}.new_empty({size})")
    return "the tensor is created with new_empty"
