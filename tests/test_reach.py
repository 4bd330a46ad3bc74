"""Which code counts as part of a model."""

import pytest

from compilefix.project.call_graph import find_captured_scopes
from compilefix.project.files import Files
from compilefix.project.project import Project
from harness import contains_code, make_source

DECORATED = make_source(
    "return x + 1",
    top="""
    import functools


    def scaled(factor):
        print("defining")

        def decorate(forward):
            print("decorating")

            def normalised(x):
                return nn.Softmax(dim=-1)(x)

            @functools.wraps(forward)
            def wrapper(self, x):
                if x.sum() > 0:
                    x = x * factor
                return forward(self, normalised(x))

            return wrapper

        return decorate
    """,
).replace("    def forward(self", "    @scaled(2)\n    def forward(self")


def test_only_the_wrapper_of_a_decorator_is_statically_reachable(project):
    rules = [finding.rule for finding in project.check(DECORATED).findings]

    assert rules == ["module-in-forward"]


def test_the_wrapper_of_a_decorator_is_repaired(project):
    new = project.repair(DECORATED.replace("normalised(x))", "normalised(x + 1))"))

    assert contains_code(new, 'print("decorating")\ndef normalised')


def test_an_executed_closure_does_not_make_its_enclosing_function_reachable(project):
    top = """
    def flipper():
        print(nn.Linear(4, 4))

        def flipped(x):
            return -x if x.sum() > 0 else x * 2

        return flipped


    flip = flipper()
    """
    report = project.apply(make_source("return flip(x)", top=top))

    assert [rewrite.rule for rewrite in report.rewrites] == ["tensor-branch"]
    assert not report.findings


def list_captured_scopes(project, text):
    return list(map(str, find_captured_scopes(Project(Files([project.write(text)])))))


@pytest.mark.parametrize("note", ["", "# torch compile", '"""torch compile."""'])
def test_comments_and_docstrings_do_not_affect_reachability(project, note):
    project.write("from torch import compile as optimize\n", "compat.py")
    stage = "from steps import Base\nclass Stage(Base):\n    def forward(self, x): ...\n"
    step = "from compat import optimize\ndef step(x): ...\noptimize(step)\n"

    assert list_captured_scopes(project, f"{note}\n{stage}{step}") == []
    assert list_captured_scopes(project, f"{note}\nimport torch\n{stage}") == ["Stage.forward"]


@pytest.mark.parametrize("use", ["@optimize\ndef step(x): ...", "def step(x): ...\noptimize(step)"])
def test_an_alias_of_compile_marks_an_entry_point(project, use):
    text = f"from torch import compile as optimize\n{use}\n"

    assert list_captured_scopes(project, text) == ["step"]
