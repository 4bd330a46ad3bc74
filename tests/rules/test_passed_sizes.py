import runpy

import pytest
import torch

from harness import contains_code, make_source

ONLY_THIS_RULE = {"select": ["passed-sizes"]}
LEVELS = """
def levels(flat, shapes):
    start = 0
    found = []
    for number, (rows, columns) in enumerate(shapes):
        found.append(flat[start : start + rows * columns].view(rows, columns) * rows)
        start += rows * columns
    return found


class Encoder(nn.Module):
    def forward(self, flat, shapes, sizes):
        return levels(flat, shapes)
"""
FORWARD = """
sizes = [tuple(x.shape), tuple(x.T.shape)]
shapes, flat = None, torch.cat([x.flatten(), x.flatten()])
shapes = torch.as_tensor(sizes)
return self.encoder(flat, shapes, sizes), shapes.prod(1)
"""
TEXT = make_source(FORWARD, "self.encoder = Encoder()", top=LEVELS)


def test_the_list_is_passed_and_checked_where_it_came_from_outside(project):
    new = project.repair(TEXT, unsafe_fixes=True, **ONLY_THIS_RULE)
    encoder = torch.compile(runpy.run_path("model.py")["Encoder"](), backend="eager")

    assert contains_code(new, "return levels(flat, sizes) else: return levels(flat, shapes)")
    with pytest.raises(RuntimeError, match="shapes and sizes differ"):
        encoder(torch.ones(6), torch.tensor([[2, 3]]), [(3, 2)])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("    return found", "    return found, shapes * 2"),
        ("        start += rows", "        first = start\n        start += rows"),
    ],
    ids=["as a tensor", "alias of the accumulator"],
)
def test_sizes_that_need_to_be_a_tensor_are_left(project, old, new):
    assert not project.apply(TEXT.replace(old, new), **ONLY_THIS_RULE).rewrites


def test_a_tensor_that_may_hold_a_float_keeps_its_precision(project):
    """`int(90 * 0.7)` is 63 in float32 and 62 in Python."""
    top = "RATIO = 1\n\ndef crop(x, sizes):\n    return x[:, : int(sizes[0] * sizes[1])] * 2"
    forward = "sizes = [x.shape[1], self.ratio]\ntable = torch.tensor(sizes)\nreturn crop(x, table)"
    text = make_source(forward, "self.ratio = RATIO", top=top)

    assert "may round or truncate" in project.get_decline_reasons(text, **ONLY_THIS_RULE)
