import runpy

import pytest
import torch

from harness import assert_same_results, contains_code, create_captured_model, make_source


def load(project):
    return runpy.run_path(str(project.root / "model.py"))["Net"]()


def test_arithmetic_neither_wraps_nor_leaks_gradients(project):
    forward = """
        levels = image.max().item() + 1
        weight = float(x.abs().mean())
        total = x.sum() * weight
        return image.float() / levels, total
    """
    inputs = "torch.randn(4), torch.tensor([3, 9], dtype=torch.uint8)"
    project.repair(make_source(forward, params="x, image", inputs=inputs))
    x = torch.ones(2, requires_grad=True)
    scaled, total = create_captured_model()(x, torch.tensor([255], dtype=torch.uint8))
    total.backward()

    assert scaled.item() == 255 / 256
    assert (total.dtype, x.grad.tolist()) == (torch.float32, [1.0, 1.0])


def test_min_and_max_treat_nan_as_python_does(project):
    forward = """
        floor = max(0.5, x.std().item())
        return torch.ones_like(x) * floor, x / min(x.std().item(), 2)
    """
    project.repair(make_source(forward))
    floored, capped = create_captured_model()(torch.ones(1))

    assert floored.item() == 0.5
    assert capped.isnan().all()


def test_a_division_by_zero_still_stops(project):
    project.repair(make_source("return x * (1 / x.abs().sum().item())"), unsafe_fixes=True)
    with pytest.raises(ZeroDivisionError, match="division by zero"):
        load(project)(torch.zeros(2))
    with pytest.raises(RuntimeError, match="division by zero"):
        create_captured_model()(torch.zeros(2))


def test_a_buffer_is_copied_unless_the_call_also_writes_to_it(project):
    init = "self.register_buffer('total', torch.ones(1))"
    text = project.repair(make_source("return x * self.total.item()", init))
    forward = "before = self.total.item()\nself.total += 1\nreturn x * before"

    assert contains_code(text, "self.total.detach().reshape(()).clone()")
    assert "later write" in project.get_decline_reasons(make_source(forward, init))


def test_a_conversion_moves_into_the_branch_that_needs_it(project):
    forward = """
        count = int(self.count)
        self.count += 1
        if self.verbose:
            x = x[:count]
        return x
    """
    init = "self.verbose = False\nself.register_buffer('count', torch.tensor(1))"
    assert contains_code(
        project.repair(make_source(forward, init)), "if self.verbose: count = int(count)"
    )


def test_a_returned_number_needs_the_global_setting(project):
    text = make_source("return x + 1, x.sum().item()")

    assert "needs it as a Python number" in project.get_decline_reasons(text)
    assert "capture_scalar_outputs = True" in project.repair(text, unsafe_fixes=True)


def test_what_a_tensor_cannot_do_is_left(project):
    forward = """
        b = x.half() / x.sum().item()
        c = x.long() * x.mean().item()
        return b, c
    """
    reasons = project.get_decline_reasons(make_source(forward))

    assert "float16" in reasons
    assert "would change the dtype" in reasons


def test_captured_runs_stop_where_python_would_raise(project):
    forward = """
        a = math.sqrt(x.max().item()) + math.log(x.abs().sum() + 1) + math.cos(float(x.sum()))
        b = 0.9 ** x.mean().item() + int(x.abs().max()) % 3 + math.exp(-x.std().item())
        return x * a * b
    """
    project.repair(make_source(forward, top="import math"), unsafe_fixes=True)

    with pytest.raises(ValueError, match="nonnegative"):
        load(project)(-torch.ones(2))
    with pytest.raises(RuntimeError, match="math domain error"):
        create_captured_model()(-torch.ones(2))


def test_an_error_that_the_project_catches_is_left(project):
    forward = """
        try:
            return x * math.sqrt(x.max().item())
        except ValueError:
            return x * 0
    """

    assert "may catch the ValueError" in project.get_decline_reasons(
        make_source(forward, top="import math")
    )


def test_a_large_number_is_not_rounded_to_half_precision(project):
    project.repair(make_source("return x / (x != 7).sum().item()"))
    x = torch.ones(70_000, dtype=torch.float16, device="cpu")

    assert create_captured_model()(x).equal(x / 70_000)
    assert torch.compile(load(project), backend="eager")(x).equal(x / 70_000)


def test_flags_lookups_and_fills_take_the_tensor(project):
    forward = """
        h = x * self.table[step.item() % 3] + torch.full_like(x, x.min().item())
        is_negative = bool((x < 0).any())
        if is_negative:
            h = h * 2
        return h + 1
    """
    init, inputs = "self.register_buffer('table', torch.rand(3))", "torch.randn(9), torch.tensor(1)"

    project.repair(make_source(forward, init, params="x, step", inputs=inputs), unsafe_fixes=True)


def test_bounds_writes_and_tests_take_the_tensor(project):
    forward = """
        low, high = x.min().item(), x.max().item()
        y = x.detach().clamp(min=low / 2, max=high / 2)
        y[x > 1] = high
        assert not high > 1e9, "too large"
        return torch.where(y > 0, y, low)
    """
    project.repair(make_source(forward))


def test_lists_sums_and_shifts_stay_in_tensors(project):
    forward = """
        low, high = x[0, :2].sort().values.tolist()
        weights = x[1].tolist()
        h = x.detach().clamp(low, high) * weights[2]
        total = 0
        for share in x[0].abs().tolist():
            total += share
        return h / (total + 1), x.roll(int(at), 1), x.narrow(1, at.item(), 2) * 2
    """
    project.repair(
        make_source(forward, params="x, at", inputs="torch.randn(2, 4), torch.tensor(1)"),
        unsafe_fixes=True,
    )
    x = torch.randn(2, 6)

    for position in torch.tensor([-3, 0, 4]):
        torch.testing.assert_close(create_captured_model()(x, position), load(project)(x, position))


def test_a_quotient_of_counts_is_not_cut_off_or_compared(project):
    """49 * (1 / 49) is less than 1."""
    forward = "share = (x > 0).sum().item() / len(x)\nreturn x * int(share)"

    assert "by a rounding" in project.get_decline_reasons(
        make_source(forward), select=["tensor-to-number"]
    )


def test_a_bound_of_clamp_stays_a_number_where_gradients_flow(project):
    text = make_source("return x.clamp(max=x.mean().item())")

    assert "another gradient" in project.get_decline_reasons(text, select=["tensor-to-number"])


def test_a_count_takes_a_float_addition_that_never_ran(project):
    forward = """
        count = (x > 0).sum().item()
        if x.shape[0] > 50:
            count += 0.5
        return x * count
    """
    project.repair(make_source(forward))

    assert create_captured_model()(torch.ones(60, 1)).unique().item() == 60.5


def test_an_addition_does_not_reach_the_variable_that_a_number_came_from(project):
    forward = """
        base = float(x.sum())
        total = base
        if x.shape[0] > 50:
            total += 1.0
        return x * total - x * base
    """

    assert "later additions" in project.get_decline_reasons(make_source(forward))


def test_eager_only_code_still_gets_a_number(project):
    forward = """
        peak = x.sigmoid().max().item()
        if not torch.compiler.is_compiling():
            if x.shape[0] > 50:
                return repr(peak)
        return x.sigmoid() * peak
    """
    project.repair(make_source(forward))

    assert load(project)(torch.zeros(60, 4)) == "0.5"


def test_an_integer_factor_keeps_an_integer_dtype(project):
    forward = "return x * ((x > 0).sum().item() + self.offset)"
    old = make_source(forward, "self.offset = OFFSET", top="OFFSET = 1")

    assert_same_results(old, project.repair(old), [torch.arange(4)])


def test_a_fill_value_that_may_be_an_int_or_a_float_is_left(project):
    text = make_source("return torch.full((2,), min(x.sigmoid().sum().item(), 1000))")

    assert "kind of number" in project.get_decline_reasons(text)
