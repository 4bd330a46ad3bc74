"""What `check` finds without a run, and what must make no difference to it."""

import pytest

from harness import make_source

LINEAR = "self.fc = nn.Linear(4, 4)"


def list_rules(report):
    return [finding.rule for finding in report.findings]


def test_each_call_of_item_is_found(project):
    source = make_source("low = x.min().item()\nreturn (x - low) / x.max().item()")

    assert list_rules(project.check(source)) == ["tensor-to-number"] * 2


def test_the_result_of_a_layer_is_a_tensor(project):
    source = make_source("x = self.fc(x)\nif x.sum() > 0:\n    x = -x\nreturn x", LINEAR)

    assert list_rules(project.check(source)) == ["tensor-branch"]


@pytest.mark.parametrize(
    "top",
    ["type Batch = torch.Tensor", "Batch = torch.Tensor", "from torch import Tensor as Batch"],
)
def test_an_alias_of_tensor_is_a_tensor(project, top):
    source = make_source("assert (x > 0).all()\nreturn x", top=top, params="x: Batch")

    assert list_rules(project.check(source)) == ["tensor-check"]


@pytest.mark.parametrize("words", ["torch.jit.script(model)", "torch.load(path).children()"])
def test_comments_and_docstrings_of_another_file_change_no_rewrite(project, words):
    source = make_source("return nn.Softmax(dim=-1)(self.fc(x))", LINEAR)
    expected = project.rewrite(source, validate=False)
    project.write(f'"""{words}"""\n# {words}\nSCALE = 2\n', "units.py")

    assert project.rewrite(source, validate=False) == expected
