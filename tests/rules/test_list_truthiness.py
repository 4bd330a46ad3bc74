from harness import contains_code, make_source

ONLY = {"select": ["list-truthiness"]}
LIST = "[torch.randn(2), torch.randn(2)]"


def test_a_value_that_may_be_none_still_fails_the_assert(project):
    new = project.repair(make_source("assert x, 'empty'\nreturn sum(x)", inputs=LIST), **ONLY)

    assert contains_code(new, "assert bool(x), 'empty'")


def test_a_proven_list_is_tested_by_its_length(project):
    text = make_source("parts = [x, x]\nassert parts\nreturn sum(parts)")

    assert contains_code(project.rewrite(text, validate=False, **ONLY), "assert len(parts) > 0")


def test_an_assert_that_blocks_nothing_is_not_a_finding(project):
    report = project.apply(make_source("sizes = [1, 2]\nassert sizes\nreturn x * 2"), **ONLY)

    assert not report.changes
    assert not report.findings
