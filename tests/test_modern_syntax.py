"""Rewrites inside the syntax that Python 3.10 to 3.14 added."""

import pytest

from harness import contains_code, make_source

LONG_NAME = "x" * 50


@pytest.mark.parametrize(
    "forward",
    [
        "match CALL.shape:\n    case _:\n        return x",
        "match x.ndim:\n    case 1 if CALL.any():\n        return x",
        'match x.ndim:\n    case "é": return CALL  # one line',
        "match x.shape:\n    case [_]: y = CALL",
        "match x.shape:\n    case (\n        1,\n    ) if CALL.any():\n        return x",
        "match (\n    CALL.shape,\n    x,\n):\n    case _:\n        return x",
        "match = CALL\ncase = CALL\nreturn match, case",
        "try:\n    return x[9]\nexcept IndexError, KeyError: return CALL",
        "try:\n    x = x[9]\nexcept* IndexError, KeyError: x = CALL",
        'return CALL, t"{x!r:>{9}} {{}}"',
        'return CALL, t"""\n  {x}\n"""',
        "def scale[T: float, *Rest](factor: T, y=CALL): return y * factor\nreturn scale(2)",
    ],
)
def test_expression_is_replaced_in_place(project, forward):
    old = make_source(forward.replace("CALL", "nn.Tanh()(x)"))
    expected = make_source(forward.replace("CALL", "self.tanh(x)"), "self.tanh = nn.Tanh()")

    assert project.rewrite(old, validate=False) == expected


@pytest.mark.parametrize(
    "forward",
    [
        "match CALL.shape:\n    case _:\n        return x",
        "match x:\n    case _ if CALL:\n        pass",
    ],
)
def test_long_match_line_is_formatted(project, forward):
    call = f"nn.Dropout(0.5)({LONG_NAME})"
    new = project.rewrite(make_source(forward.replace("CALL", call)), validate=False)

    assert contains_code(
        new, forward.replace("CALL", f"F.dropout({LONG_NAME}, p=0.5, training=True)")
    )
    assert max(map(len, new.splitlines())) <= 100


def test_one_line_case_is_split_for_a_statement_edit(project):
    forward = "match x.ndim:\n    case 2: act = nn.Tanh(); return act(x)"
    new = project.rewrite(make_source(forward), validate=False)

    assert "            case 2:\n                return self.act(x)\n" in new


def test_template_string_field_is_not_edited(project):
    text = make_source('return t"{nn.Tanh()(x)}"')

    assert "t-string" in project.get_decline_reasons(text, validate=False)


def test_new_import_avoids_the_name_of_a_type_parameter(project):
    text = make_source("return nn.Dropout(0.5)(x)").replace("class Net(", "class Net[F](")

    assert "return nn.functional.dropout(" in project.rewrite(text, validate=False)


def test_a_variable_is_not_inlined_into_a_template_string(project):
    forward = """
        scale = 2
        template = t"scale {scale}"
        return nn.Softmax(dim=-1)(x) * template.interpolations[0].value
    """

    text = project.rewrite(make_source(forward))

    assert "self.softmax(x)" in text
    assert 'scale = 2\n        template = t"scale {scale}"' in text
