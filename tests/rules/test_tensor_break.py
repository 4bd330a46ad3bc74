from harness import contains_code, make_source

ONLY = {"select": ["tensor-break"]}


def test_rounds_after_the_exit_change_nothing_even_where_they_divide_by_zero(project):
    forward = """
    rest, rounds = x * 2, 0
    for _ in range(4):
        rounds += 1
        size = rest.abs().sum()
        if size.item() < 3:
            break
        rest = rest * (1 - 2 / size)
    return rest
    """

    assert contains_code(
        project.repair(make_source(forward), unsafe_fixes=True, **ONLY),
        "running = running & ~condition",
    )


def test_loops_that_cannot_take_every_round_are_left(project):
    forward = """
    for step in range(3):
        x = x / 2
        if torch.sum(x) < 1:
            break
    while torch.sum(x) > 9:
        x = x / 2
        if torch.sum(x) < 1:
            break
    for _ in range(3):
        x = x + torch.rand_like(x)
        if torch.sum(x) > 1:
            break
    return x * step
    """

    why = project.get_decline_reasons(make_source(forward), validate=False, **ONLY)

    assert "the number of iterations is read later" in why
    assert "no counter bounds" in why
    assert "`torch.rand_like(x)` may not be safe" in why


def test_counted_while_loops_and_variables_that_the_first_round_sets(project):
    forward = """
    h, steps = x * 2, 0
    while h.abs().max() > 1 and steps < 4:
        h = h / 2
        steps += 1
    for _ in range(5):
        scale = h.abs().mean() + 1
        h = h / scale
        if scale < 1.3:
            break
    return h * scale
    """

    assert contains_code(
        project.repair(make_source(forward), unsafe_fixes=True, **ONLY), "while steps < 4:"
    )


def test_layers_that_an_exit_skips_need_unsafe_fixes(project):
    forward = """
    h = x * 2
    for layer in self.layers:
        h = h + layer(h)
        if h.abs().max() > 50:
            break
    return h * 2
    """
    text = make_source(forward, "self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))")

    assert "zero instead of None" in project.get_decline_reasons(text, **ONLY)
    project.repair(text, unsafe_fixes=True, **ONLY)
