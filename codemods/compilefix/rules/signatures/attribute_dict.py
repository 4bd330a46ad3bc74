"""`forward` takes or returns an EasyDict, addict, Munch, SimpleNamespace or user-defined AttrDict.

`torch.export` and ONNX export accept only the containers that torch knows.

The parameter becomes one parameter for each field that is read, followed through submodules and
helpers, and every caller in the project is rewritten with it. A field that is not always read gets
the default None. Where the signature cannot change safely (the class is public in a package, a
caller cannot be followed, the dict is used as a whole or is returned), the type is registered as a
pytree instead. A dict that `forward` writes to is left alone, because an exported program would
lose the write.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.analysis.attribute_dicts import ContainerType, get_type_name
from compilefix.project.scope import Scope
from compilefix.protocol.blockers import Blocker
from compilefix.rules.rule import Match
from compilefix.transforms.signatures.dict_parameters import (
    find_received_types,
    find_returned_types,
    register_attribute_dict,
    replace_with_fields,
)

EXAMPLE = """
import torch
from easydict import EasyDict
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(4, 4)

    def forward(self, batch):
        return self.proj(batch.x) * batch.mask


def example():
    batch = EasyDict(x=torch.randn(2, 4), mask=torch.rand(2, 4))
    return Net(), (batch,), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    if scope.name != "forward" or not (scope.owner and scope.owner.is_module):
        return
    returned = [
        (r, container_type)
        for r in scope.find_nodes(ast.Return)
        for container_type in find_returned_types(scope, r)
    ]
    for parameter in scope.parameters:
        for container_type in find_received_types(scope, parameter):
            is_returned = any(container_type == other for _, other in returned)
            yield Match(
                parameter,
                f"torch.export cannot take the {get_type_name(container_type)} in {parameter.arg}",
                "pass its tensors as separate arguments or in a plain dict, and return new values",
                [
                    partial(replace_with_fields, parameter, container_type, is_returned),
                    partial(register_attribute_dict, container_type),
                ],
                symptom=partial(_is_unsupported_type, scope, container_type),
            )
    for statement, container_type in returned:
        yield Match(
            statement,
            f"torch.export cannot return {get_type_name(container_type)}",
            "return a plain dict or a tuple",
            [partial(register_attribute_dict, container_type)],
            symptom=partial(_is_unsupported_type, scope, container_type),
        )


def _is_unsupported_type(forward: Scope, container_type: ContainerType, blocker: Blocker) -> bool:
    return get_type_name(container_type) in blocker.names and any(
        map(forward.contains_frame, blocker.stack[:1])
    )
