"""Validation keeps only one copy of a huge model in memory."""

import copy

import pytest
import torch
from torch import nn

from compilefix.worker.examples.weights import HUGE_MODEL_BYTES, WeightFiles
from compilefix.worker.execution.gradients import compute_gradients
from compilefix.worker.values.distance import measure_distance
from harness import make_source


def test_a_copy_from_files_has_the_weights_and_shares_no_write(tmp_path):
    net, files = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512)), WeightFiles()
    net[1].weight = net[0].weight
    weights = net[0].weight.detach().clone()
    files.map_weights(net, str(tmp_path))
    first, second = (copy.deepcopy(net, files.create_copy_memo()) for _ in range(2))
    first[0].weight.data.zero_()

    assert len(files.create_copy_memo()) == 1
    assert first[1].weight is first[0].weight
    assert torch.equal(second[0].weight, weights)
    assert torch.equal(net[0].weight, weights)


@pytest.mark.parametrize("value", [1.0, torch.inf])
def test_per_call_gradients_equal_single_pass_gradients(value):
    def collect_gradients(is_huge):
        torch.manual_seed(0)
        layer, unused, x = nn.Linear(100, 100), nn.Parameter(torch.ones(1)), torch.randn(2, 100)
        first = layer(x)
        x = x.index_fill(1, torch.tensor([0]), value)
        outputs = {"1": first, "2": (first, layer(first)), "3": layer(x)}
        return compute_gradients(
            outputs, {"unused": unused, **dict(layer.named_parameters())}, is_huge
        )

    single_pass, by_call = collect_gradients(False), collect_gradients(True)

    assert by_call["unused"] is None
    assert measure_distance(single_pass["bias"], by_call["bias"]).relative < 1e-5
    sums = (side["weight"].values for side in (single_pass, by_call))
    torch.testing.assert_close(*(s[: 100 * 100 % 4096 + 4096] for s in sums), equal_nan=True)


def test_a_wrong_gradient_of_a_huge_model_is_found(project):
    init = f"self.table = nn.Parameter(torch.ones({HUGE_MODEL_BYTES // 4 + 1}))"
    for side, weight in (("old", "self.table[0]"), ("new", "self.table[1]")):
        project.write(
            make_source(f"return {weight} * x", init, inputs="torch.tensor(1)"), f"{side}/m.py"
        )

    assert "the gradient of table" in project.run("verify", "old", "new", "--target=export").stdout
