"""Small random programs with sizes, numpy and row-filling loops, each checked against its rewrite.

Both sides of a fork are compared with the original, on sizes and values that the example lacks.
"""

import random

import pytest
import torch

from harness import force_captured_side, load_module, make_source

TABLE_STEPS = [
    *("{a} + 1", "{a} * 2 - 1", "({a} - 4).abs()", "{a} // 2 + {a} % 3", "({a} - 9) % 4"),
    *("torch.ceil({a} / 3).long() * 3", "{a}.max() - {a}", "{a} + {a}.sum() // 4"),
]
NUMPY_SCALARS = [
    *("np.prod(x.shape)", "np.sum(x.shape)", "np.ceil(x.shape[0] / 3)"),
    *("np.floor(np.sqrt(x.shape[0] * x.shape[1]))", "np.ceil(np.log2(x.shape[1]))"),
]
ARRAY_STEPS = [
    *("np.tanh({a})", "np.sqrt(np.abs({a}))", "np.clip({a}, -0.5, 1)", "np.maximum({a}, 0)"),
    *("np.where({a} > 0, {a}, -1.0)", "({a} - {a}.mean())", "({a} ** 2)", "{a}[::2]"),
]
ARRAY_REDUCTIONS = [
    *("np.std({a}, axis=-1)", "{a}.var(0, keepdims=True)", "np.max({a}, axis=1)"),
    *("np.linalg.norm({a}, axis=0)", "{a}.sum(1)", "np.mean({a}, 0)"),
]
ALLOCATIONS = ["torch.zeros(x.shape)", "torch.ones_like(x)", "x.new_zeros(x.shape).bool()"]
ROW_LOOPS = [
    "for row in range(x.shape[0]):\n    filled[row, : ends[row]] = {value}",
    "for row in range(len(x)):\n    filled[row, starts[row] : ends[row]] = {value}",
    "for row, start in enumerate(starts):\n    filled[row, start:] = {value}",
    "for row, end in enumerate(ends):\n    filled[row, starts[row] : end] = {value}",
]
SHAPES = [(1, 1), (1, 8), (7, 1), (5, 9), (16, 3), (64, 33)]


class ProgramGenerator:
    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)

    def fill_template(self, templates, operand):
        return self.random.choice(templates).format(a=operand)

    def generate_size_tables(self):
        first, second = (self.fill_template(TABLE_STEPS, name) for name in ("sizes", "grown"))
        use = [
            "nn.functional.pad(x, padding.tolist())",
            "x.repeat(padding[0] + 1, 1)",
            "x[:, : int(padding.min())] * 2",
            "x + 1 if (padding > 3).any() else x - 1",
        ][self.seed % 4]
        return f"sizes = torch.tensor(x.shape)\ngrown = {first}\npadding = {second}\nreturn {use}"

    def generate_numpy_scalars(self):
        number = self.random.choice(NUMPY_SCALARS)
        step = self.random.choice(["{a} + 1", "{a} // 2 + 1", "2 * {a} % 5 + 1", "{a} / 3 + 1"])
        return (
            f"count = ({step.format(a=number)}).astype(int).item()\n"
            "return x.repeat(1, 1000).topk(count)[0]"
        )

    def generate_round_trips(self):
        value = self.fill_template(ARRAY_STEPS, self.fill_template(ARRAY_STEPS, "raw"))
        return (
            f"raw = x.detach().numpy()\nvalue = {value}\n"
            f"return x.sum() * torch.from_numpy({self.fill_template(ARRAY_REDUCTIONS, 'value')})"
        )

    def generate_row_fills(self):
        value = self.random.choice(["1", "-2.5", "True"])
        loop = ROW_LOOPS[self.seed % len(ROW_LOOPS)].format(value=value)
        return f"filled = {self.random.choice(ALLOCATIONS)}\n{loop}\nreturn filled * x"


def generate_inputs(seed):
    generator = torch.Generator().manual_seed(seed)
    for rows, columns in SHAPES:
        for dtype in (torch.float32, torch.float64):
            x = torch.randn(rows, columns, generator=generator, dtype=dtype)
            starts, ends = torch.randint(-columns - 2, columns + 3, (2, rows), generator=generator)
            yield x, starts, ends


def compute_output_and_gradient(text, x, starts, ends):
    x = x.clone().requires_grad_()
    output = load_module(text).Net()(x, starts, ends)
    return output, *torch.autograd.grad(output.sum(), x)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("kind", "rule"),
    [
        ("size_tables", "size-in-tensor"),
        ("numpy_scalars", "numpy-number"),
        ("round_trips", "numpy-round-trip"),
        ("row_fills", "writing-loop"),
    ],
)
def test_a_generated_program_keeps_its_outputs_and_gradients(project, kind, rule, seed):
    old = make_source(
        getattr(ProgramGenerator(seed), f"generate_{kind}")(),
        top="import numpy as np",
        params="x, starts, ends",
        inputs="torch.randn(3, 4), torch.tensor([0, 1, 1]), torch.tensor([1, 3, 2])",
    )

    new = project.repair(old, select=[rule])

    for inputs in generate_inputs(seed):
        expected = compute_output_and_gradient(old, *inputs)
        for text in (new, force_captured_side(new)):
            torch.testing.assert_close(compute_output_and_gradient(text, *inputs), expected)
