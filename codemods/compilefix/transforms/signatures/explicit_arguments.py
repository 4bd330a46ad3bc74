"""Turns a dict parameter into one parameter for each field, in a function and all its callers."""

import ast
from collections.abc import Sequence

from compilefix.analysis.attribute_dicts import ADDICT, NAMESPACES, ContainerType
from compilefix.analysis.callers import CallSite, find_callers
from compilefix.analysis.fields import Access, Field, Keys, Usage, is_written
from compilefix.dataflow.definitions import resolve_value
from compilefix.dataflow.observations import is_observed_as
from compilefix.dataflow.operations import is_factory_result
from compilefix.errors import RewriteDeclinedError
from compilefix.project.call_graph import resolve_function
from compilefix.project.classes import Class
from compilefix.project.scope import Scope
from compilefix.project.visibility import require_private
from compilefix.syntax.nodes import find_names, is_literal, is_name, is_none, is_pure, is_same_code
from compilefix.syntax.templates import build_expression, build_name
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.draft import Draft


def expand_parameter(draft: Draft, root: Usage, container_type: ContainerType) -> list[str]:
    """Rewrite the functions in `root` and their callers. Return the new parameters of the first."""
    usages = list(dict.fromkeys(root.walk_usages()))
    if escapes := [reason for usage in usages for reason in usage.escapes]:
        raise RewriteDeclinedError(escapes[0])
    if len({usage.function for usage in usages}) < len(usages):
        raise RewriteDeclinedError("one function takes the dict through two parameters")
    if container_type == ADDICT:
        _require_one_read_style(usages)
    rewriters = {
        usage: _SignatureRewriter(draft.enter_scope(usage.function), usage, container_type)
        for usage in usages
    }
    delegated = {delegation.node for usage in usages for delegation in usage.delegations}
    for rewriter in rewriters.values():
        rewriter.rewrite_function(rewriters)
        for site, argument in rewriter.sites:
            if argument not in delegated:
                rewriter.rewrite_caller(draft.enter_scope(site.scope), site, argument)
    return list(rewriters[root].names.values())


def _require_one_read_style(usages: list[Usage]) -> None:
    """For a missing field, addict's `get` returns the default and other reads an empty dict."""
    reads = [read for usage in usages for read in usage.reads]
    keys_read_by_call = {keys[-1] for node, keys in reads if isinstance(node, ast.Call)}
    for node, keys in reads:
        if keys[-1] in keys_read_by_call and not isinstance(node, ast.Call):
            raise RewriteDeclinedError(f"{keys[-1]} is read both with and without a default")


def _is_constructed(
    scope: Scope, node: ast.expr, container_type: ContainerType, callers: tuple[Scope, ...] = ()
) -> bool:
    """Return whether `node` is a `container_type` on every path, also as a function's result."""
    if not isinstance(value := resolve_value(scope, node), ast.Call):
        return False
    function = resolve_function(scope, value.func)
    if not function or function.owner or function.decorators or function in callers:
        return scope.resolve_symbol(value.func) == container_type
    return isinstance(function.node.body[-1], ast.Return) and all(
        r.value and _is_constructed(function, r.value, container_type, (*callers, function))
        for r in function.find_nodes(ast.Return)
    )


def _is_dotted_name(node: ast.expr) -> bool:
    """Return whether `node` may be evaluated once for each field. `dataset[0]` may not."""
    return all(isinstance(n, ast.Name | ast.Attribute | ast.Load) for n in ast.walk(node))


def _may_mutate(scope: Scope, node: ast.expr, container: ast.expr) -> bool:
    """Return whether `node` writes to `holder`, or passes it or its owner to a function."""
    variables = {name.id for name in find_names(container)}
    uses = (n for n in ast.walk(node) if isinstance(n, ast.Name | ast.Attribute))
    return not is_pure(node) and any(
        is_written(scope, use) or isinstance(scope.get_parent(use), ast.Call | ast.keyword)
        for use in uses
        if use is not node
        and (is_same_code(use, container) or any(is_name(use, name) for name in variables))
    )


class _SignatureRewriter:
    def __init__(self, draft: Draft, usage: Usage, container_type: ContainerType) -> None:
        self.draft, self.usage, self.container_type = draft, usage, container_type
        self.function, self.parameter = usage.function, usage.parameter
        if not usage.fields:
            raise RewriteDeclinedError(f"{self.function} reads no field of {self.parameter.arg}")
        if self.function.get_default(self.parameter):
            raise RewriteDeclinedError(f"{self.parameter.arg} of {self.function} has a default")
        if self.function.function and self.function.function.args.kwarg:
            raise RewriteDeclinedError(
                f"a keyword argument of {self.function} may have the name of a field"
            )
        self.sites = self._find_sites()
        self.fields = self._sort_fields(list(usage.fields.values()))
        self._unpacking_statements: dict[ast.expr, ast.stmt] = {}
        self.names = {field.keys: self._create_parameter_name(field.keys) for field in self.fields}

    def _find_sites(self) -> list[tuple[CallSite, ast.expr]]:
        require_private(self.function)
        found = find_callers(self.function)
        if found.unresolved_uses or not found.sites:
            raise RewriteDeclinedError(
                found.unresolved_uses[0]
                if found.unresolved_uses
                else f"no caller of {self.function} is known"
            )
        sites = []
        for site in found.sites:
            if not (argument := site.get_argument(self.function, self.parameter)):
                location = site.scope.get_location(site.node)
                raise RewriteDeclinedError(
                    f"{location} passes {self.parameter.arg} in a way that is not followed"
                )
            sites.append((site, argument))
        return sites

    def _sort_fields(self, fields: list[Field]) -> list[Field]:
        """Sort required fields first, then in a caller's keyword order, then in order of reads."""
        keyword_order = [k.arg for _, passed in self.sites for k in getattr(passed, "keywords", ())]
        position = {key: keyword_order.index(key) for key in keyword_order}
        return sorted(
            fields, key=lambda f: (not f.is_required, position.get(f.keys[0], len(keyword_order)))
        )

    def _create_parameter_name(self, keys: Keys) -> str:
        """For `x = batch.x`, return `x` and mark that statement for removal."""
        scope = self.function
        reads = [node for node, read in self.usage.reads if read == keys]
        is_delegated = any(keys[: len(h.keys)] == h.keys for h in self.usage.delegations)
        target = scope.get_assignment_target(reads[0]) if len(reads) == 1 else None
        if isinstance(target, ast.Name) and not (is_delegated or self.usage.unpackings):
            statement = scope.get_statement(target)
            uses = [*scope.find_reads(target.id), *scope.bindings[target.id]]
            is_first = all(use is target or scope.dominates(statement, use) for use in uses)
            if (
                is_first
                and scope.get_parent(statement) is scope.node
                and target.id not in ("device", "torch")
            ):
                self._unpacking_statements[reads[0]] = statement
                return target.id
        return self.draft.create_variable("_".join(keys), "_".join((self.parameter.arg, *keys)))

    def rewrite_function(self, rewriters: dict[Usage, _SignatureRewriter]) -> None:
        draft, scope = self.draft, self.function
        later_parameters = (
            scope.positional_parameters[scope.positional_parameters.index(self.parameter) + 1 :]
            if self.parameter in scope.positional_parameters
            else []
        )
        has_defaults = all(map(scope.get_default, later_parameters))
        parameters = [ast.arg(self.names[field.keys]) for field in self.fields]
        defaults = [
            field.default for field in self.fields if has_defaults and not field.is_required
        ]
        draft.replace_item(self.parameter, [ast.arguments(args=parameters, defaults=defaults)])
        for node, keys in self.usage.reads:
            if node in self._unpacking_statements:
                draft.remove(self._unpacking_statements[node])
            else:
                draft.replace(node, build_name(self.names[keys]))
        for node, unpacked in self.usage.unpackings:
            draft.replace_item(
                node, [ast.keyword(keys[-1], build_name(self.names[keys])) for keys in unpacked]
            )
        for delegation in self.usage.delegations:
            callee = rewriters[delegation.usage]
            site = next((s for s, passed in callee.sites if passed is delegation.node), None)
            if not site:
                raise RewriteDeclinedError(
                    f"{scope.get_location(delegation.node)} may call something else too"
                )
            values = [
                build_name(self.names[delegation.keys + field.keys]) for field in callee.fields
            ]
            callee.pass_values(draft, site, delegation.node, values)

    def pass_values(
        self, draft: Draft, site: CallSite, argument: ast.expr, values: Sequence[ast.expr]
    ) -> None:
        """Replace `argument` with `values`, which are passed the same way."""
        pairs = zip(self.names.values(), values, strict=True)
        if argument in site.positional:
            draft.replace_item(argument, values)
        elif isinstance(site.node, ast.Call):
            draft.replace_item(argument, [ast.keyword(name, value) for name, value in pairs])
        else:
            draft.replace_item(
                argument, [ast.Dict([ast.Constant(name)], [value]) for name, value in pairs]
            )

    def rewrite_caller(self, draft: Draft, site: CallSite, argument: ast.expr) -> None:
        scope = site.scope
        if values := self._get_literal_fields(draft, argument):
            self.pass_values(draft, site, argument, values)
            return
        is_constructed = _is_constructed(scope, argument, self.container_type)
        if not (is_constructed or any(field.is_required for field in self.fields)):
            raise RewriteDeclinedError(
                f"{scope.get_location(argument)} may pass None where no field is read"
            )
        if _is_dotted_name(argument):
            container = argument
            others = (*site.positional, *dict(site.named).values())
            if any(_may_mutate(scope, other, argument) for other in others):
                raise RewriteDeclinedError(
                    f"{scope.get_location(argument)} may change the dict while calling"
                )
        elif scope.is_evaluated_first(argument):
            container = build_name(draft.create_variable(self.parameter.arg))
            draft.insert_before(scope.get_statement(argument), t"{container} = {argument}")
        else:
            raise RewriteDeclinedError(
                f"{scope.get_location(argument)} builds the dict in the middle of a statement"
            )
        values = [self._build_field_read(container, field, is_constructed) for field in self.fields]
        self.pass_values(draft, site, argument, values)

    def _get_literal_fields(self, draft: Draft, argument: ast.expr) -> list[ast.expr] | None:
        """Return the values in `EasyDict(x=a, y=b)`, if passing them directly is equivalent."""
        scope = draft.scope
        if not isinstance(argument, ast.Call) or argument.args:
            return None
        passed = {(keyword.arg or "",): keyword.value for keyword in argument.keywords}
        if scope.resolve_symbol(argument.func) != self.container_type or list(passed) != list(
            self.names
        ):
            return None
        for keys, value in passed.items():  # some of these types convert nested dicts and tuples
            reads = [node for node, read in self.usage.reads if read == keys]
            was_tensor = any(is_observed_as(self.function, node, TENSOR) for node in reads)
            is_scalar = is_literal(value) and not isinstance(value, ast.Tuple)
            if not (was_tensor or is_scalar or is_factory_result(scope, value)):
                return None
        return list(passed.values())

    def _build_field_read(
        self, container: ast.expr, field: Field, is_type_certain: bool
    ) -> ast.expr:
        """Return a caller's read of `field`, which does not raise if the field is optional."""
        *outer, last = field.accesses
        if outer and not field.is_required and not self._is_always_read(field.keys[:-1]):
            raise RewriteDeclinedError(f"{'.'.join(field.keys[:-1])} is nested and may be missing")
        for access in outer:
            container = _build_access(container, access)
        # addict returns an empty dict for a missing field, so the read itself cannot fail.
        is_direct = last.style in ("attribute", "item")
        if field.is_required or (is_direct and is_type_certain and self.container_type == ADDICT):
            return _build_access(container, last)
        if (
            is_direct
            and not is_type_certain
            and (self.container_type == ADDICT or isinstance(self.container_type, Class))
        ):
            raise RewriteDeclinedError(
                f"{last.key} may be missing, and a caller may pass another type"
            )
        has_get = is_type_certain and self.container_type not in NAMESPACES
        if last.style == "getattr" or (last.style == "attribute" and not has_get):
            return build_expression(t"getattr({container}, {last.key!r}, {field.default})")
        default = [] if is_none(field.default) else [field.default]
        return build_expression(t"{container}.get({last.key!r}, {default})")

    def _is_always_read(self, keys: Keys) -> bool:
        return any(field.is_required and field.keys[: len(keys)] == keys for field in self.fields)


def _build_access(container: ast.expr, access: Access) -> ast.expr:
    if access.style == "attribute":
        return ast.Attribute(container, access.key)
    return ast.Subscript(container, ast.Constant(access.key))
