"""Runs both sides of a branch, and lets `torch.where` select between their results."""

import ast
from collections.abc import Sequence
from functools import partial

from compilefix.analysis.conditions import depends_on_values
from compilefix.analysis.messages import get_message_channel, require_no_other_effect
from compilefix.analysis.modes import is_mode_test
from compilefix.dataflow.aliases import is_new_tensor, may_escape
from compilefix.dataflow.definitions import resolve_value
from compilefix.dataflow.gradients import NO_GRAD_CONTEXTS
from compilefix.dataflow.observations import is_observed_as, is_observed_integer, is_observed_number
from compilefix.errors import RewriteDeclinedError
from compilefix.protocol.allowances import Allowance
from compilefix.syntax.exits import always_exits, may_exit
from compilefix.syntax.nodes import find_names, get_assignments, is_generated
from compilefix.syntax.templates import Statements, build_name
from compilefix.transforms.draft import Draft
from compilefix.transforms.effects.messages import (
    build_operator_call,
    require_deliverable,
    skip_in_export,
)
from compilefix.transforms.if_conversion.branches import (
    AppendSlot,
    Branch,
    MergedCode,
    ReturnSlot,
    SymbolicValue,
)
from compilefix.transforms.if_conversion.conditions import ConditionBuilder
from compilefix.transforms.if_conversion.requirements import allow_unused, require_alike
from compilefix.transforms.if_conversion.results import BranchResults
from compilefix.transforms.if_conversion.selection import build_selection
from compilefix.transforms.if_conversion.writes import add_predicated_write
from compilefix.transforms.simplifier import clone_if_aliased, inline_temporaries, negate_condition


class _BranchConditionBuilder(ConditionBuilder):
    def __init__(self, side: Branch) -> None:
        super().__init__(side.output.draft)
        self._side = side

    def translate_operand(self, node: ast.expr) -> ast.expr:
        return self._side.translate(node, masks_inputs=False)

    def speculate(self, node: ast.expr) -> None:
        if not self._side.conditions:  # inside a side, it is analysed with that side's variables
            super().speculate(node)


class IfConverter:
    def __init__(
        self, draft: Draft, start: ast.stmt, steps_to_recompute: frozenset[ast.expr] = frozenset()
    ) -> None:
        self.draft, self.scope, self.start = draft, draft.scope, start
        self.output = MergedCode(draft, steps_to_recompute)
        self.results = BranchResults(self.output, start)
        self.breaking_sides: list[Branch] = []
        self.has_continue = False
        self.loop_increment: ast.stmt | None = None
        """The statement that counts the iterations of a `while` loop, which all of them run."""
        if any(isinstance(node, ast.Global | ast.Nonlocal) for node in ast.walk(self.scope.node)):
            raise RewriteDeclinedError("its function sets variables that other functions can read")

    def convert_block(self, side: Branch, body: Sequence[ast.stmt]) -> None:
        for index, statement in enumerate(body):
            following = body[index + 1 :]
            match statement:
                case ast.If(test) if depends_on_values(self.scope, test):
                    if self.convert_branch(side, statement, [test], following):
                        return
                case ast.If(test, _, original) if original and is_mode_test(self.scope, test):
                    # The new code of an earlier rewrite is valid only behind its guards.
                    self.convert_block(
                        side, [*original, *([] if always_exits(original) else following)]
                    )
                    return
                case _:
                    self._convert_statement(side, statement)

    def _convert_statement(self, side: Branch, statement: ast.stmt) -> None:
        scope = self.scope
        match statement:
            case ast.Pass() | ast.Expr(ast.Constant()):
                pass
            case ast.Assign() if pairs := get_assignments(statement):
                side.values |= {name.id: self.convert_value(side, value) for name, value in pairs}
            case ast.Return(result) if result:
                parts = (
                    result.elts if isinstance(result, ast.Tuple) and result.elts[1:] else [result]
                )
                values = [self.convert_value(side, part) for part in parts]
                if any(isinstance(slot, AppendSlot) for slot in side.values):
                    raise RewriteDeclinedError("it appends to a list and then returns")
                side.values = {ReturnSlot(index): value for index, value in enumerate(values)}
            case ast.Expr() if get_message_channel(scope, statement):
                self._convert_message(side, statement)
            case ast.AugAssign() if statement is self.loop_increment:
                side.materialize_values()
                if statement in self.output.statements:
                    raise RewriteDeclinedError("several paths lead to the loop's increment")
                self.output.add_code(statement)
            case ast.AugAssign(ast.Name(name) as counter, _, ast.Constant()) if is_observed_integer(
                scope, counter
            ) and not scope.find_reads(name):
                pass
            case ast.AugAssign(
                ast.Name(name) as counter, ast.Add() | ast.Sub() as operator, step
            ) if is_observed_number(scope, counter) and is_observed_number(scope, step):
                total = ast.BinOp(side.read_variable(counter), operator, side.translate(step))
                side.values[name] = SymbolicValue(total, (counter, step))
            case ast.Continue() if isinstance(scope.get_parent(self.start), ast.For):
                self.has_continue = True
            case ast.Break():
                self.breaking_sides.append(side)
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name) as items, "append"), [item])) if (
                is_observed_as(scope, items, "builtins.list")
                and side.conditions
                and AppendSlot(name) not in side.values
            ):
                side.values[AppendSlot(name)] = self.convert_value(side, item)
            case ast.With([ast.withitem(ast.Call(function, []) as manager, None)], body) if (
                scope.get_qualified_name(function) in NO_GRAD_CONTEXTS and not may_exit(body)
            ):
                self._convert_without_gradients(side, manager, body)
            case _:
                add_predicated_write(side, statement)

    def convert_value(self, side: Branch, node: ast.expr) -> SymbolicValue:
        if not (isinstance(node, ast.IfExp) and depends_on_values(self.scope, node.test)):
            return SymbolicValue(side.translate(node), (node,))
        condition = self._add_condition(side, [node.test])
        if not side.conditions:
            self.draft.speculate([node.body, node.orelse])
        first = self.convert_value(side.create_inner(condition), node.body)
        second = self.convert_value(side.create_inner(negate_condition(condition)), node.orelse)
        allow_unused(self.draft, node, (first.sources, second.sources), [node])
        require_alike(self.scope, first.sources + second.sources, [node])
        return build_selection(self.draft, condition, first, second)

    def convert_branch(
        self, side: Branch, branch: ast.If, tests: list[ast.expr], following: Sequence[ast.stmt]
    ) -> bool:
        """Merge `branch` into `side`. Return whether an exit made it absorb `following`."""
        side.materialize_values()
        condition = self._add_condition(side, tests)
        is_absorbing = may_exit([branch])
        bodies = [
            [*body, *following] if is_absorbing and not always_exits(body) else body
            for body in (branch.body, branch.orelse)
        ]
        sides = side.create_inner(condition), side.create_inner(negate_condition(condition))
        for inner, body in zip(sides, bodies, strict=True):
            self.convert_block(inner, body)
            if not side.conditions:
                self.draft.speculate(body)
        pairs = self.results.pair_values(side, sides, branch)
        updated = [node.target for node in ast.walk(branch) if isinstance(node, ast.AugAssign)]
        first, second = (
            [
                *updated,
                *inner.written_values,
                *(s for p in pairs.values() for s in p[index].sources),
            ]
            for index, inner in enumerate(sides)
        )
        masked_code = [*bodies[0], *bodies[1], *self.output.recomputed_values]
        names = [slot for slot in pairs if isinstance(slot, str)]
        allow_unused(self.draft, branch, (first, second), masked_code, names)
        if any(isinstance(slot, ReturnSlot) for slot in pairs):
            side.values = {}
        side.values |= {s: build_selection(self.draft, condition, *p) for s, p in pairs.items()}
        side.written_values += [value for inner in sides for value in inner.written_values]
        return is_absorbing

    def build_code(self, side: Branch, epilogue: Statements = ()) -> list[ast.stmt]:
        """Return all statements, ending in those that set the variables of `side` or return."""
        output, codes = self.output, {slot: value.code for slot, value in side.values.items()}
        for slot, code in codes.items():
            if isinstance(slot, AppendSlot):
                output.add_code(t"{slot.list_name}.append({code})")
        variables = {slot: code for slot, code in codes.items() if isinstance(slot, str)}
        names, values = list(variables), list(variables.values())
        reads = [{read.id for read in find_names(value)} for value in values]
        if results := [code for slot, code in codes.items() if isinstance(slot, ReturnSlot)]:
            output.add_code(ast.Return(ast.Tuple(results) if results[1:] else results[0]))
        elif any(name in later for index, name in enumerate(names) for later in reads[index + 1 :]):
            output.add_code(t"{ast.Tuple([*map(build_name, names)])} = {ast.Tuple(values)}")
        else:
            output.add_code(t"{name} = {value}" for name, value in variables.items())
        output.add_code(epilogue)
        return inline_temporaries(self.scope, output.statements)

    def _add_condition(self, side: Branch, tests: list[ast.expr]) -> ast.expr:
        self.draft.assume(*tests)
        condition = _BranchConditionBuilder(side).join_tests(tests)
        value = resolve_value(self.scope, condition)
        if (
            is_generated(value)
            or not is_new_tensor(self.scope, value)
            or may_escape(self.scope, value)
        ):
            condition = clone_if_aliased(self.scope, condition)
        return self.output.add_variable("condition", condition)

    def _convert_message(self, side: Branch, message: ast.stmt) -> None:
        require_no_other_effect(self.scope, message)
        self.output.suits_eager = False
        try:
            require_deliverable(self.draft, message)
            translate = partial(side.translate, masks_inputs=False)
            condition = side.condition if side.conditions else None
            call = build_operator_call(self.draft, [message], translate, condition)
        except RewriteDeclinedError:
            self.draft.allow(Allowance.LOST_MESSAGES)
        else:
            self.output.add_code(skip_in_export(self.draft, call))

    def _convert_without_gradients(
        self, side: Branch, manager: ast.Call, body: list[ast.stmt]
    ) -> None:
        side.materialize_values()
        statements, start = self.output.statements, len(self.output.statements)
        self.convert_block(side, body)
        side.materialize_values()
        statements[start:] = [ast.With([ast.withitem(manager)], statements[start:] or [ast.Pass()])]
