import textwrap

import pytest

from harness import contains_code, make_source

FORWARD = """
    try:
        import faster_kernels
    except ImportError:
        faster_kernels = None
    return faster_kernels.relu(x) if faster_kernels else x.relu()
"""


def test_an_optional_import_moves_to_the_top(project):
    text = project.repair(make_source(FORWARD))
    assert contains_code(text, "faster_kernels = None class Net")


def test_a_probe_stays_behind_its_guard(project):
    forward = 'return x + (hasattr(torch.backends, "mkl") and torch.backends.mkl.is_available())'

    assert contains_code(project.repair(make_source(forward)), '"mkl") and _mkl_is_available()')


def test_an_import_is_left_where_the_search_path_changes(project):
    project.write("import sys\nsys.path.append('vendor')\n", "train.py")

    assert "train.py modifies sys.path" in project.get_decline_reasons(make_source(FORWARD))


def test_an_import_that_would_hide_a_name_is_left(project):
    assert "another meaning" in project.get_decline_reasons(
        make_source(FORWARD, top="faster_kernels = 1")
    )


@pytest.mark.parametrize(
    "forward",
    [
        f"if self.is_fused:\n{FORWARD}return x",
        f"if not self.is_fused:\n    return x\n{textwrap.dedent(FORWARD)}",
    ],
    ids=["branch", "early-return"],
)
def test_an_import_that_another_configuration_skips_is_left(project, forward):
    assert "is conditional" in project.get_decline_reasons(
        make_source(forward, "self.is_fused = True")
    )
