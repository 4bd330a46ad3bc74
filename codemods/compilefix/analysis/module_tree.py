"""Decides whether adding a submodule to a class changes the behaviour of the project."""

import ast
import re
from collections.abc import Iterator

from compilefix.analysis.child_evaluation import (
    ABSENT_ATTRIBUTES,
    PARAMETRIC_CLASS_NAME,
    is_callback_harmless,
)
from compilefix.analysis.child_uses import TRAVERSALS, CollectionUse
from compilefix.analysis.origins import find_origins, infer_classes
from compilefix.dataflow.definitions import resolve_value
from compilefix.errors import RewriteDeclinedError
from compilefix.project.classes import NN_MODULE, Class, find_base_initialisation
from compilefix.project.project import MODEL_WORDS, Project, cache_per_project
from compilefix.project.scope import Scope
from compilefix.source.file import format_path
from compilefix.syntax.nodes import get_arguments, get_last_name, get_string, is_name, is_super
from compilefix.torch_model.layers import RETURNS_SELF

TRAVERSAL_ATTRIBUTES = (*TRAVERSALS, "_modules", "apply")
RECURSIVE_TRAVERSALS = ("modules", "named_modules", "apply")
TRAVERSAL_PATTERN = (
    r"""\.\s*(named_)?children\b|(?<!sys)\.\s*(named|)_?modules\b|\.\s*apply\s*\("""
    r"""|["'](named_children|named_modules|children|_?modules)["']|\bdir\("""
)
TORCH_BASE_CLASSES = (
    {"ReLU6": ["Hardtanh"], "NLLLoss2d": ["NLLLoss"]}
    | {f"ZeroPad{rank}d": [f"ConstantPad{rank}d"] for rank in (1, 2, 3)}
    | {f"Upsampling{mode}2d": ["Upsample"] for mode in ("Nearest", "Bilinear")}
)
"""The public base classes of the layers that have one."""
PICKLERS = re.compile(r"torch\.save|(c?_?pickle|cloudpickle|dill|joblib)\.dumps?")
UNPICKLERS = re.compile(r"torch\.load|(c?_?pickle|cloudpickle|dill|joblib)\.loads?")
PICKLING_PATTERNS = (r"(save|dumps?|loads?)\(", r"torch|pickle|dill|joblib")
MODEL_NAME = re.compile(r"(^|_)(self|model|net|network|module|ema|encoder|decoder|backbone)$", re.I)
STATE_METHODS = ("__getattr__", "__setattr__", "__getstate__", "__setstate__", "__reduce__")


def require_child_addable(cls: Class) -> None:
    """Decline unless adding a submodule to `cls` has no observable effect."""
    if reason := _find_child_hazard(cls):
        raise RewriteDeclinedError(reason)


@cache_per_project
def _find_child_hazard(cls: Class) -> str | None:
    for relative in cls.related_classes:
        if state_methods := [name for name in STATE_METHODS if name in relative.methods]:
            return f"{relative.name} defines {state_methods[0]}"
    for descendant in cls.descendants:
        if (init := descendant.methods.get("__init__")) and not _has_constructor_call(init, cls):
            return f"the subclass {descendant.name} may skip its __init__"
    return next(iter(find_unnamed_uses(cls)), None)


def find_unnamed_uses(cls: Class) -> list[str]:
    """Return the ways in which children of `cls` may be used other than by attribute name."""
    bases = sorted(
        {base for relative in cls.related_classes for base in relative.external_bases} - {NN_MODULE}
    )
    reasons = [f"the base class {base} may treat every child as a layer" for base in bases]
    for scope, node, is_recursive in _list_unsafe_traversals(cls.project, _has_children(cls)):
        if is_recursive or _may_be_instance(scope, node, cls):
            reasons.append(
                f"{scope.get_location(node)} may depend on the order or number of submodules"
            )
    for scope, node in _list_pickled_models(cls.project):
        reasons.append(f"{scope.get_location(node)} pickles whole models")
    for patterns in ((TRAVERSAL_PATTERN, MODEL_WORDS), PICKLING_PATTERNS):
        if path := cls.project.files.find_unparsed_code(*patterns):
            reasons.append(
                f"{format_path(path)} has code that cannot be parsed, and may use submodules"
            )
    return reasons


@cache_per_project
def is_layer_selected(project: Project, layer: str) -> bool:
    """Return whether the project selects modules of the class `layer` by type or by attribute."""
    definitions = (c for m in project.find_modules(rf"class\s+{layer}\b") for c in m.classes)
    lineage = [base for cls in definitions if cls.name == layer for base in cls.self_and_ancestors]
    names = {layer, *(cls.name for cls in lineage)}
    names |= {base.rpartition(".")[2] for cls in lineage for base in cls.external_bases} - {
        "Module"
    }
    names |= {base for name in names for base in TORCH_BASE_CLASSES.get(name, ())}
    attributes = {
        name
        for name in ABSENT_ATTRIBUTES
        if any(name in cls.methods or any(cls.find_stores(name)) for cls in lineage)
    }
    if any(name.endswith("Loss") for name in names):
        attributes.add("weight")
    if any(_is_probed(project, attribute) for attribute in sorted(attributes)):
        return True
    fragment = PARAMETRIC_CLASS_NAME.search(layer) if lineage else None
    if fragment and _is_selected_by_name(project, rf"""["']{fragment[0]}"""):
        return True
    return any(_is_selected_by_type(project, name) for name in sorted(names) if name.isidentifier())


def _is_probed(project: Project, attribute: str) -> bool:
    """Return whether the project tests for `attribute` with `hasattr` or `getattr`."""
    return any(
        get_last_name(call.func) in ("hasattr", "getattr")
        and attribute in map(get_string, call.args)
        for scope in project.find_scopes(rf"""["']{attribute}["']""", r"attr\(")
        for call in scope.find_nodes(ast.Call)
    )


def _is_selected_by_name(project: Project, pattern: str) -> bool:
    """Return whether a function reads `__name__`, and has a string that matches `pattern`."""
    scopes = project.find_scopes(pattern)
    return any(
        "__name__" in scope.nodes_by_name and scope.module.has_code(pattern) for scope in scopes
    )


def _is_selected_by_type(project: Project, class_name: str) -> bool:
    if _is_selected_by_name(project, rf"""\b{class_name}\b["']"""):
        return True
    return any(_may_select(*mention) for mention in project.find_mentions(class_name))


def _may_select(scope: Scope, node: ast.expr, is_table: bool = False) -> bool:
    """Return whether the type or table of types `node` may be compared or used in a traversal."""
    if scope.get_call(node):
        return False
    if scope.function and any(name in scope.nodes_by_name for name in TRAVERSAL_ATTRIBUTES):
        return True
    displays = ast.Tuple | ast.List | ast.Set | ast.Dict | ast.keyword | ast.BinOp
    user = next((o for o in scope.get_ancestors(node) if not isinstance(o, displays)), None)
    if isinstance(user, ast.Call):
        return not isinstance(scope.resolve_symbol(user.func), Class)
    if isinstance(user, ast.Assign | ast.AnnAssign) and not is_table:
        targets = user.targets if isinstance(user, ast.Assign) else [user.target]
        uses = (
            use for t in targets for use in scope.project.find_mentions(get_last_name(t) or "_")
        )
        return any(_may_select(*use, is_table=True) for use in uses)
    return isinstance(user, ast.Compare) and not is_table


def _has_constructor_call(init: Scope, ancestor: Class) -> bool:
    """Return whether the subclass constructor `init` calls that of `ancestor`."""
    statement = find_base_initialisation(init)
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Call(args=[])))):
            return True
        case ast.Expr(ast.Call(ast.Attribute(ast.Call(args=[start, _])))):
            return init.resolve_symbol(start) is init.owner
        case ast.Expr(ast.Call(ast.Attribute(base))):
            return (
                isinstance(base_class := init.resolve_symbol(base), Class)
                and ancestor in base_class.self_and_ancestors
            )
    return False


def _has_children(cls: Class) -> bool:
    """Return whether `__init__` always stores a layer, which then precedes the new child."""
    init = cls.get_method("__init__")
    for statement in init.node.body if init else ():
        match statement:
            case ast.Assign([target], ast.Call(callee)) if init and init.get_own_attribute(target):
                symbol = init.resolve_symbol(callee)
                if isinstance(symbol, Class) and symbol.is_module:
                    return True
                if re.fullmatch(r"torch\.nn\.(?!Buffer|\w*Parameter$)[A-Z]\w+", str(symbol)):
                    return True
    return False


def _may_be_instance(scope: Scope, node: ast.expr, cls: Class) -> bool:
    """Return False only if `node` is `self` of an unrelated class, or a model of a library."""
    if is_name(node, scope.self_name) or (is_super(node) and scope.owner):
        return scope.owner in cls.related_classes
    value = resolve_value(scope, node)
    constructor = scope.get_qualified_name(value.func) if isinstance(value, ast.Call) else None
    return not re.match(r"torchvision\.models\.|torch\.nn\.Sequential$", constructor or "")


@cache_per_project
def _list_unsafe_traversals(
    project: Project, has_children: bool
) -> list[tuple[Scope, ast.expr, bool]]:
    """Return each access to submodules that is not known to ignore an additional child.

    An entry has the scope, the module expression, and whether the access reaches descendants.
    """
    found: list[tuple[Scope, ast.expr, bool]] = []
    for scope in project.find_scopes(TRAVERSAL_PATTERN, MODEL_WORDS):
        use = CollectionUse(scope, has_children)
        for node in scope.find_nodes(ast.Attribute):
            if (
                node.attr in TRAVERSAL_ATTRIBUTES
                and _is_traversal(scope, node)
                and not _is_harmless(use, node)
            ):
                found.append((scope, node.value, node.attr in RECURSIVE_TRAVERSALS))
        found += [
            (scope, node, is_recursive) for node, is_recursive in _find_reflective_traversals(scope)
        ]
    return found


def _is_traversal(scope: Scope, node: ast.Attribute) -> bool:
    """Return False where `node` is a namesake, such as `sys.modules` or `Function.apply`."""
    owner, call = scope.resolve_symbol(node.value), scope.get_call(node)
    if owner == NN_MODULE or (isinstance(owner, Class) and owner.is_module):
        return True
    # An object that is imported from outside the project may be a model, but a class is not one.
    may_be_model = isinstance(owner, str) and owner.rpartition(".")[2].islower() and "." in owner
    if owner is not None and not may_be_model:
        return False
    if node.attr == "_modules":
        return True
    if not call:
        is_data = (
            scope.get_own_attribute(node)
            and scope.owner
            and any(scope.owner.find_stores(node.attr))
        )
        is_read = isinstance(node.ctx, ast.Load) and not (is_data or owner)
        return is_read and _is_model(scope, node.value)
    if node.attr != "apply":
        return True
    if len(get_arguments(call)) != 1 or any(keyword.arg != "fn" for keyword in call.keywords):
        return False
    return not _is_data_frame(scope, node.value)


def _is_data_frame(scope: Scope, node: ast.expr) -> bool:
    """Return whether `node` is derived from the result of a pandas function."""
    while isinstance(node, ast.Subscript | ast.Attribute | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    callees = (
        origin_scope.get_qualified_name(value.func if isinstance(value, ast.Call) else value) or ""
        for origin_scope, value in find_origins(scope, node)
    )
    return all(callee.partition(".")[0] == "pandas" for callee in callees)


def _is_harmless(use: CollectionUse, traversal: ast.Attribute) -> bool:
    scope, call = use.scope, use.scope.get_call(traversal)
    if traversal.attr == "_modules":
        return use.is_mapping_harmless(traversal)
    if not call:
        return False
    if traversal.attr == "apply":
        return any(is_callback_harmless(scope, callback) for callback in get_arguments(call)[-1:])
    return use.is_sequence_harmless(call, TRAVERSALS[traversal.attr])


def _find_reflective_traversals(scope: Scope) -> Iterator[tuple[ast.expr, bool]]:
    """Find `dir(model)`, `getattr(model, "children")` and `vars(model)["_modules"]`."""
    for call in scope.find_nodes(ast.Call):
        match call:
            case ast.Call(ast.Name("dir"), [module]) if _is_model(scope, module):
                yield module, False
            case ast.Call(ast.Name("getattr"), [module, ast.Constant(name), *_]) if (
                name in TRAVERSAL_ATTRIBUTES
            ):
                yield module, name in RECURSIVE_TRAVERSALS
    for constant in scope.find_nodes(ast.Constant):
        if constant.value == "_modules":
            yield constant, False


@cache_per_project
def _list_pickled_models(project: Project) -> list[tuple[Scope, ast.expr]]:
    scopes = project.find_scopes(*PICKLING_PATTERNS)
    return [(scope, node) for scope in scopes for node in _find_pickled_models(scope)]


def _find_pickled_models(scope: Scope) -> Iterator[ast.expr]:
    for call in scope.find_nodes(ast.Call):
        name = scope.get_qualified_name(call.func) or ""
        if PICKLERS.fullmatch(name) and get_arguments(call):
            saved = resolve_value(scope, get_arguments(call)[0])
            parts = saved.values if isinstance(saved, ast.Dict) else getattr(saved, "elts", [saved])
            yield from (part for part in {*parts, get_arguments(call)[0]} if _is_model(scope, part))
        elif UNPICKLERS.fullmatch(name):
            target, parent = scope.get_assignment_target(call), scope.get_parent(call)
            if (target and _is_model(scope, target)) or get_last_name(parent) in RETURNS_SELF:
                yield call


def _is_model(scope: Scope, node: ast.expr) -> bool:
    match node:
        case ast.Call(ast.Attribute(receiver, method)) if method in RETURNS_SELF:
            return _is_model(scope, receiver)
        case ast.Call(callee, [original, *_]) if get_last_name(callee) == "deepcopy":
            return _is_model(scope, original)
    if isinstance(node, ast.Name):
        uses = scope.find_reads(node.id)
        module_methods = ("eval", "train", "parameters", "state_dict")
        if any(
            scope.get_call(use) or get_last_name(scope.get_parent(use)) in module_methods
            for use in uses
        ):
            return True
    is_plain = isinstance(node, ast.Name) or scope.get_own_attribute(node)
    if is_plain and MODEL_NAME.search(get_last_name(node) or ""):
        return True
    return any(isinstance(cls, Class) and cls.is_module for cls in infer_classes(scope, node))
