"""A layer is hoisted only if every traversal of submodules is known to ignore it."""

import textwrap

import pytest

from harness import make_source

HEADER = "import functools\nimport pickle\nimport sys\nimport pandas as pd\nfrom torch import nn\n"
PROJECTION = "self.proj = nn.Linear(4, 4)"


def is_hoisted(project, code, layer="nn.Sigmoid()(x)", init=PROJECTION):
    body = "".join(f"    {line}\n" for line in code.splitlines())
    project.write(f"{HEADER}def use(net, other):\n{body}", "use.py")
    project.apply(
        make_source(f"return {layer}", init), validate=False, select=["module-in-forward"]
    )
    return "return self." in project.read()


@pytest.mark.parametrize(
    "code",
    [
        "return [m for m in net.modules() if not m._modules][-2:]",
        "for name in net._modules:\n    getattr(net, name).reset_parameters()",
        "return len(net._modules)",
        "return next(reversed(net._modules))",
        "return list(dict(net.named_children()).values())[-1]",
        "return [name for name, _ in net.named_modules()]",
        "return list(vars(net)['_modules'])[-1]",
        "return list(getattr(net, 'children')())[-1]",
        "walk = net.children\nreturn list(walk())[-1]",
        "return list(nn.Module.children(net))[-1]",
        "return [getattr(net, name) for name in dir(net)]",
        "other += net.children()",
        "net.apply(other)",
        "net.apply(lambda m: other.append(m))",
        "net.apply(lambda m: m.reset_parameters())",
        "for index, m in enumerate(net.children()):\n    m.requires_grad_(index > 1)",
        "for m in net.modules():\n    m.register_forward_hook(other)",
        "for m in net.modules():\n    m.inplace = True",
        "for m in net.modules():\n    if not isinstance(m, nn.Linear):\n        other.append(m)",
        "for m in net.modules():\n    if isinstance(m, nn.Module):\n        other(m)",
        "for m in net.modules():\n    if isinstance(m, other):\n        return m",
        "count = 0\nfor m in net.modules():\n    count = count + 1\n    m.train(count > 2)",
        "for m in net.children():\n    last = m\nreturn last",
        "def visit(m):\n    other.append(m)\nfor m in net.children():\n    visit(m)",
    ],
)
def test_unknown_traversal_prevents_hoisting(project, code):
    assert not is_hoisted(project, code)


@pytest.mark.parametrize(
    "code",
    [
        "for m in net.modules():\n    if isinstance(m, (nn.Conv2d, nn.Linear)):\n"
        "        other(m.weight)\n    elif type(m) == nn.BatchNorm2d:\n        m.bias.zero_()",
        "for _, m in net.named_modules():\n    if not isinstance(m, nn.Linear):\n"
        "        continue\n    other(m)",
        "def init(m):\n    name = m.__class__.__name__\n    if name.find('Conv') != -1:\n"
        "        other(m.weight)\nnet.apply(init)",
        "def init(m, std):\n    if hasattr(m, 'weight') and m.weight.dim() > 1:\n"
        "        m.weight.normal_(std)\nnet.apply(functools.partial(init, std=1))",
        "def visit(module):\n    for child in module.children():\n"
        "        if isinstance(child, nn.Linear):\n            other(child)\n"
        "        else:\n            visit(child)\nvisit(net)",
        "for m in net.children():\n    m.eval()\n    for p in m.parameters():\n        other(p)",
        "return [m for m in net.modules() if isinstance(m, nn.Linear)][-1]",
        "return any(isinstance(m, nn.LSTM) for m in net.modules())",
        "return dict(net.named_modules())['proj'], net._modules['proj']",
        "return dir(type(other)), pickle.dumps(float(other))",
        "return sys.modules, other.children, other.apply(len, axis=1)",
        "table = pd.read_csv(other)\nreturn table['text'].apply(len)",
    ],
)
def test_harmless_traversal_allows_hoisting(project, code):
    assert is_hoisted(project, code)


@pytest.mark.parametrize("has_override", [False, True])
def test_initialisation_method_is_judged_with_its_overrides(project, has_override):
    code = """
        class Base(nn.Module):
            def initialise(self):
                self.apply(self.initialise_layer)

            def initialise_layer(self, module):
                std = self.config.std
                if isinstance(module, nn.Linear) and module.bias is not None:
                    module.bias.data.normal_(std=std)
        """
    override = """
        class Derived(Base):
            def initialise_layer(self, module):
                module.reset_parameters()
        """
    header = "from torch import nn\n"
    project.write(header + textwrap.dedent(code + (override if has_override else "")), "base.py")

    assert is_hoisted(project, "pass") != has_override


@pytest.mark.parametrize("code", ["return next(net.children())", "return not net._modules"])
@pytest.mark.parametrize("init", [PROJECTION, ""])
def test_first_child_and_emptiness_change_only_for_a_leaf(project, code, init):
    assert is_hoisted(project, code, init=init) == bool(init)


@pytest.mark.parametrize(
    ("condition", "layer"),
    [
        ("hasattr(m, 'weight')", "nn.CrossEntropyLoss()(x, x)"),
        ("isinstance(m, nn.modules.loss._Loss)", "nn.MSELoss()(x, x)"),
        ("isinstance(m, nn.Hardtanh)", "nn.ReLU6()(x)"),
    ],
)
def test_filter_that_selects_the_layer_prevents_hoisting(project, condition, layer):
    code = f"for m in net.modules():\n    if {condition}:\n        other(m)"

    assert not is_hoisted(project, code, layer)
