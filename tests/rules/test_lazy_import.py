import torch

from harness import assert_same_results, contains_code, make_source

STATIC = {"select": ["lazy-import"], "validate": False}


def test_a_dotted_name_is_resolved_in_the_constructor(project):
    text = make_source(
        "return torch.special.expit(x)",
        top="__lazy_modules__ = ['torch.special']\nimport torch.special",
    )
    new = project.rewrite(text, **STATIC)

    assert contains_code(new, "super().__init__()\ntorch.special  # noqa: B018")
    assert_same_results(text, new, [torch.randn(2, 4)])


def test_a_local_variable_of_the_constructor_prevents_the_rewrite(project):
    text = make_source(
        "return x * sqrt(2)", "sqrt = 1", top="__lazy_modules__ = ['math']\nfrom math import sqrt"
    )

    assert "sqrt is a local variable" in project.get_decline_reasons(text, **STATIC)
