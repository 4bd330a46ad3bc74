"""Decides whether the uses of a collection of submodules ignore one additional child.

A use that is not listed here is unsafe. `child_evaluation` judges the bodies of loops.
"""

import ast
from dataclasses import dataclass, replace

from compilefix.analysis.child_evaluation import ChildEvaluator, ChildRole, is_read_outside
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import Comprehension, get_last_name

TRAVERSALS = {
    "children": ChildRole.CHILD,
    "modules": ChildRole.CHILD,
    "named_children": ChildRole.NAME_AND_CHILD,
    "named_modules": ChildRole.NAME_AND_CHILD,
}
DICT_VIEWS = {"keys": ChildRole.NAME, "values": ChildRole.CHILD, "items": ChildRole.NAME_AND_CHILD}
COPYING_FUNCTIONS = ("list", "tuple", "set", "iter", "reversed")


@dataclass(frozen=True)
class CollectionUse:
    """Judges the uses of a collection that includes the additional child."""

    scope: Scope
    has_children: bool
    """Whether the module already has a child, so that neither emptiness nor the first changes."""
    variables: frozenset[str] = frozenset()
    """The variables whose reads are being checked."""

    def is_sequence_harmless(
        self, node: ast.expr, role: ChildRole, is_ordered: bool = True
    ) -> bool:
        parent = self.scope.get_parent(node)
        match parent:
            case ast.Call(ast.Name(function), [argument], []) if argument is node:
                if function in COPYING_FUNCTIONS:
                    keeps_order = is_ordered and function not in ("set", "reversed")
                    return self.is_sequence_harmless(parent, role, keeps_order)
                if function in ("dict", "OrderedDict") and role is ChildRole.NAME_AND_CHILD:
                    return self.is_mapping_harmless(parent)
                if function == "next":
                    return is_ordered and self.has_children
            case ast.Subscript(value, ast.Constant(0)) if value is node:
                return is_ordered and self.has_children
            case ast.For():
                return self._is_loop_harmless(parent, role)
            case ast.comprehension() if parent.iter is node:
                return self._is_comprehension_harmless(parent, role, is_ordered)
        if (reads := self._find_reads(node)) is not None:
            inner = self._enter_variable(node)
            return all(inner.is_sequence_harmless(read, role, is_ordered) for read in reads)
        return self._is_test_harmless(node)

    def is_mapping_harmless(self, node: ast.expr) -> bool:
        """`node` maps names to submodules."""
        parent = self.scope.get_parent(node)
        if isinstance(parent, ast.Attribute) and (call := self.scope.get_call(parent)):
            if parent.attr in DICT_VIEWS:
                return self.is_sequence_harmless(call, DICT_VIEWS[parent.attr])
            return parent.attr in ("get", "pop")
        if isinstance(parent, ast.Subscript) and parent.value is node:
            return True
        if (reads := self._find_reads(node)) is not None:
            return all(map(self._enter_variable(node).is_mapping_harmless, reads))
        return self.is_sequence_harmless(node, ChildRole.NAME)

    def _find_reads(self, node: ast.expr) -> list[ast.Name] | None:
        """Return all reads of the variable that `node` is assigned to, or None if unknown."""
        target = self.scope.get_assignment_target(node)
        if not isinstance(target, ast.Name) or target.id in self.variables:
            return None
        reads = self.scope.find_reads(target.id)
        is_declared = any(isinstance(b, ast.Global) for b in self.scope.bindings[target.id])
        if is_declared or not self.scope.function:
            mentions = self.scope.project.find_mentions(target.id)
            if any(scope is not self.scope for scope, _ in mentions):
                return None
        return reads

    def _enter_variable(self, node: ast.expr) -> CollectionUse:
        name = get_last_name(self.scope.get_assignment_target(node) or node) or ""
        return replace(self, variables=self.variables | {name})

    def _is_test_harmless(self, node: ast.expr) -> bool:
        """Accept a test of membership or emptiness."""
        parent = self.scope.get_parent(node)
        match parent:
            case ast.Compare(_, [ast.In() | ast.NotIn()], [container]) if container is node:
                return True
            case ast.If(test) | ast.IfExp(test) | ast.UnaryOp(ast.Not(), test) if test is node:
                return self.has_children
            case ast.Call(ast.Name("len")):
                match self.scope.get_parent(parent):
                    case ast.Compare(_, [_], [ast.Constant(0)]):
                        return self.has_children
        return False

    def _is_loop_harmless(self, loop: ast.For, role: ChildRole) -> bool:
        roles = _bind_target(loop.target, role)
        if roles is None or any(is_read_outside(self.scope, name, loop) for name in roles):
            return False
        return ChildEvaluator(self.scope, loop, roles).is_block_harmless(loop.body)

    def _is_comprehension_harmless(
        self, clause: ast.comprehension, role: ChildRole, is_ordered: bool
    ) -> bool:
        comprehension = self.scope.get_parent(clause)
        assert isinstance(comprehension, Comprehension)
        if (roles := _bind_target(clause.target, role)) is None:
            return False
        evaluator = ChildEvaluator(self.scope, comprehension, roles)
        for generator in comprehension.generators[comprehension.generators.index(clause) :]:
            if generator is not clause:
                return evaluator.is_empty(generator.iter)
            for condition in generator.ifs:
                if evaluator.evaluate_test(condition) is False:
                    return True
                if not evaluator.is_pure(condition):
                    return False
        is_ordered = is_ordered and not clause.ifs
        filtered = replace(self, has_children=self.has_children and not clause.ifs)
        if isinstance(comprehension, ast.DictComp):
            is_keyed = evaluator.get_role(comprehension.key) in (ChildRole.CHILD, ChildRole.NAME)
            is_pure = comprehension.value is not None and evaluator.is_pure(comprehension.value)
            return is_keyed and is_pure and filtered.is_mapping_harmless(comprehension)
        if element_role := evaluator.get_role(comprehension.elt):
            return filtered.is_sequence_harmless(comprehension, element_role, is_ordered)
        consumer = self.scope.get_parent(comprehension)
        is_counted = isinstance(consumer, ast.Call) and get_last_name(consumer.func) in (
            "any",
            "sum",
        )
        return is_counted and evaluator.evaluate_test(comprehension.elt) is False


def _bind_target(target: ast.expr, role: ChildRole) -> dict[str, ChildRole] | None:
    match target:
        case ast.Name(name) if role is not ChildRole.NAME_AND_CHILD:
            return {name: role}
        case ast.Tuple([ast.Name(name), ast.Name(child)]) if role is ChildRole.NAME_AND_CHILD:
            return {name: ChildRole.NAME, child: ChildRole.CHILD}
    return None
