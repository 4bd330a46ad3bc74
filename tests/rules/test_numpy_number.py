import pytest
import torch

from harness import assert_same_results, contains_code, make_source

TOP = "import math\nimport numpy as np"


def test_a_sum_of_sizes_leaves_numpy(project):
    forward = "return x + torch.tensor(np.zeros((2, np.sum(self.widths[:2])), dtype=np.float32))"
    text = project.repair(make_source(forward, "self.widths = [1, 3, 5]", top=TOP))

    assert contains_code(text, "np.zeros((2, sum(self.widths[:2]))")


def test_sizes_and_limits_leave_numpy(project):
    forward = """
        count = np.prod(x.shape)
        top = 2 * np.ceil(np.log(x.shape[1])).astype("int").item()
        lowest = float(np.finfo(torch.tensor(0, dtype=x.dtype).numpy().dtype).min)
        return x.view(int(count // 2), 2).flatten().topk(top)[0].clamp(min=lowest)
    """
    text = project.repair(make_source(forward, top=TOP))

    assert contains_code(text, "count = math.prod(x.shape)")
    assert contains_code(text, "2 * math.ceil(math.log(x.shape[1]))")
    assert contains_code(text, "float(torch.finfo(x.dtype).min)")


@pytest.mark.parametrize("number", ["1 / depth", "np.sqrt(depth - 1)"])
def test_a_float_that_may_not_be_finite_stays_in_numpy(project, number):
    forward = f"""
        depth = np.log(x.shape[1])
        count = np.ceil(depth).astype("int").item()
        return x.topk(count)[0].sum() + float({number})
    """

    assert "inf or NaN" in project.get_decline_reasons(
        make_source(forward, top=TOP), select=["numpy-number"]
    )


def test_a_float_decides_the_dtype_of_a_range_that_never_ran(project):
    forward = """
        steps = np.ceil(x.shape[0] / 2)
        if x.shape[0] > 50:
            return torch.arange(steps)
        return x.view(steps.astype(int).item(), -1) * 2
    """
    old = make_source(forward, top=TOP)
    project.apply(old, select=["numpy-number"])

    assert_same_results(old, project.read(), [torch.ones(60, 4)])
