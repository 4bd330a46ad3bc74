"""Small random programs with branches, masks and loops, each checked against its rewrite.

The comparison is the test's own, of the captured side, on inputs that validation never saw.
Validation must also have had nothing to reject: a rule has to be right without it.
"""

import random

import pytest
import torch

from harness import force_captured_side, make_source

STEPS = [
    *("{a} + {b}", "{a} * {b}", "{a} / {b}", "{a} - 0.5", "{a}.log()", "{a}.sqrt()", "{a}.abs()"),
    *("{a}.tanh()", "{a}.clamp(-1, 1)", "torch.exp({a})", "{a} ** 2", "1 / {a}", "-{a}"),
]
TESTS = [
    *("{a}.sum() > 0", "{a}.min() > 0", "not {a}.abs().max()", "{a}.mean().item() < 0.1"),
    *("({a} > 0).all() or {b}.isnan().any()", "{a}.sum() > 0 and {b}.max() < 100"),
]
MASKS = ["{a} > 0", "{a}.isfinite()", "({a} > 0) & ({b} < 1)", "{a}[:, 0] > 0"]


class ProgramGenerator:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def fill_template(self, templates, a, b):
        return self.random.choice(templates).format(a=a, b=b)

    def generate_value(self, a, b):
        """An expression of two steps that uses both operands."""
        first, second = (f"({self.fill_template(STEPS, *pair)})" for pair in ((a, b), (b, a)))
        return self.fill_template(STEPS[:3], first, second)

    def generate_branching(self):
        def generate_test():
            return self.fill_template(TESTS, *self.random.sample("xy", 2))

        one, two, three = (self.generate_value("u", "v") for _ in range(3))
        return self.random.choice(
            [
                f"if {generate_test()}:\n    u = {one}\nreturn u + v",
                f"if {generate_test()}:\n    t = {one}\n    u = t * v\n    v = t - u\nreturn u - v",
                f"if {generate_test()}:\n    w = {one}\nelif {generate_test()}:\n    w = {two}\n"
                f"else:\n    w = {three}\nreturn w",
                f"if {generate_test()}:\n    return {one}\nt = {two}\nreturn t * t",
                f"return 2 * ({one} if {generate_test()} else {two})",
                f"if {generate_test()}:\n    u += {self.generate_value('x', 'y')}\nreturn u + v",
            ]
        )

    def generate_masking(self):
        rows, reduce = self.generate_value("u[m]", "v[m]"), self.random.choice(["sum", "mean"])
        return f"m = {self.fill_template(MASKS, 'x', 'y')}\n" + self.random.choice(
            [
                f"return ({rows}).{reduce}()",
                f"u = u[m]\nv = v[m]\nw = {self.generate_value('u', 'v')}\nreturn w.{reduce}()",
                f"u[m] = {rows}\nreturn u",
                f"return (({rows}) * v.sum()).{reduce}()",
                f"u[m] {self.random.choice('+-*/')}= {rows}\nreturn u",
            ]
        )

    def generate_slicing(self):
        piece, reduce = (
            self.random.choice([":n", "n:", ":, :n", "1, n:"]),
            self.random.choice(["sum", "mean"]),
        )
        rows = self.generate_value(f"u[{piece}]", f"v[{piece}]")
        return "n = (x[0] > 0).sum() - 1\n" + self.random.choice(
            [f"return ({rows}).{reduce}() + u + v", f"w = u + v\nw[{piece}] = {rows}\nreturn w"]
        )

    def generate_looping(self):
        first, second = (
            self.fill_template(TESTS[:4], *self.random.sample("xy", 2)) for _ in range(2)
        )
        step = f"u = u * v + ({self.fill_template(STEPS[3:], 'v', 'u')})"
        return self.random.choice(
            [
                f"for _ in range(3):\n    {step}\n    if {first}:\n        break\nreturn u + v",
                f"for _ in range(2):\n    if {first}:\n        continue\n    {step}\nreturn u + v",
                f"n = 0\nif {first}:\n    n += 2\nelif {second}:\n    n += 1\nreturn u * n + v",
            ]
        )

    def generate_scalars(self):
        number = self.random.choice(
            ["(x > 0).sum().item()", "int((y < x).sum())", "float(x.max())", "y.mean().item()"]
        )
        step = self.random.choice(["n", "max(n, 1)", "min(2, n)", "n * n - 1", "abs(-n) / 2"])
        use = self.random.choice(["u * ({})", "u - ({})", "u.exp().sum() / ({})", "u * (v > {})"])
        return f"n = {number}\nreturn {use.format(step)} + v"


def generate_inputs(seed):
    generator = torch.Generator().manual_seed(seed)
    for _ in range(40):
        pair = torch.randn(2, 3, 3, generator=generator, dtype=torch.float64)
        for tensor in pair:
            kind = torch.randint(6, (), generator=generator)
            special = torch.rand(3, 3, generator=generator) < 0.3
            tensor.copy_(tensor.abs() if kind == 0 else tensor * 0 if kind == 1 else tensor)
            tensor[special & (kind == 2)] = 0
            tensor[special & (kind == 3)] = torch.nan
        yield pair


def run_captured_side(text, pair):
    namespace = {}
    exec(force_captured_side(text), namespace)
    x, y = (tensor.clone().requires_grad_() for tensor in pair)
    output = namespace["Net"]()(x, y)
    return output, *torch.autograd.grad(output.sum(), (x, y))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", ["branching", "masking", "slicing", "looping", "scalars"])
def test_a_generated_program_keeps_its_outputs_and_gradients(project, kind, seed):
    body = "u, v = x * 1, y * 1\n" + getattr(ProgramGenerator(seed), f"generate_{kind}")()
    old = make_source(body, params="x, y", inputs="torch.randn(3, 3), torch.randn(3, 3)")

    new = project.repair(
        old,
        select=[
            "tensor-branch",
            "tensor-break",
            "boolean-mask",
            "tensor-slice",
            "tensor-to-number",
        ],
        unsafe_fixes="break" in body,
    )

    for pair in generate_inputs(seed):
        (output, *gradients), (new_output, *new_gradients) = (
            run_captured_side(old, pair),
            run_captured_side(new, pair),
        )
        torch.testing.assert_close(new_output, output, equal_nan=True)
        for expected, actual in zip(gradients, new_gradients, strict=True):
            torch.testing.assert_close(actual[expected.isfinite()], expected[expected.isfinite()])
