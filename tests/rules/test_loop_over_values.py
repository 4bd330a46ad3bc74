from harness import contains_code, make_source

ONLY = {"select": ["loop-over-values"]}
INIT = "self.parts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))"
LOOP = """
kind, y = x.argmax(-1), torch.zeros_like(x)
for k in kind.unique().tolist():
    at = torch.where(kind == k)[0]
    y.index_add_(0, at, self.parts[k](x[at]))
"""


def test_captured_runs_go_over_every_module(project):
    text = make_source(LOOP + "return y", INIT)

    assert "zero instead of None" in project.get_decline_reasons(text, **ONLY)
    assert contains_code(
        project.repair(text, unsafe_fixes=True, **ONLY), "k in range(len(self.parts))"
    )


def test_a_round_that_does_more_than_write_its_rows_is_left(project):
    text = make_source(LOOP + "    y += 1\nreturn y", INIT)

    assert "does more than write" in project.get_decline_reasons(text, unsafe_fixes=True, **ONLY)
