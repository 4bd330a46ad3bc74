"""Keeps a number that Python's `random` or numpy draws in a tensor."""

import ast

from compilefix.errors import RewriteDeclinedError
from compilefix.protocol.allowances import Allowance
from compilefix.syntax.nodes import get_number, is_pure
from compilefix.transforms.draft import Draft
from compilefix.transforms.scalars.promotion import ScalarPromotion
from compilefix.transforms.scalars.tensor_arithmetic import (
    PromotedScalar,
    create_scalar,
    promote_variable,
)

UNSCALED_DRAWS = {
    **dict.fromkeys(("random.random", "numpy.random.random", "numpy.random.rand"), "torch.rand"),
    "numpy.random.random_sample": "torch.rand",
    "numpy.random.randn": "torch.randn",
}
SCALED_DRAWS = {
    **dict.fromkeys(("random.uniform", "numpy.random.uniform"), "torch.rand"),
    **dict.fromkeys(("random.gauss", "numpy.random.normal"), "torch.randn"),
}
"""These take two bounds, or a mean and a standard deviation."""


def promote_uniform_draw(call: ast.Call, draft: Draft) -> str:
    """Dynamo can trace only a few operations on the number itself, and all on a tensor of it."""
    draft.require_torch((2, 16), "Inductor miscompiles a draw of random.uniform")
    _promote_draw(draft, call, promote_variable(t"random.uniform(0, 1)", is_float=True))
    return "captured runs draw the same number with random.uniform, and keep it in a tensor"


def promote_integer_draw(call: ast.Call, draft: Draft) -> str:
    _promote_draw(draft, call, promote_variable(call, is_float=False))
    return "captured runs keep the draw in a tensor"


def promote_choice(call: ast.Call, draft: Draft) -> str:
    """`choice` draws as `randrange` does."""
    options = call.args[0] if call.args else call
    values = options.elts if isinstance(options, ast.List | ast.Tuple) else []
    if {type(get_number(value)) for value in values} != {float}:
        raise RewriteDeclinedError("it does not choose from a list of float literals")
    index = t"torch.as_tensor(random.randrange({len(values)}))[None]"
    code = t"torch.tensor({options}, dtype=torch.float64)[{index}][0]"
    _promote_draw(draft, call, create_scalar(code, is_float=True))
    return "captured runs make the same choice with random.randrange, and keep it in a tensor"


def draw_with_torch(call: ast.Call, name: str, draft: Draft) -> str:
    argument_count = 2 if name in SCALED_DRAWS else 0
    if call.keywords or len(call.args) != argument_count or not all(map(is_pure, call.args)):
        raise RewriteDeclinedError("it does not draw one number from plain bounds")
    draft.allow(Allowance.RANDOM_STREAM)
    function = (UNSCALED_DRAWS | SCALED_DRAWS)[name]
    draw = t"{function}([], dtype=torch.float64)"
    if call.args:
        offset, other = call.args
        draw = t"{offset} + {t'{other} - {offset}' if function == 'torch.rand' else other} * {draw}"
    _promote_draw(draft, call, create_scalar(draw, is_float=True))
    return "captured runs draw the number with torch"


def _promote_draw(draft: Draft, call: ast.Call, scalar: PromotedScalar) -> None:
    ScalarPromotion(draft, {call: scalar}).promote_uses(call)
