import pytest
import torch

from harness import assert_same_results, contains_code, create_captured_model, make_source

TOP = "import numpy as np"


def test_functions_methods_and_arithmetic_are_translated(project):
    forward = """
        raw = x.detach().numpy()
        level = np.sqrt(raw.var(1, keepdims=True) + 1e-3) - np.max(raw)
        return x * torch.from_numpy(np.tile(level, (1, 4)))
    """
    text = project.repair(make_source(forward, top=TOP))
    assert contains_code(text, "raw.var(dim=1, keepdim=True, correction=0)")


def test_a_function_that_torch_computes_differently_is_left(project):
    text = make_source("return torch.tensor(np.argsort(x.detach().numpy()))", top=TOP)
    assert "numpy.argsort has no known exact equivalent" in project.get_decline_reasons(text)


def test_arithmetic_on_integers_is_left(project):
    text = make_source("return torch.from_numpy(np.sqrt(x.long().abs().numpy()))", top=TOP)
    assert "other dtypes" in project.get_decline_reasons(text)


def test_where_clip_and_reductions_are_translated(project):
    forward = """
        raw = x.detach().numpy()
        weight = np.where(raw > 0, np.clip(raw, 0.1, 2.0), np.maximum(-raw, 1)).T
        size = np.linalg.norm(raw[:, 1:], axis=1, keepdims=True).astype(np.float32)
        best = torch.as_tensor(raw.argmax(1))
        return x * torch.FloatTensor(weight).t() / torch.tensor(size, dtype=x.dtype), best
    """

    project.repair(make_source(forward, top=TOP))


def test_a_product_that_autocast_would_round_is_left(project):
    text = make_source("raw = x.detach().numpy()\nreturn torch.from_numpy(raw @ raw.T)", top=TOP)
    assert "has no known exact equivalent" in project.get_decline_reasons(text)


def test_the_rank_is_tested_only_where_the_translation_depends_on_it(project):
    forward = "return x * torch.from_numpy(np.std(x.detach().numpy(), axis=-1, keepdims=True))"
    old = make_source(forward, top=TOP)
    new = project.repair(old)

    assert "ndim" not in new
    for shape in [(3,), (2, 3, 4)]:
        assert_same_results(old, new, [torch.randn(shape)])
    assert "x.ndim == 2" in project.repair(old.replace(".numpy()", ".numpy().T.T"))


def test_a_negative_step_is_left(project):
    text = make_source("return torch.from_numpy(np.exp(x.detach().numpy()[:, 3:0:-1]))", top=TOP)
    assert "has no known exact equivalent" in project.get_decline_reasons(text)


def test_an_array_that_is_read_by_code_that_never_ran_is_left(project):
    forward = """
        raw = x.detach().numpy()
        if x.shape[0] > 50:
            return torch.tensor(raw.std(0))
        return torch.from_numpy(np.exp(raw))
    """

    assert "never ran" in project.get_decline_reasons(make_source(forward, top=TOP))


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("raw.astype(np.float32) / np.abs(raw).max()", "may choose other dtypes"),
        ("np.sum(raw, axis=tuple(range(1, x.dim())))", "no known exact equivalent"),
        ("raw / np.sqrt(2)", "may choose other dtypes"),
    ],
    ids=["wider scalar", "empty tuple of axes", "function of a number"],
)
def test_an_expression_that_may_differ_in_torch_is_left(project, value, reason):
    text = make_source(f"raw = x.detach().numpy()\nreturn torch.tensor({value})", top=TOP)

    assert reason in project.get_decline_reasons(text, select=["numpy-round-trip"])


def test_a_scalar_does_not_widen_an_integer_tensor(project):
    inputs = "torch.randn(2, 4), torch.randn(3)"
    old = make_source(
        "return y * np.std(x.detach().numpy())", top=TOP, params="x, y", inputs=inputs
    )
    project.repair(old)

    assert (
        create_captured_model()(torch.randn(2, 4).double(), torch.arange(3)).dtype == torch.float32
    )
