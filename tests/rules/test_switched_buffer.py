import runpy

import pytest
import torch

from compilefix.rules.control_flow.switched_buffer import EXAMPLE

ONLY = {"select": ["switched-buffer"]}


def test_each_call_gets_the_table_for_its_length(project):
    original = runpy.run_path(project.write(EXAMPLE))["Rotary"]()
    project.rewrite(EXAMPLE, unsafe_fixes=True, **ONLY)
    rewritten = runpy.run_path("model.py")["Rotary"]()
    compiled = torch.compile(rewritten, backend="aot_eager", fullgraph=True)

    for positions in (torch.arange(8), torch.arange(8) + 20, torch.arange(8)):
        torch.testing.assert_close(compiled(positions), original(positions))
        torch.testing.assert_close(rewritten.current, original.current)


def test_torch_may_be_imported_under_a_condition(project):
    text = EXAMPLE.replace("import torch\n", "if __name__:\n    import torch\n")

    assert "torch.where" in project.rewrite(
        text.replace("positions.max()", "torch.max(positions)"), unsafe_fixes=True, **ONLY
    )


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("frequencies(100)", "frequencies(len(positions))", "may not be safe"),
        ("-torch.arange(4.0)", "-torch.rand(4)", "may not be safe"),
        ("        return (", "        self.current.mul_(2)\n        return (", "writes to a table"),
        ("frequencies(100)", "torch.ones(1)", "different shapes"),
    ],
)
def test_tables_that_could_differ_are_left(project, old, new, why):
    assert why in project.get_decline_reasons(EXAMPLE.replace(old, new), **ONLY)
