import runpy

import pytest
import torch

from harness import assert_same_results, contains_code, create_captured_model, make_source

ONLY = {"select": ["tensor-branch"]}
PAIR = {"params": "x, y", "inputs": "torch.randn(3, 4), torch.randn(3, 4)"}


def test_chains_expressions_and_early_returns(project):
    forward = """
    h = x * y
    if h.sum().item() > 0.1:
        h = h * 2
    elif not h.abs().max() or y.isnan().any():
        h = h + 1
    else:
        scale = h.abs().mean()
        h = h / scale
    h = h.tanh() if y.mean() > 0 else -h
    if x.sum() == 0:
        return h * 0, y + 1
    size = h.abs().sum().sqrt()
    return h / size, y * 2
    """

    project.repair(make_source(forward, **PAIR), **ONLY)

    assert not project.check(**ONLY).findings


def test_sides_keep_their_own_dtypes_under_autocast(project):
    forward = "h = self.layer(x)\nif x.sum() > 0:\n    h = h + x\nreturn h * 2"
    project.repair(make_source(forward, "self.layer = nn.Linear(4, 4)"), unsafe_fixes=True, **ONLY)
    net, x = create_captured_model(), torch.ones(2, 4)

    with torch.autocast("cpu"):
        assert (net(x).dtype, net(-x).dtype) == (torch.float32, torch.bfloat16)


def test_sides_that_broadcast_on_other_inputs_keep_their_shapes(project):
    forward = "h = x * 2\nif x.sum() > 0:\n    h = h + y.detach()\nreturn h.sum()"
    project.repair(make_source(forward, **PAIR), **ONLY)
    net, given = runpy.run_path("model.py")["Net"](), (-torch.ones(3, 1), torch.ones(3, 4))

    assert net(*given) == -6
    assert torch.compile(net, backend="eager")(*given) == -6


def test_hidden_writes_and_swapped_layers_are_left(project):
    top = "def bump(t):\n    if len(t) == 7:\n        t.add_(1)"
    init = "self.act = nn.ReLU(inplace=True)\nself.norm = nn.Tanh() if 1 else nn.BatchNorm1d(4)"
    forward = """
    a, b, c = x * 2, x * 3, x * 4
    passed = a
    if y.sum() > 0:
        passed = a * 2
    bump(passed)
    if y.mean() > 0:
        view = b * 2
    else:
        view = b
    if len(b) == 7:
        b.add_(1)
    if y.max() > 0:
        c = self.act(c)
    if y[0, 0] > 0:
        c = self.norm(c)
    return a + passed + view + c
    """
    text = make_source(forward, init, top=top, **PAIR)

    why = project.get_decline_reasons(text, unsafe_fixes=True, **ONLY)

    assert "passed is changed in place later" in why
    assert "b is changed in place later" in why
    assert "`self.act(c)` may not be safe" in why
    assert "`self.norm(c)` may not be safe" in why


def test_an_earlier_step_that_one_side_drops_is_taken_again_on_shielded_inputs(project):
    forward = """
    low, size = x.min(), x.pow(2).sum().sqrt()
    h = x * 3
    if size > 0:
        h = (h - low) / size
    return h
    """

    assert contains_code(
        project.repair(make_source(forward), **ONLY),
        "torch.where(condition, safe_x.pow(2).sum().sqrt(), 1)",
    )


def test_a_side_keeps_its_message_and_its_formula(project):
    forward = """
    h = x * 2
    if h.dim() == 1:
        h = h[None]
    elif x.dim() == 2 and h.sum() < 0:
        print("negative", h.sum().item())
        h = mirrored(h)
    else:
        h = h + 1
    return h
    """
    text = make_source(forward, top="def mirrored(t):\n    return (-t).log()")

    assert "custom_op" in project.repair(text, unsafe_fixes=True, **ONLY)


def test_variables_that_read_each_other_are_set_at_once(project):
    forward = "a, b = x + 1, y + 1\nif x.sum() > 0:\n    t = a\n    a = b\n    b = t\nreturn a - b"

    project.repair(make_source(forward, **PAIR), **ONLY)
    net, x, y = create_captured_model(), torch.ones(3, 4), torch.zeros(3, 4)

    assert net(x, y).equal(y - x)
    assert net(-x, y).equal(-x - y)


def test_a_python_test_stays_in_python_and_updates_stay_in_place(project):
    forward = """
    h = x + y
    if y is not None and y.sum() > 0:
        h *= 0.1
        h += x
    return h
    """

    new = project.repair(make_source(forward, **PAIR), **ONLY)

    assert contains_code(new, "if y is not None: condition = y.sum() > 0")


def test_a_guarded_masked_mean_is_repaired_by_two_rules(project):
    forward = """
    keep = y > 0
    if keep.any():
        loss = x[keep].pow(2).mean()
    else:
        loss = x.sum() * 0
    return loss
    """

    project.repair(make_source(forward, **PAIR), select=["tensor-branch", "boolean-mask"])


def test_first_batch_initialisation_costs_eager_runs_nothing(project):
    init = """
    self.shift = nn.Parameter(torch.zeros(4))
    self.register_buffer("spread", torch.ones(4))
    self.register_buffer("peak", torch.zeros(()))
    self.register_buffer("ready", torch.tensor(0, dtype=torch.uint8))
    """
    forward = """
    if self.ready.item() == 0:
        with torch.no_grad():
            mean = x.mean(0)
            self.spread.mul_(0.5).add_(x.std(0))
        self.shift.data.copy_(-mean)
        self.peak = self.peak + x.detach().max()
        self.ready.fill_(1)
    return (x + self.shift) + self.spread
    """

    assert "pending backward pass" in project.get_decline_reasons(
        make_source(forward, init), **ONLY
    )
    new = project.repair(make_source(forward, init), unsafe_fixes=True, **ONLY)

    assert contains_code(new, "elif self.ready.item() == 0:")


@pytest.mark.parametrize(
    ("forward", "difference"),
    [
        ("if x.sum() > 0:\n    return self.layer(x)\nreturn x * 2", "zero instead of None"),
        ("if x.sum() > 0:\n    x = x / 2\nreturn x", "is a copy"),
    ],
)
def test_trade_offs_need_unsafe_fixes(project, forward, difference):
    text = make_source(forward, "self.layer = nn.Linear(4, 4)")

    assert difference in project.get_decline_reasons(text, **ONLY)
    assert "torch.where" in project.repair(text, unsafe_fixes=True, **ONLY)


def test_sides_that_cannot_both_run_are_left(project):
    forward = """
    a = b = x * 2
    if y.sum() > 0:
        a = self.drop(a)
    if y.mean() > 0:
        b = b.sum(0)
    c = (x * y).sum()
    if c.isnan():
        c = torch.zeros_like(c)
    if y.max() > 0:
        a = a + torch.ones(4)
    d = x.sum() if y.sum() > 0 else 0
    if y.sum() > 0:
        x = x * 2
    x.detach().add_(0)
    if y.isinf().all():
        a = a + 1
    return a, b, c + 1, d
    """
    text = make_source(forward, "self.drop = nn.Dropout()", **PAIR)

    why = project.get_decline_reasons(text, unsafe_fixes=True, **ONLY)

    assert "`self.drop(a)` may not be safe to run" in why
    assert "different shapes" in why
    assert "NaN gradients" in why
    assert "another device" in why
    assert "is a Python number" in why
    assert "x is changed in place later" in why
    assert "no run took `y.isinf().all()` both ways" in why


def test_check_reports_only_tests_that_the_source_shows_to_be_tensors(project):
    forward = "if self.flag or y > 0:\n    x = -x\nif torch.sum(x) > 0:\n    x = -x\nreturn x"

    [finding] = project.check(make_source(forward, **PAIR), **ONLY).findings

    assert "torch.sum(x) > 0" in finding.message


def test_a_branch_takes_in_one_that_was_merged_before_it(project):
    forward = """
    h = self.layer(x)
    if x.sum() == 0:
        return x * 3
    if x.sum() > 0:
        return h * 2
    return h + x.detach()
    """

    project.repair(make_source(forward, "self.layer = nn.Linear(4, 4)"), unsafe_fixes=True, **ONLY)


def test_a_skipped_round(project):
    forward = """
    h = x * y
    for step in range(1, 3):
        if x[step].sum() > 0:
            continue
        h = h * step + 1
    return h * 2
    """

    assert contains_code(project.repair(make_source(forward, **PAIR), **ONLY), "continue")


def test_equal_tensors_have_equal_shapes(project):
    forward = "h = x * 2\nif torch.equal(x, y) or x.allclose(-y):\n    h = h + 1\nreturn h"
    project.repair(make_source(forward, **PAIR), **ONLY)

    assert create_captured_model()(torch.ones(3, 4), torch.ones(4)).eq(2).all()


def test_an_inner_exit_skips_the_rest_of_the_round_and_sides_may_append(project):
    forward = """
    h, rows = x * y, []
    for step in range(2):
        if x[step].sum() > 0:
            if y[step].sum() > 0:
                continue
            h = h * 2
        h = h + 1
    for step in range(2):
        if not self.training or y[step].sum() > 0:
            rows.append(h[step] * 2)
        else:
            rows.append(h[step].flip(0))
    return torch.stack(rows)
    """

    project.repair(make_source(forward, **PAIR), unsafe_fixes=True, **ONLY)


def test_python_numbers_that_a_branch_chooses(project):
    forward = """
    if x.max() > 128:
        peak = 255
    else:
        peak = 1
    return (0.01 * peak) ** 2 * y
    """

    assert project.repair(make_source(forward, **PAIR), **ONLY).count("is_compiling") == 1


def test_python_numbers_that_a_branch_counts(project):
    forward = """
    total, positive = 0, 0
    for row in range(2):
        if y[row].sum() > 0:
            total += x[row].pow(2).sum()
            positive += 1
        else:
            total += x[row].abs().sum()
    return total / (positive + 1)
    """

    project.repair(make_source(forward, **PAIR), unsafe_fixes=True, **ONLY)


def test_a_factor_from_the_caller_may_be_the_nan(project):
    forward = """
    h = x * 2
    extra = (h * gain).mean()
    if torch.isnan(extra):
        extra = torch.zeros_like(extra)
    return h.sum() + extra
    """
    text = make_source(forward, params="x, gain", inputs="torch.randn(2, 4), 3")
    project.repair(text, **ONLY)
    x = torch.ones(2, 4, requires_grad=True)

    create_captured_model()(x, torch.nan).backward()

    assert x.grad.eq(2).all()


def test_a_result_without_gradients_does_not_get_any(project):
    text = make_source("if x.sum() > 0:\n    return torch.zeros_like(x)\nreturn x * 2")

    assert "would require gradients" in project.get_decline_reasons(text, unsafe_fixes=True, **ONLY)


@pytest.mark.parametrize("result", ["extra(x)", "x * 3, extra(x)"])
@pytest.mark.parametrize("unsafe", [False, True])
def test_nor_does_one_that_comes_from_another_function(project, result, unsafe):
    top = "def extra(x):\n    if x.sum() > 0:\n        return torch.zeros_like(x)\n    return x * 2"

    why = project.get_decline_reasons(
        make_source(f"return {result}", top=top), unsafe_fixes=unsafe, **ONLY
    )

    assert "requires_grad of the output" in why or "--unsafe-fixes" in why


def test_a_negated_any_of_a_byte_mask_keeps_its_truth_value(project):
    forward = """
    h = self.layer(x)
    if not mask.any() or h.sum() > 100:
        h = h * 2
    else:
        h = h * 3
    return h
    """
    inputs = {"params": "x, mask", "inputs": "torch.randn(3, 4), torch.rand(3) > 0.5"}
    text = make_source(forward, "self.layer = nn.Linear(4, 4)", **inputs)

    new = project.repair(text, **ONLY)

    assert_same_results(text, new, (torch.ones(3, 4), torch.ones(3, dtype=torch.uint8)))


def test_a_conditional_expression_does_not_discard_an_earlier_singular_step(project):
    forward = """
    h = x.float()
    root = (h + 7).abs().sqrt()
    y = root * 2 if h.mean() > 0 else h * 3
    return y + 1
    """

    assert "NaN gradients" in project.get_decline_reasons(make_source(forward), **ONLY)


@pytest.mark.parametrize(
    ("start", "reason"),
    [
        ("h = prepare(x, self.layer)", "changed in place later"),
        ("h = self.stages[0](x)", "changed in place later"),
        ("h = self.layer(x)\nx = h", "--unsafe-fixes"),
    ],
)
def test_a_later_write_still_reaches_the_aliases_of_a_result(project, start, reason):
    top = "def prepare(x, layer):\n    return x if layer is None else layer(x)"
    init = """
    self.layer = nn.Linear(4, 4).requires_grad_(False)
    self.stages = nn.ModuleList([nn.Linear(4, 4)])
    self.activation = None
    """
    rest = """
if y.mean() > 0:
    h = x * 2
if self.activation == "relu":
    h.relu_()
return h + x
"""
    text = make_source(start + rest, init, top=top, **PAIR)

    assert reason in project.get_decline_reasons(text, **ONLY)


def test_a_step_is_not_recomputed_from_an_attribute_that_may_have_changed(project):
    init = "self.register_buffer('scale', torch.tensor(2.0))\nself.mode = 'fixed'"
    forward = """
    h = x.float() * 2
    scaled = h / self.scale
    if self.mode == "adaptive":
        self.scale = h.detach().std()
    if h.mean() > 0:
        h = scaled + 1
    return h
    """

    why = project.get_decline_reasons(make_source(forward, init), **ONLY)

    assert "`self.scale` may change" in why
