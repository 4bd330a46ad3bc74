import pytest

from harness import contains_code, make_source

ONLY = {"select": ["fresh-weights"]}
FRESH = make_source("return nn.Linear(self.width, 2).to(x.device)(x)", "self.width = 4")


def test_is_reported_as_a_bug_and_left_by_default(project):
    [finding] = project.apply(FRESH, **ONLY).findings

    assert "likely a bug" in finding.message
    assert "--unsafe-fixes" in finding.why_left
    assert project.read() == FRESH


def test_is_hoisted_on_request_and_states_the_difference(project):
    [rewrite] = project.apply(FRESH, unsafe_fixes=True, **ONLY).rewrites

    assert "state_dict" in rewrite.trade_off
    assert contains_code(project.read(), "self.width = 4\nself.linear = nn.Linear(self.width, 2)")


def test_a_layer_of_the_first_call_moves_to_the_constructor(project):
    forward = "if self.head is None:\n    self.head = nn.Linear(4, 2)\nreturn self.head(x)"
    new = project.repair(make_source(forward, "self.head = None"), unsafe_fixes=True, **ONLY)

    assert contains_code(
        new, "self.head = nn.Linear(4, 2)\ndef forward(self, x):\nreturn self.head(x)"
    )
    assert "None" not in new


def test_equal_constructions_get_separate_layers(project):
    text = make_source("return nn.Linear(4, 4)(x) + nn.Linear(4, 4)(x)")
    new = project.rewrite(text, validate=False, unsafe_fixes=True, **ONLY)

    assert contains_code(new, "return self.linear(x) + self.linear_2(x)")


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        ("return nn.Linear(x.shape[-1], 2)(x)", "not fixed at construction"),
        ("return [nn.Linear(4, 2)(row) for row in x]", "in a loop"),
        ("return nn.Linear(4, 2).half()(x)", "another dtype"),
    ],
)
def test_declines(project, forward, reason):
    assert reason in project.get_decline_reasons(
        make_source(forward), validate=False, unsafe_fixes=True, **ONLY
    )


def test_a_layer_that_a_decorator_caches_is_not_reported(project):
    top = "import functools\n@functools.cache\ndef head():\n    return nn.Linear(4, 2)"

    assert not project.check(make_source("return head()(x)", top=top), **ONLY).findings
