import runpy

import pytest
import torch

from harness import assert_same_results, contains_code, create_captured_model, make_source

ONLY = {"select": ["boolean-mask"]}
F = "import torch.nn.functional as F"
PAIR = {"params": "x, y", "inputs": "torch.randn(5, 4), torch.randn(5, 4)"}


def compile_whole(net):
    torch._dynamo.reset()
    return torch.compile(net, backend="eager", fullgraph=True)


def test_reductions_of_selected_values(project):
    forward = """
    keep = y > -1
    rows = y[:, 0] > -1
    a = (x[keep] - y[keep].abs().log()).pow(2).mean() + torch.masked_select(x, keep).sum()
    b = x[rows].mean(0) + x[rows].norm(dim=1).sum() + x[rows, 1].sum()
    c = (x[rows][:, 0] * y[rows].sum(-1)).sum()
    d = (x[keep] > 0).float().mean() + x[keep].std() + y[rows].var()
    some = x[keep]
    d = d + some[some > 0].sqrt().sum()
    return a, b, c, d, (x[keep] > 0).any(), (x[keep] > 0).all()
    """

    project.repair(make_source(forward, **PAIR), **ONLY)

    assert not project.check(**ONLY).findings


def test_selections_that_pass_through_variables(project):
    forward = """
    x, y = x[y > 0], y[y > 0]
    error = (x - y.sqrt()).abs()
    return error.sum() / max(len(error), 1)
    """

    assert contains_code(project.repair(make_source(forward, **PAIR), **ONLY), "keep = y > 0")


def test_a_maximum_is_left_since_a_selected_infinity_would_tie_with_the_fill(project):
    text = make_source("return x[y > -9].max()", **PAIR)

    assert "needs the selected rows alone" in project.get_decline_reasons(text, **ONLY)


def test_a_mask_from_the_caller_may_be_on_the_host(project):
    inputs = "torch.randn(4, 4), torch.randn(4, 4) > 0"
    project.repair(make_source("return x[mask].sum()", params="x, mask", inputs=inputs), **ONLY)
    net = compile_whole(runpy.run_path("model.py")["Net"]())

    assert net(torch.ones(4, 4, device="meta"), torch.ones(4, 4) > 0).is_meta


def test_sparse_means_and_large_counts_survive_half_precision(project):
    forward = "return x[y > 0].mean(), x[y == 0].sum() / len(x[y == 0]), x[y == 0].std()"
    project.repair(make_source(forward, **PAIR), **ONLY)
    net = runpy.run_path("model.py")["Net"]()
    x, y = (torch.rand(100_000, 4) / 1000).half(), torch.zeros(100_000, 4)
    y[0, 0] = 1

    expected = x[y > 0].mean(), x[y == 0].sum() / len(x[y == 0]), x[y == 0].std()

    torch.testing.assert_close(net(x, y), expected, rtol=0, atol=0)
    torch.testing.assert_close(compile_whole(net)(x, y)[::2], expected[::2], rtol=1e-2, atol=0)


def test_a_selection_on_one_path_is_reduced_there(project):
    forward = "loss = x * x\nif y is not None:\n    loss = loss[y > 0]\nreturn loss.mean()"

    assert contains_code(project.repair(make_source(forward, **PAIR), **ONLY), "return loss.mean()")


def test_losses_of_selected_rows(project):
    forward = """
    rows = label > 0
    a = F.cross_entropy(x[rows], label[rows]) + self.classes(x[rows], label[rows])
    b = F.smooth_l1_loss(x[rows], y[rows], reduction="sum") + self.distance(x[rows], y[rows])
    return a, b, F.binary_cross_entropy_with_logits(x[rows], y[rows].sigmoid())
    """
    init = "self.classes = nn.CrossEntropyLoss(ignore_index=2)\nself.distance = nn.MSELoss()"
    inputs = PAIR["inputs"] + ", torch.tensor([0, 1, 2, 3, 1])"

    project.repair(make_source(forward, init, top=F, params="x, y, label", inputs=inputs), **ONLY)


def test_masked_writes_stay_in_place(project):
    forward = """
    out = x * 2
    seen = out.view(-1)
    out[y > 0] = y[y > 0].log()
    out[y < -1] *= x[y < -1]
    rows = torch.nonzero(y[:, 0] > 0).squeeze(1)
    out[rows] += 1
    out[torch.where(y > 1)] = 0
    return seen
    """

    new = project.repair(make_source(forward, **PAIR), **ONLY)

    assert contains_code(new, "rows = y[:, 0] > 0")


def test_rows_that_are_left_out_send_no_nan_into_shared_weights(project):
    forward = """
    rows = y[:, 0] > -1
    h = self.layer((1 - x[rows]).abs().log()).softmax(-1)
    return ((x[rows] - 1).reciprocal() * self.gain / (h - h.detach() + 2)).sum()
    """
    init = "self.layer = nn.Linear(4, 4)\nself.gain = nn.Parameter(torch.ones(4))"
    project.repair(make_source(forward, init, **PAIR), unsafe_fixes=True, **ONLY)
    net, x, y = create_captured_model(), torch.randn(3, 4), torch.zeros(3, 4)
    x[0], y[0] = torch.nan, -2

    net(x, y).backward()

    assert all(weight.grad.isfinite().all() for weight in net.parameters())


def test_a_layer_gets_the_rows_that_are_left_out_only_with_unsafe_fixes(project):
    forward = "return self.layer(x[y[:, 0] == y[:, 0].max()]).sum()"
    text = make_source(forward, "self.layer = nn.Linear(4, 4)", **PAIR)

    assert "every row through the layer" in project.get_decline_reasons(text, **ONLY)
    assert "_mask_rows(" in project.repair(text, unsafe_fixes=True, **ONLY)


def test_rows_along_other_axes_in_comprehensions_and_by_position(project):
    forward = """
    columns = y[0] > -1
    a = x[:, columns].t().unsqueeze(1).amax(-1).mean() + x[:, columns].logsumexp(-1).sum()
    b = torch.stack([x[label == kind].sum(0) for kind in range(3)])
    rows = torch.where(label != 0)[0]
    margin = torch.zeros(len(rows), x.shape[1], device=x.device)
    margin.scatter_(1, label[rows, None], 0.5)
    h = x * 2
    h[rows] -= margin
    picked = x.index_select(0, rows).gather(1, label[rows, None] - 1)
    return a, b, h, torch.cat([picked, x[rows]], 1).sum()
    """
    inputs = PAIR["inputs"] + ", torch.tensor([0, 1, 2, 3, 1])"

    project.repair(make_source(forward, params="x, y, label", inputs=inputs), **ONLY)


def test_a_test_of_the_count_is_repaired_by_two_rules(project):
    forward = "d = x[y > 1].abs()\nif d.numel() == 0:\n    return d.sum()\nreturn d.mean()"

    project.repair(
        make_source(forward, **PAIR), unsafe_fixes=True, select=["boolean-mask", "tensor-branch"]
    )


def test_a_mask_that_does_not_fit_still_raises(project):
    project.repair(make_source("return x[y > 0].sum()", **PAIR), **ONLY)

    with pytest.raises(IndexError, match="does not match"):
        create_captured_model()(torch.ones(5, 4), torch.ones(5, 1))


def test_a_mask_with_fewer_dimensions_than_in_the_example_still_picks_rows(project):
    inputs = "torch.randn(4, 4), torch.randn(4, 4) > 0"
    project.repair(
        make_source("return x[mask].exp().mean()", params="x, mask", inputs=inputs), **ONLY
    )
    x, rows = torch.randn(4, 4), torch.tensor([True, False, False, True])
    net = compile_whole(runpy.run_path("model.py")["Net"]())

    torch.testing.assert_close(net(x, rows), x[rows].exp().mean())


def test_what_needs_the_rows_alone_is_left(project):
    forward = """
    a = x[y > 0].median()
    b = x[y > 0] * torch.arange(len(x[y > 0]))
    c = x[y > 0]
    c += 1
    d = x[y > 0] + x.flip(0)[y.flip(0) > 0]
    b = b.sum()
    c = c.sum()
    return a, b, c, d.sum(), x.unique()
    """

    why = project.get_decline_reasons(make_source(forward, **PAIR), **ONLY)

    assert "`x[y > 0].median()` needs the selected rows alone" in why
    assert "does not have the rows of the mask" in why
    assert "c is changed in place" in why
    assert "different masks" in why


def test_check_reports_only_masks_that_the_source_shows(project):
    forward = "x[torch.isnan(x)] = 0\nreturn x[y].sum() + x[torch.abs(y) > 0].sum()"

    [finding] = project.check(make_source(forward, **PAIR), **ONLY).findings

    assert "torch.abs(y) > 0" in finding.message
    assert "seen in a run" in project.get_decline_reasons(project.read(), validate=False, **ONLY)


def test_masks_that_sizes_alone_decide_are_counted_beforehand(project):
    forward = """
    n = x.shape[0]
    own = torch.eye(n, dtype=torch.bool, device=x.device)
    others = (x @ x.T)[~own].view(n, -1).median(1).values
    near = torch.ones(n, n, device=x.device).triu(1).bool()
    near[0, 0] = True
    pairs = torch.nonzero(near)
    return others, x[pairs[:, 0]] - x[pairs[:, 1]], x[self.fixed].view(2, 5).cumsum(1)
    """
    init = "self.register_buffer('fixed', torch.arange(20).view(5, 4) % 2 == 0)"
    project.repair(make_source(forward, init, inputs="torch.randn(5, 4)"), unsafe_fixes=True)
    net = runpy.run_path("model.py")["Net"]()
    compiled = compile_whole(net)

    for x in (torch.randn(5, 4), torch.randn(5, 4)):
        torch.testing.assert_close(compiled(x), net(x))


def test_a_counted_mask_follows_a_size_that_varies(project):
    forward = "upper = torch.ones(x.shape).triu().bool()\nreturn x[upper].cumsum(0)"
    project.repair(make_source(forward), **ONLY)
    net = runpy.run_path("model.py")["Net"]()
    compiled = compile_whole(net)

    for x in (torch.randn(2, 4), torch.randn(3, 4), torch.randn(5, 6)):
        torch.testing.assert_close(compiled(x), net(x))


def test_a_copy_by_a_comparison_of_the_two_needs_no_function(project):
    forward = "best = x * 2\ncloser = y < best\nbest[closer] = y[closer]\nreturn best"

    new = project.repair(make_source(forward, **PAIR), **ONLY)

    assert contains_code(new, "best.copy_(torch.where(closer, y, best))")
    assert "_mask" not in new


def test_an_expanded_mask_that_is_viewed_as_rows_again(project):
    forward = """
    width = x.size(-1)
    positive = label > 0
    wide = positive.unsqueeze(2).expand_as(x)
    guess, truth = x[wide].view(-1, width), y[positive, :].reshape(-1, width)
    picked = torch.masked_select(x, positive[..., None]).view(-1, width)
    return F.smooth_l1_loss(guess, truth), picked.norm(dim=1).sum()
    """
    inputs = "torch.randn(2, 3, 4), torch.randn(2, 3, 4), torch.tensor([[0, 1, 2], [1, 0, 0]])"

    project.repair(make_source(forward, top=F, params="x, y, label", inputs=inputs), **ONLY)


def test_a_zero_divisor_of_an_empty_selection_gets_no_nan_gradient(project):
    text = make_source("w = x + 7\nmask = w > 6.5\nreturn (w[mask] / w.sum()).square().sum()")
    project.repair(text, **ONLY)
    x = torch.full((2, 4), -7.0, requires_grad=True)

    [gradient] = torch.autograd.grad(create_captured_model()(x), x)

    assert gradient.equal(torch.zeros(2, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_count_plus_an_epsilon_keeps_the_dtype_of_the_result(project, dtype):
    result = "rows.sum() / (len(rows) + 1e-6) + 0.1 * len(rows)"
    text = make_source(f"h = x.tanh()\nrows = h[h > 0]\nreturn {result}")

    assert_same_results(text, project.repair(text), (torch.tensor([[1.0, -1.0]], dtype=dtype),))
