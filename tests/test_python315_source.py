"""Editing source that uses the syntax of Python 3.15."""

import sys

import pytest

from harness import HEADER, contains_code, make_source

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15 syntax")
DROPOUT = make_source("return nn.Dropout(0.5)(x)")
STATIC = {"validate": False, "ignore": ["lazy-import"]}


@pytest.mark.parametrize(
    "expression",
    ["[*row for row in CALL]", "{**row for row in CALL}", "sum(*row for row in CALL)"],
)
def test_comprehension_with_unpacking_is_edited_and_formatted(project, expression):
    argument = "x" * 50
    text = make_source(f"return {expression}".replace("CALL", f"nn.Dropout(0.5)({argument})"))
    expected = expression.replace("CALL", f"F.dropout({argument}, p=0.5, training=True)")

    assert contains_code(project.rewrite(text, **STATIC), expected)


def test_new_import_is_sorted_among_lazy_imports(project):
    header = "import torch\nlazy from torch import nn\nlazy import yaml\n"
    new = project.rewrite(DROPOUT.replace(HEADER, header), **STATIC)

    assert new.startswith(header.replace("\n", "\nimport torch.nn.functional as F\n", 1))


def test_lazy_library_gets_no_eager_import(project):
    header = "lazy import torch\nlazy from torch import nn\n"
    new = project.rewrite(DROPOUT.replace(HEADER, header), **STATIC)

    assert new.startswith(f"{header}\n\nclass")
    assert "return nn.functional.dropout(" in new


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        (
            "lazy from torch.nn import Dropout",
            "import torch.nn.functional as F\nfrom torch import nn\n\n",
        ),
        ("lazy from torch.nn import Dropout, Linear", "\nlazy from torch.nn import Linear\n"),
    ],
)
def test_unused_lazy_import_is_removed(project, statement, expected):
    new = project.rewrite(make_source("return Dropout(0.5)(x)", top=statement), **STATIC)

    assert expected in new
    assert "Dropout" not in new
