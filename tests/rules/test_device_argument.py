import runpy

import pytest
import torch

from harness import contains_code, make_source

ONLY = {"select": ["device-argument"]}
SIGNATURE = {"params": "x, device: torch.device", "inputs": "torch.ones(2), torch.device('cpu')"}


def test_callers_that_pass_a_device_still_get_it(project):
    new = project.repair(
        make_source("return x + 1, torch.ones(2, device=device)", **SIGNATURE), **ONLY
    )
    net = runpy.run_path("model.py")["Net"]()

    assert contains_code(new, "return Net(), (torch.ones(2),), {}")
    assert net(torch.ones(2), torch.device("meta"))[1].is_meta
    assert net(torch.ones(2, device="meta"))[1].is_meta


def test_a_device_that_inputs_are_moved_to_is_left(project):
    text = make_source("return x[0].to(device) + 1", **SIGNATURE)

    assert "moves x to another device" in project.get_decline_reasons(text, **ONLY)


@pytest.mark.parametrize("test", ["device is None", "not device"])
def test_a_device_that_is_tested_for_none_is_left(project, test):
    text = make_source(f"return x if {test} else x + torch.ones(2, device=device)", **SIGNATURE)

    assert "may be None already" in project.get_decline_reasons(text, **ONLY)


def test_a_device_that_a_caller_passes_as_none_is_left(project):
    text = make_source("return x + 1, torch.ones(2, device=device)", **SIGNATURE)
    text += "def run(x):\n    return Net()(x, None)"

    assert "may be None already" in project.get_decline_reasons(text, **ONLY)
