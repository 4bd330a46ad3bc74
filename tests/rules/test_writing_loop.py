import pytest
import torch

from harness import assert_same_results, contains_code, make_source

ONLY_THIS_RULE = {"select": ["writing-loop"]}
FORWARD = """
marks = torch.nonzero(x == 0)
spans = torch.zeros(x.shape).unsqueeze(-1).repeat(1, 1, 2)
previous = 0
for i in range(marks.shape[0]):
    row, column = marks[i]
    if column > previous:
        spans[row, previous:column, 0] = torch.arange(column - previous, device=x.device)
    previous = column
return spans * self.scale
"""


def build_model(forward):
    inputs = "torch.tensor([[1, 2, 0, 3, 0], [4, 0, 5, 6, 7]])"
    return make_source(forward, "self.scale = nn.Parameter(torch.ones(2))", inputs=inputs)


def test_the_loop_and_its_nonzero_call_move_into_an_operator(project):
    new = project.repair(build_model(FORWARD), targets=["compile"], **ONLY_THIS_RULE)

    assert contains_code(new, 'mutates_args=("spans",)')
    assert contains_code(new, "(x, previous, spans) else: marks = torch.nonzero(x == 0)")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return spans", "return previous + spans"),
        ("torch.arange(column - previous, device=x.device)", "torch.rand(())"),
        ("torch.arange(column - previous, device=x.device)", "self.scale[0]"),
        ("spans = torch.zeros(x.shape)", "spans = (x * self.scale[0])"),
        ("    previous = column", "    previous = column\n    column += 1"),
        ("previous = 0", "previous = 0\nother = spans[0]"),
    ],
    ids=["result", "random", "weight", "gradient", "write to a view", "alias"],
)
def test_a_loop_that_does_more_than_fill_in_is_left(project, old, new):
    assert not project.apply(build_model(FORWARD.replace(old, new)), **ONLY_THIS_RULE).rewrites


def test_a_parameter_that_no_run_has_read_may_have_another_type(project):
    forward = """
    spans = torch.zeros(x.shape)
    for row, column in torch.nonzero(x == 0):
        if column > 99:
            spans[row, column] = fill
        spans[row, 0] += 1
    return spans + 1
    """
    source = make_source(forward, params="x, fill", inputs="torch.zeros(2, 4).long(), 1")

    assert "the type of `fill`" in project.get_decline_reasons(source, **ONLY_THIS_RULE)


def build_row_fill(loop, allocation="torch.zeros(x.shape)", result="filled * x"):
    forward = f"filled = {allocation}\n{loop}\nreturn {result}"
    inputs = "torch.randn(3, 4), torch.tensor([1, 3, 2]), torch.tensor([0, 1, 1])"
    return make_source(forward, "self.count = 2", params="x, ends, starts", inputs=inputs)


PREFIX_LOOP = "for row in range(x.shape[0]):\n    filled[row, : ends[row]] = 1"


@pytest.mark.parametrize(
    "loop",
    [
        PREFIX_LOOP,
        "for row in range(len(x)):\n    filled[row, starts[row] : ends[row]] = -2.5",
        "for row, start in enumerate(starts):\n    filled[row, start:] = 1",
    ],
    ids=["prefix", "both bounds", "enumerate"],
)
def test_a_row_fill_is_vectorised_with_the_semantics_of_a_slice(project, loop):
    old = build_row_fill(loop)
    new = project.repair(old, **ONLY_THIS_RULE)
    ends = torch.tensor([-9, -4, -1, 0, 4, 127, 2, 3], dtype=torch.int8)
    starts = torch.tensor([0, -9, -3, 1, 9, -1])

    assert "custom_op" not in new
    assert_same_results(old, new, [torch.randn(7, 4), ends, torch.cat([starts, starts[:1]])])
    assert_same_results(old, new, [torch.randn(6, 4, 2), ends[:, None], starts])
    assert_same_results(old, new, [torch.randn(2, 4), [None, 2], [1, None]])


def test_a_row_fill_may_cover_only_some_rows(project):
    old = build_row_fill(PREFIX_LOOP.replace("x.shape[0]", "self.count"))
    new = project.repair(old, **ONLY_THIS_RULE)
    arguments = [torch.randn(3, 4), torch.tensor([1, 3, 2]), None]

    for count in (-1, 0, 1):
        assert_same_results(old, new, arguments, lambda net, n=count: setattr(net, "count", n))


@pytest.mark.parametrize(
    "text",
    [
        build_row_fill(PREFIX_LOOP, result="filled * row"),
        build_row_fill(PREFIX_LOOP, allocation="torch.zeros(1, 4).expand(3, 4)"),
        build_row_fill(PREFIX_LOOP, allocation="ends[:, None].repeat(1, 4)"),
        build_row_fill(PREFIX_LOOP.replace("= 1", "= row")),
        build_row_fill(PREFIX_LOOP.replace("ends[row]", "ends[row] : 2")),
    ],
    ids=["live index", "overlapping rows", "not from a factory", "varying value", "step"],
)
def test_other_row_loops_are_not_vectorised(project, text):
    assert not project.apply(text, **ONLY_THIS_RULE).rewrites


def test_a_write_to_an_expanded_tensor_reaches_every_row(project):
    forward = """
    filled = torch.zeros(1, 5).expand(x.shape[0], 5)
    for row, column in torch.nonzero(x == 0):
        filled[row, column] = 1
    return filled * 2
    """
    text = make_source(forward, inputs="torch.tensor([[1, 0, 2, 0, 3]])")

    assert not project.apply(text, **ONLY_THIS_RULE).rewrites
