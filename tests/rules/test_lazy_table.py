import runpy

import pytest
import torch

from compilefix.rules.hoisting.lazy_table import EXAMPLE


def test_the_model_still_works_after_an_export(project):
    project.rewrite(EXAMPLE.replace(".sin()", ".sin() * sum([n for n in (1, 2)])"))
    net, inputs, _ = runpy.run_path("model.py")["example"]()

    exported = torch.export.export(net, inputs).module()

    torch.testing.assert_close(net(*inputs), exported(*inputs))


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (".sin()", ".sin() * len(positions)", "depends on the positions"),
        ("torch.arange", "torch.randperm", "random"),
        (".sin()", ".float().exponential_()", "random"),
        ("self.angles(positions)", "self.angles(positions) + self.angles.table[0]", "uses table"),
    ],
)
def test_a_table_that_has_to_be_kept_is_left(project, old, new, reason):
    assert reason in project.get_decline_reasons(EXAMPLE.replace(old, new))
