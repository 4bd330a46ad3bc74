import pytest

from harness import contains_code, make_source


@pytest.mark.parametrize(
    ("options", "reduction"),
    [("size_average=True", "mean"), ("size_average=False", "sum"), ("reduce=False", "none")],
)
def test_the_options_become_a_reduction(project, options, reduction):
    text = make_source(f"return nn.L1Loss({options})(x, x)")
    text = project.rewrite(text, validate=False, select=("legacy-reduction",))
    assert contains_code(text, f'nn.L1Loss(reduction="{reduction}")')


def test_an_option_that_may_be_none_is_declined(project):
    text = make_source("return nn.L1Loss(size_average=self.average)(x, x)")
    assert "may be None" in project.get_decline_reasons(
        text, validate=False, select=("legacy-reduction",)
    )
