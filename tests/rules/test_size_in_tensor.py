import pytest
import torch

from harness import assert_same_results, contains_code, load_module, make_source


def test_sizes_stay_python_numbers(project):
    forward = """
        axes = torch.arange(1, x.dim()).tolist()
        sizes = torch.tensor([x.shape, x.shape[::-1]])
        views = [x.reshape(rows, columns) for rows, columns in sizes]
        return views, x.sum(axes)
    """
    text = project.repair(make_source(forward))

    assert contains_code(text, "axes = list(range(1, x.dim()))")
    assert contains_code(text, "sizes = [x.shape, x.shape[::-1]]")


def test_the_root_of_a_size_is_not_the_size(project):
    text = make_source("return x / math.sqrt(torch.tensor(x.shape[1]))", top="import math")
    assert not project.apply(text, select=["size-in-tensor"]).rewrites


def test_sizes_that_are_also_used_as_a_tensor_are_left(project):
    forward = "sizes = torch.tensor(x.shape)\nreturn x.view(sizes[1], -1), sizes * 2"
    assert not project.apply(make_source(forward)).rewrites


PADDING = """
sizes: torch.Tensor = torch.Tensor([part.shape for part in (x, x[1:, 1:])])
missing = torch.ceil(sizes.max(dim=0).values / self.step) * self.step - sizes
missing[:, 0] = 0
if (missing == 0).all():
    return x
pad = torch.zeros(2, 4, dtype=torch.long)
pad[:, 1::2] = missing[:, range(1, -1, -1)]
return nn.functional.pad(x, pad[1].tolist())[:, : int(sizes.sum())]
"""


def test_arithmetic_on_a_table_of_sizes_becomes_comprehensions(project):
    text = project.repair(make_source(PADDING, "self.step = 3"), select=["size-in-tensor"])

    assert contains_code(text, "sizes = [list(part.shape) for part in (x, x[1:, 1:])]")
    assert contains_code(text, "for row in missing: row[0] = 0")
    assert contains_code(text, "[[0 for _ in range(4)] for _ in range(2)]")
    assert contains_code(text, "row[1::2] = [missing_row[index] for index in range(1, -1, -1)]")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("int(sizes.sum())]", "int(sizes.sum())] * sizes[0, 0]"),
        ("pad[:, 1::2] =", "view = pad[:, :2]\npad[:, 1::2] ="),
        ("torch.ceil(sizes.max(dim=0).values / self.step)", "(sizes.max(dim=0).values / 2)"),
        ("sizes.max(dim=0).values", "sizes.max(dim=0).values[:1]"),
    ],
    ids=["as a tensor", "view", "fraction", "broadcast"],
)
def test_a_table_that_a_list_cannot_replace_is_left(project, old, new):
    text = make_source(PADDING.replace(old, new), "self.step = 3")

    assert not project.apply(text, select=["size-in-tensor"]).rewrites


@pytest.mark.parametrize(
    "end", ["end = int(sizes[1] * self.ratio)", "scaled = sizes[1] * self.ratio\nend = int(scaled)"]
)
def test_a_product_that_may_be_truncated_keeps_its_precision(project, end):
    """`int(90 * 0.7)` is 63 in float32 and 62 in Python."""
    forward = f"sizes = torch.tensor(x.shape)\n{end}\nreturn x[:, :end] * 2"
    text = make_source(forward, "self.ratio = RATIO", top="RATIO = 1")

    assert not project.apply(text, select=["size-in-tensor"]).rewrites


def test_arithmetic_that_never_ran_does_not_repeat_a_list(project):
    forward = """
        sizes = torch.tensor(x.shape)
        if x.shape[0] > 50:
            doubled = sizes * 2
            return torch.zeros(doubled[0], doubled[1])
        return x.reshape(sizes[1], sizes[0]) * 2
    """
    project.apply(make_source(forward), select=["size-in-tensor"])

    assert load_module().Net()(torch.ones(60, 4)).shape == (120, 8)


def test_a_table_that_may_hold_a_float_keeps_its_precision(project):
    forward = """
        sizes = torch.tensor([x.shape[1], self.ratio])
        return x[:, : int(sizes[0] * sizes[1])] * 2
    """
    text = make_source(forward, "self.ratio = RATIO", top="RATIO = 1")
    project.apply(text, select=["size-in-tensor"])
    net = load_module().Net()
    net.ratio = 0.7

    assert net(torch.ones(2, 90)).shape == (2, 63)


def test_an_axis_of_length_one_still_broadcasts(project):
    forward = """
        sizes = torch.tensor([part.shape for part in x])
        largest = torch.tensor([[x.shape[1], x.shape[2] + 1]])
        missing = (largest - sizes).sum(0)
        return x.new_zeros(missing.tolist())
    """
    project.apply(make_source(forward, inputs="torch.randn(1, 2, 4)"), select=["size-in-tensor"])

    assert load_module().Net()(torch.ones(3, 2, 4)).shape == (0, 3)


def test_a_list_that_is_extended_is_not_a_proven_table_of_integers(project):
    forward = """
        sizes = [x.shape[0]]
        sizes.append(self.width)
        table = torch.tensor(sizes, dtype=torch.long)
        return x[: table[0], : table[1]] * 2
    """
    text = make_source(forward, "self.width = WIDTH", top="WIDTH = 2")
    project.apply(text)

    assert_same_results(
        text, project.read(), (torch.randn(2, 4),), lambda net: setattr(net, "width", 2.5)
    )
