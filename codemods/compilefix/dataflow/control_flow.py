"""The control-flow graph of one function, or of the top level of a file."""

import ast
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

type Step = ast.AST
"""A simple statement, the header of a compound one, or the target of a `for` loop."""


@dataclass
class _Jumps:
    breaks: list[Step] = field(default_factory=list)
    continues: list[Step] = field(default_factory=list)


class ControlFlowGraph:
    """Its entry is `root`. A nested function or class is a single step."""

    def __init__(self, root: ast.AST, body: Sequence[ast.stmt]) -> None:
        self.root = root
        self.predecessors: dict[Step, list[Step]] = {root: []}
        self.successors: dict[Step, list[Step]] = defaultdict(list)
        self._steps: list[Step] = [root]
        self._extents: dict[ast.stmt, slice] = {}
        self._add_block(body, [root], _Jumps())

    def get_steps(self, statement: ast.stmt) -> list[Step]:
        """Return the steps of `statement` and of all statements inside it."""
        return self._steps[self._extents[statement]]

    def search_forward(self, starts: Iterable[Step], barriers: Container[Step]) -> set[Step]:
        """Return the steps that can follow `starts`. A barrier is included, but not passed."""
        return _search(self.successors, starts, barriers)

    def search_backward(self, starts: Iterable[Step], barriers: Container[Step]) -> set[Step]:
        return _search(self.predecessors, starts, barriers)

    def _add_step(self, step: Step, sources: Iterable[Step]) -> list[Step]:
        self._steps.append(step)
        self.predecessors[step] = []
        self._connect(sources, step)
        return [step]

    def _connect(self, sources: Iterable[Step], target: Step) -> None:
        for source in sources:
            self.predecessors[target].append(source)
            self.successors[source].append(target)

    def _add_block(self, body: Sequence[ast.stmt], exits: list[Step], jumps: _Jumps) -> list[Step]:
        """Add `body` after the steps `exits`, and return the steps that fall through its end."""
        for statement in body:
            start = len(self._steps)
            exits = self._add_statement(statement, self._add_step(statement, exits), jumps)
            self._extents[statement] = slice(start, len(self._steps))
        return exits

    def _add_statement(self, statement: ast.stmt, header: list[Step], jumps: _Jumps) -> list[Step]:
        match statement:
            case ast.Assign() | ast.Expr():
                return header
            case ast.If(_, body, orelse):
                return self._add_block(body, header, jumps) + self._add_block(orelse, header, jumps)
            case ast.For() | ast.AsyncFor() | ast.While():
                return self._add_loop(statement, header, jumps)
            case ast.With() | ast.AsyncWith():
                start = len(self._steps) - 1
                self._add_block(statement.body, header, jumps)
                return self._steps[start:]  # the context manager may suppress an exception
            case ast.Try() | ast.TryStar():
                return self._add_try(statement, header, jumps)
            case ast.Match(_, cases):
                exits = []
                for case in cases:
                    header = self._add_step(case, header)
                    exits += self._add_block(case.body, header, jumps)
                return exits + header
            case ast.Break():
                jumps.breaks += header
            case ast.Continue():
                jumps.continues += header
            case ast.Return() | ast.Raise():
                pass
            case _:
                return header
        return []

    def _add_loop(
        self, loop: ast.For | ast.AsyncFor | ast.While, head: list[Step], outer_jumps: _Jumps
    ) -> list[Step]:
        entry, jumps = head, _Jumps()
        if not isinstance(loop, ast.While):
            head = self._add_step(ast.Pass(), head)  # fetches the next item
            entry = self._add_step(loop.target, head)
        self._connect(self._add_block(loop.body, entry, jumps) + jumps.continues, head[0])
        return self._add_block(loop.orelse, head, outer_jumps) + jumps.breaks

    def _add_try(
        self, statement: ast.Try | ast.TryStar, header: list[Step], jumps: _Jumps
    ) -> list[Step]:
        start = len(self._steps) - 1
        jump_counts = len(jumps.breaks), len(jumps.continues)
        exits = self._add_block(statement.body, header, jumps)
        raising_steps = self._steps[start:]
        exits = self._add_block(statement.orelse, exits, jumps)
        for handler in statement.handlers:
            exits = exits + self._add_block(
                handler.body, self._add_step(handler, raising_steps), jumps
            )
        if not statement.finalbody:
            return exits
        exits = self._add_block(statement.finalbody, self._steps[start:], jumps)
        for pending, count in zip((jumps.breaks, jumps.continues), jump_counts, strict=True):
            if pending[count:]:
                pending += exits
        return exits


def _search(
    edges: dict[Step, list[Step]], starts: Iterable[Step], barriers: Container[Step]
) -> set[Step]:
    reached: set[Step] = set()
    pending = list(starts)
    while pending:
        for step in edges[pending.pop()]:
            if step not in reached:
                reached.add(step)
                if step not in barriers:
                    pending.append(step)
    return reached
