"""What a fix writes its rewrite into: edits, with the conditions under which they are right."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field

from compilefix.editing.builder import EditBuilder
from compilefix.editing.edits import InsertStatements, expand_source_tokens
from compilefix.errors import RewriteDeclinedError
from compilefix.helpers.catalog import build_helper_definition, is_helper_definition
from compilefix.project.classes import NN_MODULE, Class
from compilefix.project.module import Module
from compilefix.project.names import resolve_name
from compilefix.project.project import cache_per_project
from compilefix.project.scope import Scope
from compilefix.protocol.allowances import Allowance
from compilefix.syntax.nodes import Function, is_docstring
from compilefix.syntax.templates import Expression, Statements, build_expression, build_statements
from compilefix.transforms.forks.assumptions import Aspect, Assumption
from compilefix.transforms.optional_dependencies import require_hard_dependency
from compilefix.transforms.simplifier import simplify_tree


@dataclass(frozen=True)
class Constraints:
    """What the project declares, and what was measured for the candidate that is rewritten."""

    min_torch: tuple[int, int] | None = None
    is_export_blocked: bool = True
    breaks_graph: bool = True


@dataclass
class Preconditions:
    """What the next fork has to test."""

    assumptions: list[Assumption] = field(default_factory=list)
    speculated_blocks: list[Sequence[ast.AST]] = field(default_factory=list)
    conditions: list[ast.expr] = field(default_factory=list)


class Draft(EditBuilder):
    # As parameters, `device` and `torch` export and then crash `ExportedProgram.module()`.
    reserved_names = frozenset({"device", "torch", "F", "pytree", "getattr", "len", "list", "bool"})

    def __init__(
        self, scope: Scope, anchor: ast.AST | None = None, constraints: Constraints | None = None
    ) -> None:
        super().__init__(scope, anchor)
        self.constraints = constraints or Constraints()
        self.allowances: dict[Allowance, str] = {}
        """Each with the code that makes it necessary, if that is not obvious."""
        self.preconditions = Preconditions()

    def enter_scope(self, scope: Scope) -> Draft:
        """Return a draft that continues this rewrite in another function or file."""
        other = Draft(scope, constraints=self.constraints)
        other.edits, other.new_names, other.allowances = self.edits, self.new_names, self.allowances
        return other

    # Conditions

    def allow(self, difference: Allowance, cause: str = "") -> None:
        """State that the rewrite makes `difference`, and so needs `--unsafe-fixes`."""
        self.allowances.setdefault(difference, cause)

    def assume(
        self, *nodes: ast.expr, aspects: Aspect = Aspect.ALL, variable: str | None = None
    ) -> None:
        """State that the rewrite depends on the observations of `nodes`, unless they are proven."""
        self.preconditions.assumptions += [Assumption(node, aspects, variable) for node in nodes]

    def assume_condition(self, code: Expression) -> None:
        """State that the rewrite needs `code` to hold. Its fork tests that after the types."""
        self.preconditions.conditions.append(build_expression(code))

    def speculate(self, nodes: Sequence[ast.AST]) -> None:
        """State that the new code evaluates `nodes` in order, also where the original does not."""
        self.preconditions.speculated_blocks.append(nodes)

    @property
    def min_torch(self) -> tuple[int, ...]:
        """The oldest torch that the new code has to run on."""
        validating = self.scope.project.torch_version
        return min(self.constraints.min_torch or validating, validating)

    def require_torch(self, oldest: tuple[int, int], limitation: str) -> None:
        """Decline if the code has to run before torch `oldest`, where `limitation` applies."""
        if self.min_torch >= oldest:
            return
        reason = f"{limitation} before torch {oldest[0]}.{oldest[1]}"
        if self.scope.project.torch_version >= oldest:
            declared = ".".join(map(str, self.min_torch))
            reason += f", and the code has to run on {declared} (see --min-torch)"
        raise RewriteDeclinedError(reason)

    # Code

    def prepare_tree[Node: ast.AST](self, node: Node) -> Node:
        return simplify_tree(self.scope, node)

    def spell_name(self, qualified_name: str) -> str:
        library, _, name = qualified_name.partition(".")
        if library != "helpers":
            return super().spell_name(qualified_name)
        known = resolve_name(self.scope, f"_{name}")
        if not (isinstance(known, Scope) and is_helper_definition(known.node)):
            self.define_function(build_helper_definition(name))
        return f"_{name}"

    def add_top_level_code(self, code: Statements) -> bool:
        """Put `code` above the file's first definition. Return False if the file has it already."""
        module, top = self.module, self.enter_scope(self.module.top)
        require_hard_dependency(module, "torch")
        text = expand_source_tokens(top.render_statements(code), module.source)
        if {ast.dump(statement) for statement in ast.parse(text).body} <= _dump_top_level(module):
            return False
        definitions = (s for s in module.tree.body if isinstance(s, Function | ast.ClassDef))
        first = next(definitions, module.tree.body[-1])
        top.insert_before(first, code, once=True, blank_lines=2)
        return True

    def define_function(self, code: Statements) -> None:
        """Add `code`, which starts with a `def`, to the file, unless an earlier rewrite has."""
        statements, module = build_statements(code), self.module
        name = next(s.name for s in statements if isinstance(s, ast.FunctionDef))
        # A name that is read and never bound comes from a star import.
        readers = module.find_scopes(rf"\b{name}\b")
        is_used = name in module.top.bindings or any(scope.find_reads(name) for scope in readers)
        is_shadowed = self.scope.function is not None and name in self.scope.bindings
        if (self.add_top_level_code(statements) and is_used) or is_shadowed:
            raise RewriteDeclinedError(f"the name {name} has another meaning here")

    def add_to_constructor(self, cls: Class, code: Statements, after: ast.stmt | None) -> None:
        """Add `code` to `__init__` below the statement `after`; without one, create the method."""
        if after:
            self.enter_scope(cls.methods["__init__"]).insert_after(after, code, once=True)
            return
        inherits_constructor = cls.get_method("__init__") or cls.external_bases != {NN_MODULE}
        has_mixins = any(len(relative.node.bases) > 1 for relative in cls.descendants)
        if inherits_constructor or has_mixins or cls.node.decorator_list:
            raise RewriteDeclinedError(f"a new __init__ in {cls.name} would hide the inherited one")
        method = next(iter(cls.methods.values()), None)
        if not (method and method.function):
            raise RewriteDeclinedError(f"{cls.name} has no method before which to add __init__")
        top = self.enter_scope(cls.module.top)
        top.insert_before(
            method.function, t"def __init__(self):\n    super().__init__()", once=True
        )
        # Separate edits let several rewrites share the one new method.
        header, body = self.edits[-1], method.function.body
        assert isinstance(header, InsertStatements)
        indent = top.get_statement_indent(next((s for s in body if not is_docstring(s)), body[0]))
        text = top.render_statements(code)
        self.edits.append(InsertStatements(header.path, header.line, indent, text, is_shared=True))
        self.edits.append(InsertStatements(header.path, header.line, "", "\n", is_shared=True))


@cache_per_project
def _dump_top_level(module: Module) -> set[str]:
    return {ast.dump(statement) for statement in module.tree.body}
