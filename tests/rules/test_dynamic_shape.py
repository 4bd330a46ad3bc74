from harness import contains_code, make_source

ONLY = {"select": ["dynamic-shape"]}


def test_a_count_of_top_positions_gets_a_fixed_size(project):
    forward = "_, top = x.topk(2)\nreturn top.flatten().bincount(minlength=4) * len(x.nonzero())"

    assert contains_code(project.repair(make_source(forward), **ONLY), "new_zeros(4).scatter_add(")


def test_other_sizes_need_the_global_setting(project):
    forward = """
    counts = torch.bincount((x[0] > 0).long(), minlength=2)
    return counts.sum() + x[:, x[0] > 0].sum() + x.argmax(-1).unique().sum()
    """

    why = project.get_decline_reasons(make_source(forward), **ONLY)
    new = project.repair(make_source(forward), unsafe_fixes=True, **ONLY)

    assert "may reach minlength" in why
    assert new.count("capture_dynamic_output_shape_ops = True") == 1


def test_fixed_sizes_are_no_findings(project):
    forward = "return torch.where(x > 0, x, 0), torch.repeat_interleave(x, 2), self.ids.unique()"

    assert not project.check(make_source(forward), **ONLY).findings


def test_positions_that_are_changed_in_place_may_exceed_minlength(project):
    forward = "top = x.argmax(-1)\ntop[x.sum(-1) == 12345] = 4\nreturn top.bincount(minlength=4)"

    assert "changed in place" in project.get_decline_reasons(make_source(forward), **ONLY)
