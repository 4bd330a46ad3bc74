"""The libcst transformers that apply edits to one logical line."""

import ast
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from compilefix.editing.edits import (
    AppendArguments,
    InlineEdit,
    ReplaceExpression,
    ReplaceItem,
    find_source_spans,
)
from compilefix.errors import RewriteDeclinedError
from compilefix.source.file import SourceFile, Span, UnreadableError, split_lines

PARSER_CONFIG = cst.PartialParserConfig(default_newline="\n")
ATOMS = (
    cst.Name,
    cst.Attribute,
    cst.Call,
    cst.Subscript,
    cst.BaseNumber,
    cst.SimpleString,
    cst.FormattedString,
    cst.TemplatedString,
    cst.BaseList,
    cst.BaseSet,
    cst.BaseDict,
)
PRECEDENCE = (
    (cst.Or,),
    (cst.And,),
    (cst.Not,),
    (cst.Comparison, cst.ComparisonTarget),
    (cst.Add, cst.Subtract),
    (cst.Multiply, cst.Divide, cst.FloorDivide, cst.Modulo, cst.MatrixMultiply),
    (cst.Minus, cst.BitInvert),
)
"""From the loosest operator to the tightest."""
ALWAYS_PARENTHESIZED = (cst.Tuple, cst.GeneratorExp, cst.NamedExpr, cst.Yield)
BRACKETED = (cst.Arg, cst.Element, cst.Index, cst.DictElement, cst.Param)
STATEMENTS = (cst.BaseSmallStatement, cst.BaseCompoundStatement)

# The prefix and suffix that make each kind of clause parsable in isolation.
PARSE_CONTEXTS = {
    "elif": ("if _: pass\n", ""),
    "else": ("if _: pass\n", ""),
    "except": ("try: pass\n", ""),
    "finally": ("try: pass\n", ""),
    "try": ("", "finally: pass\n"),
    "@": ("", "def _(): pass\n"),
}
CASE_PREFIX = "match _:\n "


def get_parse_context(line: str, opens_block: bool) -> tuple[str, str]:
    """Return the prefix and suffix that make the unindented logical `line` a valid module."""
    if line.startswith("@") and "\ndef " in line:
        return "", ""
    word = re.match(r"@|\w*", line)
    keyword, body = word[0] if word else "", "    pass\n" if opens_block else ""
    if keyword == "match" and opens_block:
        return "", "    case _: pass\n"
    if keyword == "case" and _is_valid_python(CASE_PREFIX + line + body):
        return CASE_PREFIX, body
    before, after = PARSE_CONTEXTS.get(keyword, ("", ""))
    return before, body + after


def get_added_indent(before: str) -> int:
    """Return the number of columns by which the prefix `before` shifts the line."""
    return len(before.rpartition("\n")[2])


def _is_valid_python(code: str) -> bool:
    try:
        SourceFile(Path(), code).parse()
    except UnreadableError:
        return False
    return True


class SourceExpressions:
    """The original expressions that edits reuse, parsed on demand or already transformed."""

    def __init__(self, source: SourceFile, quote: str) -> None:
        self.source, self.quote = source, quote
        self.transformed: dict[Span, cst.BaseExpression] = {}

    def get_expression(self, span: Span) -> cst.BaseExpression:
        if span in self.transformed:
            return self.transformed[span]
        text = re.sub(r"\r\n?", "\n", self.source.get_segment(span))
        call = cast(cst.Call, cst.parse_expression(f"_(({text}))", PARSER_CONFIG))
        value = call.args[0].value
        return value.with_changes(lpar=value.lpar[1:], rpar=value.rpar[:-1])

    def fill_template(self, template: Any) -> Any:
        return template.visit(_TemplateTransformer(self))

    def render_statements(self, code: str) -> str:
        return str(self.fill_template(cst.parse_module(code + "\n", PARSER_CONFIG)).code)


class _ParentTracker(cst.CSTTransformer):
    def __init__(self) -> None:
        super().__init__()
        self.parents: list[cst.CSTNode] = []

    def on_visit(self, node: cst.CSTNode) -> bool:
        self.parents.append(node)
        return True

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        self.parents.pop()
        return self.leave_node(original_node, updated_node)

    def leave_node(self, original: Any, updated: Any) -> Any:
        raise NotImplementedError

    def parenthesize_node(
        self, node: cst.BaseExpression, replaced: cst.BaseExpression
    ) -> cst.BaseExpression:
        """Return `node` with the parentheses that it needs at the position of `replaced`."""
        if replaced.lpar:
            return node if node.lpar else node.with_changes(lpar=replaced.lpar, rpar=replaced.rpar)
        if node.lpar or not self.parents:
            return node
        parent = self.parents[-1]
        is_delimited = isinstance(parent, BRACKETED + STATEMENTS)
        needs_no_parentheses = isinstance(node, ATOMS) or (
            is_delimited and not isinstance(node, ALWAYS_PARENTHESIZED)
        )
        needs_no_parentheses |= _binds_tighter(node, parent)
        if needs_no_parentheses and (
            isinstance(parent, BRACKETED) or _is_valid_unparenthesized(node)
        ):
            return node
        return node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def _binds_tighter(node: cst.CSTNode, parent: cst.CSTNode) -> bool:
    parent_level, level = _get_precedence(parent), _get_precedence(node)
    return parent_level is not None and level is not None and level > parent_level


def _get_precedence(node: cst.CSTNode) -> int | None:
    """Return None for the operators whose precedence is not obvious to a reader."""
    kind = type(node if isinstance(node, cst.ComparisonTarget) else getattr(node, "operator", node))
    return next((level for level, kinds in enumerate(PRECEDENCE) if kind in kinds), None)


def _is_valid_unparenthesized(node: cst.BaseExpression) -> bool:
    """Return False if `node` spans lines and is valid only inside brackets."""
    code = cst.Module([]).code_for_node(node)
    try:
        return "\n" not in code or bool(compile(code, "", "eval", ast.PyCF_ONLY_AST))
    except SyntaxError:
        return False


class _TemplateTransformer(_ParentTracker):
    """Substitutes original expressions for their tokens, and applies the file's quote style."""

    def __init__(self, originals: SourceExpressions) -> None:
        super().__init__()
        self.originals = originals

    def leave_node(self, original: Any, updated: Any) -> Any:
        if isinstance(updated, cst.Name) and (spans := find_source_spans(updated.value)):
            return self.parenthesize_node(self.originals.get_expression(spans[0]), updated)
        if isinstance(updated, cst.SimpleString) and not {"'", '"'} & set(updated.raw_value):
            quote = self.originals.quote
            return updated.with_changes(value=f"{updated.prefix}{quote}{updated.raw_value}{quote}")
        if isinstance(updated, cst.FormattedString):
            quote, content = self.originals.quote, map(cst.Module([]).code_for_node, updated.parts)
            if not {"'", '"'} & set("".join(content)) and len(updated.end) == 1:
                return updated.with_changes(start=updated.start[:-1] + quote, end=quote)
        return updated


class LineTransformer(_ParentTracker):
    """Applies edits to the nodes of one logical line, inner ones first."""

    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, originals: SourceExpressions, edits: Sequence[InlineEdit]) -> None:
        super().__init__()
        self.originals, self.pending = originals, list(edits)

    def apply(self, text: str, first_line: int, indent: str, opens_block: bool) -> str:
        """`text` is the line without its first indentation, with \\n for newlines."""
        before, after = get_parse_context(text, opens_block)
        try:
            module = cst.parse_module(before + text + after, PARSER_CONFIG)
        except cst.ParserSyntaxError:
            raise RewriteDeclinedError("libcst cannot parse the line") from None
        if module.code != before + text + after:
            raise RewriteDeclinedError("libcst would change other parts of the line")
        self._lines = split_lines(module.code)
        self._first, self._shift = before.count("\n") + 1, first_line - before.count("\n") - 1
        self._indent = len(indent.encode()) - get_added_indent(before)
        code = MetadataWrapper(module, unsafe_skip_copy=True).visit(self).code
        if self.pending:
            raise RewriteDeclinedError("libcst and ast report different positions for the line")
        return code[len(before) : len(code) - len(after)]

    def leave_node(self, original: Any, updated: Any) -> Any:
        if isinstance(original, cst.BaseExpression):
            return self._leave_expression(original, updated)
        if isinstance(original, cst.Arg | cst.Element | cst.DictElement | cst.Param):
            return self._leave_item(original, updated)
        return updated

    def _leave_expression(self, original: cst.BaseExpression, updated: Any) -> Any:
        span = self._get_span(original)
        for edit in self._pop_edits(AppendArguments, span):
            added = self.originals.fill_template(cst.parse_expression(f"_({edit.code})")).args
            arguments = [*updated.args]
            if arguments and isinstance(arguments[0].value, cst.GeneratorExp):
                raise RewriteDeclinedError("the call's only argument is a generator")
            tail = (
                _copy_trailing_tokens(arguments.pop(), [updated.args[-1], *added])
                if arguments
                else added
            )
            updated = updated.with_changes(args=[*arguments, *tail])
        for edit in self._pop_edits(ReplaceExpression, span):
            new = self.originals.fill_template(cst.parse_expression(edit.code))
            drops_parentheses = isinstance(updated, cst.Tuple) or (
                isinstance(new, cst.Call) and self._is_right_operand(original)
            )
            updated = self.parenthesize_node(new, cst.Name("_") if drops_parentheses else updated)
        needs_parentheses = isinstance(updated, cst.Tuple | cst.GeneratorExp)
        self.originals.transformed[span] = (
            updated if needs_parentheses else _strip_parentheses(updated)
        )
        return updated

    def _leave_item(self, original: Any, updated: Any) -> Any:
        if isinstance(original, cst.Param):
            last = original.annotation.annotation if original.annotation else original.name
            span = Span(*self._get_span(original.name)[:2], *self._get_span(last)[2:])
        else:
            span = self._get_span(original.value)
        for edit in self._pop_edits(ReplaceItem, span):
            items: Any
            if isinstance(original, cst.Param):
                items = cast(Any, cst.parse_statement(f"def _({edit.code}): pass")).params.params
            elif isinstance(original, cst.Arg):
                items = cast(Any, cst.parse_expression(f"_({edit.code})")).args
            else:
                brackets = "{%s}" if isinstance(original, cst.DictElement) else "[%s]"
                items = cast(Any, cst.parse_expression(brackets % edit.code)).elements
            filled = [self.originals.fill_template(item) for item in items]
            is_only_element = (
                isinstance(self.parents[-1], cst.Tuple) and len(self.parents[-1].elements) == 1
            )
            if is_only_element and len(filled) > 1:
                return cst.FlattenSentinel(filled)  # without the comma that made it a tuple
            return cst.FlattenSentinel(_copy_trailing_tokens(updated, filled))
        return updated

    def _is_right_operand(self, node: cst.CSTNode) -> bool:
        """Return whether `node` is the `(b)` of `a * (b)`, on one line and so without comments."""
        parent = self.parents[-1]
        is_operand = isinstance(parent, cst.BinaryOperation) and parent.right is node
        return is_operand and "\n" not in cst.Module([]).code_for_node(node)

    def _pop_edits(self, kind: type, span: Span) -> list[InlineEdit]:
        edits = [edit for edit in self.pending if isinstance(edit, kind) and edit.span == span]
        self.pending = [edit for edit in self.pending if edit not in edits]
        return edits

    def _get_span(self, node: Any) -> Span:
        """Return the span of `node` in the file, in `ast` coordinates."""
        start = end = self.get_metadata(PositionProvider, node)
        if isinstance(node, cst.Tuple | cst.GeneratorExp) and node.lpar:
            start = self.get_metadata(PositionProvider, node.lpar[-1])
            end = self.get_metadata(PositionProvider, node.rpar[0])
        return Span(*self._convert_position(start.start), *self._convert_position(end.end))

    def _convert_position(self, position: Any) -> tuple[int, int]:
        column = len(self._lines[position.line - 1][: position.column].encode())
        return position.line + self._shift, column + (
            self._indent if position.line == self._first else 0
        )


def _strip_parentheses(node: cst.BaseExpression) -> cst.BaseExpression:
    spaces = [p.whitespace_after for p in node.lpar] + [p.whitespace_before for p in node.rpar]
    is_plain = all(isinstance(space, cst.SimpleWhitespace) for space in spaces)
    return node.with_changes(lpar=[], rpar=[]) if is_plain else node


def _copy_trailing_tokens(item: Any, items: Sequence[Any]) -> list[Any]:
    """Return `items`, with the trailing comma and whitespace of `item` on the last one."""
    trailing = {
        n: getattr(item, n)
        for n in ("comma", "whitespace_after_arg", "whitespace_after_param")
        if hasattr(item, n)
    }
    plain = {name: cst.SimpleWhitespace("") for name in trailing} | {
        "comma": cst.MaybeSentinel.DEFAULT
    }
    return [new.with_changes(**plain) for new in items[:-1]] + [
        new.with_changes(**trailing) for new in items[-1:]
    ]
