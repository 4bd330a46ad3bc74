"""Small random programs with checks, messages, layers, attribute dicts and legacy constructs.

Each rewrite is compared with its original in plain torch, on inputs and settings that the example
lacks.
"""

import copy
import random
import re
import warnings

import pytest
import torch

from harness import compile_model, force_captured_side, load_module, make_source

SEEDS = range(4)

# Dynamo itself turns an `assert` with a constant message into a RuntimeError.
CHECKS = [
    "assert x.min() > -{bound}, f'minimum {{x.min().item():.2f}}'",
    "assert -{bound} < x.mean() < {bound}, f'mean of {{len(x)}} rows'",
    "assert y is None or (y.abs() < {bound}).all(), f'y has {{len(y)}} rows'",
    "assert not self.is_strict or x.isfinite().all(), f'shape {{tuple(x.shape)}}'",
    "if x.isnan().any() or x.max() > {bound}:\n    raise ValueError(f'bad rows: {{len(x)}}')",
    "if (x > {bound}).any():\n    raise OverflowError('%s' % x.max())\nelse:\n    x = x * 0.5",
]
MESSAGES = [
    "print('sum', x.sum().item())",
    "print(f'{{{{mean}}}} {{x.mean():.3f}} of {{x.shape[0]}}')",
    "print('maximum', x.max().item(), sep='=')",
    "if x.abs().max() > {bound}:\n    print('large', x.shape[0])",
]
LAYERS = [
    *("nn.Softmax(dim=-1)", "nn.Softmax(dim=self.axis)", "nn.LeakyReLU(self.slope)"),
    *("nn.Dropout(self.slope)", "nn.LayerNorm(x.shape[1:])", "nn.GroupNorm(2, x.shape[1])"),
    *("nn.Hardtanh(-self.slope, self.slope)", "nn.Sequential(*self.blocks)"),
    "nn.Sequential(self.blocks[0], self.blocks[1])",
]
LAYER_USES = [
    "x = {layer}(x)",
    "x = x + {layer}(x * 2)",
    "layer_{index} = {layer}\nx = layer_{index}(x) * 2",
    "for _ in range(2):\n    x = {layer}(x) + 1",
]
FIELD_READS = [
    *("batch.{key}", "batch['{key}']", "batch.get('{key}', 2.0)", "getattr(batch, '{key}', 3.0)"),
    "(batch.{key} if uses_all else 1.0)",
]
FIELD_KEYS = ("mask", "scale", "sum")
LEGACY_VALUES = [
    *("Variable(x * 2)", "Variable(x.data)", "Variable(torch.ones(4))", "Variable(x[:1])"),
    *("torch.FloatTensor(np.arange(x.shape[1]))", "torch.LongTensor(np.linspace(0, 5, 4))"),
    *("torch.tensor([x.sum(), x.max(), x.min(), x.mean()])", "copy.deepcopy(x.detach())"),
    *("torch.Tensor([x.sum(), 1, 2.5, x.max()])", "x.new().resize_as_(x).fill_(2)"),
    *("torch.eye(4).type_as(x)[0]", "torch.arange(4).to(x.device)"),
]


def generate_inputs(seed):
    """Yield tensors of several scales, row counts and dtypes, some with NaN."""
    generator = torch.Generator().manual_seed(seed)
    for scale, row_count, dtype in [
        (0.1, 2, torch.float32),
        (100, 2, torch.float32),
        (torch.nan, 2, torch.float32),
        (3, 5, torch.float64),
    ]:
        yield torch.randn(row_count, 4, generator=generator, dtype=dtype) * scale


def run_model(model, arguments, capsys):
    """Return the output or None, the exception's repr or None, and the printed text."""
    output = failure = None
    try:
        output = model(*arguments)
    except (AssertionError, ValueError, OverflowError) as error:
        failure = repr(error)
    return output, failure, capsys.readouterr().out


def compute_results(text, x, training=True, **settings):
    """Return the output, the gradients, the `state_dict` and the next random number."""
    torch.manual_seed(0)
    net = load_module(text).Net().to(x.dtype).train(training)
    vars(net).update(settings)
    x = x.clone().requires_grad_()
    with warnings.catch_warnings(action="ignore"):
        output = net(x)
    output.square().sum().backward()
    gradients = [tensor.grad for tensor in (x, *net.parameters())]
    return output, gradients, dict(net.state_dict()), torch.rand(())


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_checks_and_messages_keep_their_text(project, capsys, seed):
    generator = random.Random(seed)
    steps = [*generator.sample(CHECKS, 2), generator.choice(MESSAGES)]
    generator.shuffle(steps)
    body = "\n".join(step.format(bound=generator.choice([20, 50])) for step in steps)
    old = make_source(
        body + "\nreturn x * 2",
        "self.is_strict = True",
        params="x, y",
        inputs="torch.randn(2, 4), torch.randn(2, 4)",
    )
    new = project.repair(old, select=["tensor-check", "message"], targets=["compile"])
    original, rewritten = (load_module(text).Net() for text in (old, new))
    compiled = compile_model(rewritten)
    capsys.readouterr()

    small, *others = generate_inputs(seed)
    for arguments in [(small, None), (small, others[0]), *((x, small) for x in others)]:
        expected_output, *expected_effects = run_model(original, arguments, capsys)
        for model in (rewritten, compiled):
            output, *effects = run_model(model, arguments, capsys)
            torch.testing.assert_close(output, expected_output, equal_nan=True)
            assert effects == expected_effects


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_layers_keep_their_results(project, seed):
    generator = random.Random(seed)
    steps = (
        generator.choice(LAYER_USES).format(layer=layer, index=index)
        for index, layer in enumerate(generator.sample(LAYERS, 4))
    )
    init = """
        self.axis, self.slope = 1, 0.2
        self.blocks = nn.ModuleList([nn.Linear(4, 4), nn.Dropout(0.3), nn.ReLU(inplace=True)])
    """
    old = make_source("\n".join(["x = self.blocks[0](x)", *steps, "return x"]), init)
    new = project.rewrite(old, select=["module-in-forward", "sequential-in-forward"])

    # Under autocast, a layer norm without weights may round its gradient beyond the tolerance.
    assert set(re.findall(r"nn\.(\w+)", new.partition("def forward")[2])) <= {"LayerNorm"}
    for x in list(generate_inputs(seed))[:2]:
        for settings in ({}, {"training": False, "axis": 0, "slope": 0.6}):
            expected = compute_results(old, x, **settings)
            torch.testing.assert_close(compute_results(new, x, **settings), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_field_reads_keep_their_values(project, seed):
    generator = random.Random(seed)
    reads = {key: generator.choice(FIELD_READS).format(key=key) for key in FIELD_KEYS}
    top = f"""
        from easydict import EasyDict

        def scale_input(batch, uses_all):
            return batch.x * {reads["scale"]}

        def evaluate_batch(batch, uses_all):
            net = Net()
            net.uses_all = uses_all
            return net({generator.choice(["batch", "batch=batch"])})
    """
    fields = ", ".join(f"{key}=torch.randn(4)" for key in ("x", *FIELD_KEYS))
    old = make_source(
        f"uses_all = self.uses_all\ny = scale_input(batch, uses_all) - {reads['mask']}\n"
        f"return y / {reads['sum']}",
        "self.uses_all = True",
        top=top,
        params="batch",
        inputs=f"EasyDict({fields})",
    ).replace(f"return Net(), (EasyDict({fields}),)", "return Net(), (batch,)")
    old = old.replace("def example():", f"def example():\n    batch = EasyDict({fields})")
    new = project.repair(old, select=["attribute-dict"], targets=["export"])
    original, rewritten = load_module(old), load_module(new)

    assert "def forward(self, batch)" not in new
    required = ["x", *(key for key, read in reads.items() if "(" not in read)]
    for keys, uses_all in [(["x", *FIELD_KEYS, "unused"], True), (required, False)]:
        batch = original.EasyDict({key: torch.randn(3, 4) for key in keys})
        expected = original.evaluate_batch(copy.deepcopy(batch), uses_all)
        torch.testing.assert_close(rewritten.evaluate_batch(batch, uses_all), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_legacy_values_keep_their_results(project, seed):
    values = random.Random(0).sample(LEGACY_VALUES, len(LEGACY_VALUES))[seed :: len(SEEDS)]
    steps = [f"y = y * 0.5 + x * {value}" for value in values]
    top = "import copy\nimport numpy as np\nfrom torch.autograd import Variable"
    old = make_source("\n".join(["y = x", *steps, "return y"]), top=top)
    new = project.repair(old)

    for x in generate_inputs(seed):
        expected = compute_results(old, x)
        for text in (new, force_captured_side(new)):
            torch.testing.assert_close(compute_results(text, x), expected, equal_nan=True)
