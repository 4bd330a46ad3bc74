"""`forward` takes a `torch.device` as an argument.

`torch.export` accepts no such input.

The parameter gets a default, the device of a tensor input, and the calls of `torch.export` and the
examples leave it out. Every other caller stays as it is. A `forward` that moves its inputs is left.
"""

from collections.abc import Iterator
from functools import partial

from compilefix.dataflow.observations import is_observed_as
from compilefix.project.scope import Scope
from compilefix.protocol.blockers import BlockerKind
from compilefix.rules.rule import Match
from compilefix.transforms.signatures.device_defaults import add_device_default

EXAMPLE = """
import torch
from torch import nn


class Positions(nn.Module):
    def forward(self, x, device):
        return x + torch.arange(x.shape[1], device=device)


def example():
    return Positions(), (torch.randn(2, 4), torch.device("cpu")), {}
"""
DEVICE = "torch.device"


def find(scope: Scope) -> Iterator[Match]:
    for parameter in scope.parameters if scope.name == "forward" else ():
        if is_observed_as(scope, parameter, DEVICE):
            yield Match(
                parameter,
                f"torch.export does not accept the torch.device in {parameter.arg}",
                "take the device from an input, as x.device",
                [partial(add_device_default, parameter)],
                symptom=lambda blocker: (
                    blocker.kind is BlockerKind.DEVICE_ARGUMENT and "device" in blocker.names
                ),
            )
