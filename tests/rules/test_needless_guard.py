from harness import contains_code, make_source

ONLY = {"select": ["needless-guard"]}


def test_guards_go_even_if_no_run_entered_them(project):
    forward = """
    h = x + 1
    odd = x == 12345
    if odd.sum().item() > 0:
        h[odd] = 0  # stays
        h = h.masked_fill(odd, 1.0)
    return h
    """

    assert contains_code(
        project.repair(make_source(forward), **ONLY), "odd.shape == h.shape) or odd.sum()"
    )
    assert project.read().count("h[odd] = 0  # stays") == 1


def test_a_write_that_alone_uses_a_weight_needs_unsafe_fixes(project):
    forward = "h = x + 1\nlow = x < 0\nif low.any():\n    h[low] = self.floor\nreturn h"
    text = make_source(forward, "self.floor = nn.Parameter(torch.tensor(0.0))")

    assert "zero instead of None" in project.get_decline_reasons(text, **ONLY)


def test_experts_that_got_no_rows_are_run_only_with_unsafe_fixes(project):
    expert = """
    class Expert(nn.Linear):
        def forward(self, rows):
            return torch.nn.functional.linear(rows, self.weight).relu()
    """
    forward = """
    out, choice = torch.zeros_like(x), x[:, :2].argmax(-1)
    for number, expert in enumerate(self.experts):
        mine = choice == number
        if not mine.any():
            continue
        rows = expert(x[mine])
        out[mine] += rows
    return out
    """
    text = make_source(
        forward, "self.experts = nn.ModuleList([Expert(4, 4), Expert(4, 4)])", top=expert
    )
    both = {"select": ["needless-guard", "boolean-mask"]}

    assert "zero instead of None" in project.get_decline_reasons(text, **both)
    assert contains_code(
        project.repair(text, unsafe_fixes=True, **both), "is_compiling() and not mine.any()"
    )


def test_an_argument_is_not_written_to_in_vain(project):
    forward = "h = x.detach()\nodd = h == 12345\nif odd.any():\n    h[odd] = 0\nreturn x + 1"

    assert "`h[odd]` may be slow, or may fail" in project.get_decline_reasons(
        make_source(forward), **ONLY
    )


def test_a_branch_that_does_more_is_not_a_needless_guard(project):
    forward = "low = torch.isnan(x)\nif low.any():\n    x[low] = 0\n    x = x + 1\nreturn x"

    assert not project.check(make_source(forward), **ONLY).findings


def test_a_guard_stays_if_the_written_value_has_a_singular_derivative(project):
    forward = """
    h = x * 2
    mask = x > 1
    if mask.any():
        h[mask] = (x + 7).abs().sum().sqrt()
    return h
    """

    assert "NaN gradients" in project.get_decline_reasons(make_source(forward), **ONLY)
