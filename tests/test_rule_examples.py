"""Each rule's example: its whole diff, its behaviour under plain torch, and a second run.

`UPDATE_DIFFS=1 pytest tests/test_rule_examples.py` rewrites the files in `rule_diffs`.
"""

import difflib
import os
import random
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy
import pytest
import torch

import compilefix
from harness import compile_model, load_module

DIFF_DIRECTORY = Path(__file__).with_name("rule_diffs")
# No example runs the code that a rule with its own scopes looks at.
RULES_IN_MODELS = [rule for rule in compilefix.all_rules().values() if not rule.scopes]


def assert_diff_is_pinned(rule, new_text):
    lines = difflib.unified_diff(rule.example.splitlines(True), new_text.splitlines(True), n=1)
    diff, path = "".join(list(lines)[2:]), DIFF_DIRECTORY / f"{rule.name}.diff"
    if os.environ.get("UPDATE_DIFFS"):
        path.write_text(diff)
    assert diff == path.read_text()


def flatten_result(value):
    if isinstance(value, torch.Tensor | int | float):
        return [torch.as_tensor(value)]
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in flatten_result(item)]
    return flatten_result(list((value if isinstance(value, Mapping) else vars(value)).values()))


def run_example(text, wrap=lambda net: net):
    """Return the outputs of one call, and the gradients of the parameters."""
    for generator in (random, numpy.random):
        generator.seed(0)
    torch.manual_seed(0)
    net, args, kwargs = load_module(text).example()
    outputs = flatten_result(wrap(net)(*args, **kwargs))
    if losses := [output.square().sum() for output in outputs if output.requires_grad]:
        sum(losses).backward()
    return outputs, [torch.zeros_like(p) if p.grad is None else p.grad for p in net.parameters()]


@pytest.mark.parametrize("rule", RULES_IN_MODELS, ids=lambda rule: rule.name)
def test_each_rule_rewrites_its_example_once(project, rule):
    if rule.name == "lazy-import" and sys.version_info < (3, 15):
        pytest.skip("its example needs Python 3.15")
    first = project.apply(rule.example, unsafe_fixes=True, backend="inductor")

    assert rule.name in {rewrite.rule for rewrite in first.rewrites}, first.findings
    assert all(rewrite.evidence for rewrite in first.rewrites)
    assert_diff_is_pinned(rule, project.read())
    blocked = [mode for mode, works in first.models[0].after.works.items() if not works]
    assert blocked == (["export"] if "Export stays blocked" in rule.documentation else [])
    assert not project.apply(unsafe_fixes=True).changes
    # A trade-off may change results, or a setting of Dynamo for this whole process.
    if not any(rewrite.trade_off for rewrite in first.rewrites):
        expected = run_example(rule.example)
        torch.testing.assert_close(run_example(project.read()), expected)
        torch.testing.assert_close(run_example(project.read(), compile_model), expected)


def test_a_rule_with_its_own_scopes_rewrites_its_example(project):
    for rule in (rule for rule in compilefix.all_rules().values() if rule.scopes):
        project.apply(rule.example, unsafe_fixes=True, validate=False)

        assert_diff_is_pinned(rule, project.read())
