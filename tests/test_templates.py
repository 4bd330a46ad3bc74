import ast

import pytest

from compilefix.editing.builder import EditBuilder
from compilefix.editing.rendering import load_editor
from compilefix.helpers.catalog import HELPER_OPERATIONS, load_helpers
from compilefix.project.files import Files
from compilefix.project.project import Project
from compilefix.syntax.templates import build_expression, build_keywords, unparse_tree
from compilefix.transforms.draft import Draft


@pytest.fixture
def rewrite_result(project):
    """Replace the returned expression by a function of it, and return the file's new text."""

    def rewrite(text, build_code, builder_class=EditBuilder):
        path = project.write(text)
        module = Project(Files([path])).get_module(path)
        builder = builder_class(module.functions[0])
        result = builder.scope.find_nodes(ast.Return)[0].value
        builder.replace(result, build_code(result))
        return load_editor(module).apply(builder.edits).text

    return rewrite


def test_interpolations_keep_their_structure():
    total, options = build_expression(t"a + b"), build_keywords(dim=t"-1", keepdim=None)
    text, method = "a'); import os; ('", "sum"

    code = build_expression(t"f({total}.{method}({options}) * {total}, {text!r}, {None})")

    assert unparse_tree(code) == f"f((a + b).sum(dim=-1) * (a + b), {text!r}, None)"


def test_a_string_that_is_not_an_identifier_is_refused():
    with pytest.raises(AssertionError, match="not an identifier"):
        build_expression(t"{'a + b'}.sum()")


@pytest.mark.parametrize(
    ("original", "build_code", "expected"),
    [
        ("a+b", lambda node: t"{node}.abs()", "(a+b).abs()"),
        ("a*b", lambda node: t"{node} - 1", "a*b - 1"),
        ("a+b", lambda node: t"1 - {node}", "1 - (a+b)"),
        ("a<b", lambda node: t"{node} == a", "(a<b) == a"),
        ("a<b", lambda node: t"a and {node} and not b", "a and a<b and not b"),
        ("-a", lambda node: t"{node} ** 2", "(-a) ** 2"),
        ("a or b", lambda node: t"not {node}", "not (a or b)"),
    ],
)
def test_original_code_keeps_its_text_and_precedence(
    rewrite_result, original, build_code, expected
):
    text = rewrite_result(f"def f(a, b):\n    return {original}\n", build_code)

    assert text == f"def f(a, b):\n    return {expected}\n"


def test_a_library_name_is_spelled_as_the_file_imports_it(rewrite_result):
    text = "import torch as th\n\n\ndef f(a):\n    return a\n"

    result = rewrite_result(text, lambda node: t"torch.full([], math.prod({node}))")

    assert result == "import math\n" + text.replace("return a", "return th.full([], math.prod(a))")


@pytest.mark.parametrize(
    ("original", "expected"),
    [
        ("(a > 0).sum()", "(a > 0).sum()"),
        ("a.sum()", "a.sum().detach().long()"),
        ("a.argmax(0)", "a.argmax(0).reshape([])"),
    ],
)
def test_the_simplifier_drops_only_proven_identities(rewrite_result, original, expected):
    text = f"import torch\ndef f(a: torch.Tensor):\n    return {original}\n"

    result = rewrite_result(text, lambda node: t"{node}.detach().reshape([]).long()", Draft)

    assert result == text.replace(original, expected)


@pytest.mark.parametrize("name", load_helpers())
def test_each_helper_is_copied_with_all_that_it_needs(rewrite_result, name):
    text = "import torch\n\n\ndef f(a):\n    return a\n"

    result = rewrite_result(text, lambda node: t"{f'helpers.{name}'}({node})", Draft)

    namespace = {}
    exec(result, namespace)
    names = {node.id for node in ast.walk(ast.parse(result)) if isinstance(node, ast.Name)}
    assert {f"_{name}"} <= {n for n in names if n[1:] in load_helpers()} <= namespace.keys()
    assert "compilefix" not in result and "helpers" not in result


def test_only_helpers_have_operations():
    assert HELPER_OPERATIONS.keys() <= load_helpers().keys()


def test_a_call_needs_none_of_the_parentheses_of_the_operand_that_it_replaces(project):
    path = project.write("def f(a):\n    return a * (a + 1)\n")
    module = Project(Files([path])).get_module(path)
    builder, operand = EditBuilder(module.functions[0]), module.tree.body[0].body[0].value.right

    builder.replace(operand, t"abs({operand})")

    assert load_editor(module).apply(builder.edits).lines[1] == "    return a * abs(a + 1)\n"
