"""The operator table, against torch's schemas and against running each operator."""

import runpy
from pathlib import Path

import pytest
import torch

from compilefix.torch_model import schemas
from compilefix.torch_model.operators import OVERLAY, Trait, get_traits
from harness import ROOT

OVERLAY_NAMES = [name for _, names in OVERLAY for name in names.split()]
ALL_NAMES = sorted({*OVERLAY_NAMES, *schemas.RETURN_TENSOR.split(), *schemas.RETURN_OTHER.split()})
NOT_FUNCTIONS = {"compare", "bitwise", "invert", "basic_index", "mask_index"}
NAMESPACES = (torch.Tensor, torch, torch.nn.functional, torch.linalg, torch.special, torch.autograd)
SPECIAL_VALUES = [0.0, -2.0, 1e30, torch.inf, -torch.inf, torch.nan]


def list_calls(trait, make_tensor):
    """Yield each operator with `trait` that takes one or two such tensors, with its result."""
    for name in (name for name in ALL_NAMES if trait in get_traits(name)):
        spaces = (torch.Tensor, torch.nn.functional)
        function = next(
            (getattr(s, name) for s in spaces if callable(getattr(s, name, None))), None
        )
        for count in (1, 2) if function and name != "cuda" else ():
            operands = [make_tensor() for _ in range(count)]
            try:
                result = function(*operands)
            except Exception:
                continue
            if isinstance(result, torch.Tensor):
                yield name, operands, result
            break


def test_the_generated_schemas_are_those_of_this_torch():
    generate_source = runpy.run_path(str(ROOT / "tools/generate_schemas.py"))["generate_source"]

    assert Path(schemas.__file__).read_text() == generate_source() + "\n"


def test_the_overlay_names_each_operator_once_and_torch_has_it():
    assert len(OVERLAY_NAMES) == len(set(OVERLAY_NAMES))
    missing = {name for name in OVERLAY_NAMES if not any(hasattr(s, name) for s in NAMESPACES)}
    assert missing == NOT_FUNCTIONS


@pytest.mark.filterwarnings("ignore")
def test_pure_operators_modify_nothing_and_alias_only_if_declared():
    calls = list(list_calls(Trait.PURE, lambda: torch.full((2, 2), 0.5)))
    state = torch.get_rng_state()

    assert len(calls) > 150
    for name, operands, result in list_calls(Trait.PURE, lambda: torch.full((2, 2), 0.5)):
        assert all(operand._version == 0 for operand in operands), name
        assert torch.equal(torch.get_rng_state(), state), name
        if result.layout == torch.strided and Trait.MAY_ALIAS not in get_traits(name):
            assert result.data_ptr() != operands[0].data_ptr(), name


@pytest.mark.filterwarnings("ignore")
def test_total_operators_accept_special_values():
    ordinary = {name for name, _, _ in list_calls(Trait.TOTAL, lambda: torch.ones(6))}
    special = {name for name, _, _ in list_calls(Trait.TOTAL, lambda: torch.tensor(SPECIAL_VALUES))}

    assert ordinary == special


@pytest.mark.filterwarnings("ignore")
def test_pointwise_operators_compute_each_element_alone():
    calls = {
        size: {
            n: r
            for n, _, r in list_calls(Trait.POINTWISE, lambda s=size: torch.arange(1, s + 1) / 8)
        }
        for size in (2, 4)
    }

    assert len(calls[2]) > 100
    for name, result in calls[2].items():
        torch.testing.assert_close(calls[4][name][:2], result, equal_nan=True, msg=name)


@pytest.mark.filterwarnings("ignore")
def test_finite_derivatives_keep_a_zero_cotangent_at_zero():
    def make_tensor():
        return torch.tensor(SPECIAL_VALUES, requires_grad=True)

    calls = [
        call for call in list_calls(Trait.FINITE_DERIVATIVE, make_tensor) if call[2].requires_grad
    ]

    assert len(calls) > 20
    for name, operands, result in calls:
        result.backward(torch.zeros_like(result))
        assert all(o.grad is None or not o.grad.any() for o in operands), name


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("trait", "dtype", "is_expected"),
    [
        (Trait.BOOLEAN_RESULT, torch.uint8, lambda result: result.dtype == torch.bool),
        (Trait.INDEX_RESULT, torch.float32, lambda result: result.dtype == torch.int64),
        (Trait.FLOAT_RESULT, torch.int64, torch.is_floating_point),
        (Trait.EXACT, torch.int64, lambda result: not result.is_floating_point()),
        (Trait.KEEPS_DTYPE, torch.bfloat16, lambda result: result.dtype == torch.bfloat16),
    ],
)
def test_result_dtypes(trait, dtype, is_expected):
    with torch.autocast("cpu", torch.float16):
        calls = list(list_calls(trait, lambda: torch.ones(2, 2, dtype=dtype)))

    assert calls
    assert [name for name, _, result in calls if not is_expected(result)] == []
