import inspect

import pytest
import torch

from compilefix.torch_model.layers import LAYERS
from harness import assert_same_results, contains_code, make_source

ONLY = {"select": ["module-in-forward"]}
STATIC = {"validate": False, **ONLY}
PROJ = "self.proj = nn.Linear(4, 4)"


def test_hoists_inline_variable_moved_and_aliased_modules(project):
    text = make_source(
        """
        loss_fct = CE(ignore_index=0)  # padding
        x = torch.nn.GELU().to(x.device)(self.proj(x))
        return loss_fct(Rearrange("b c -> b c")(x), x.argmax(-1))
        """,
        PROJ,
        top="from einops.layers.torch import Rearrange\n"
        "from torch.nn import CrossEntropyLoss as CE",
    )
    new = project.rewrite(text, **ONLY)

    assert contains_code(new, "self.loss_fct = CE(ignore_index=0)\nself.gelu = torch.nn.GELU()")
    assert contains_code(new, "# padding\nx = self.gelu(self.proj(x))")
    assert contains_code(new, "return self.loss_fct(self.rearrange(x), x.argmax(-1))")


def test_writes_a_constructor_and_hoists_the_projects_own_module(project):
    swish = """
    class Swish(nn.Module):
        def __init__(self, beta=1.0):
            super().__init__()
            self.beta = beta

        def forward(self, x):
            return x * torch.sigmoid(self.beta * x)
    """
    new = project.rewrite(make_source("return Swish(2)(nn.Tanh()(x))", None, top=swish), **ONLY)

    init = "    def __init__(self):\n        super().__init__()\n        self.swish = Swish(2)\n"
    assert init + "        self.tanh = nn.Tanh()\n\n    def forward" in new


def test_one_variable_for_several_losses(project):
    forward = """
    if x.ndim == 1:
        loss_fct = nn.MSELoss()
        return loss_fct(x, x)
    loss_fct = nn.L1Loss()
    return loss_fct(x, x) + nn.MSELoss()(x, x)
    """
    new = project.rewrite(make_source(forward), **STATIC)

    assert new.count("nn.MSELoss()") == 1
    assert contains_code(new, "return self.l1_loss(x, x) + self.mse_loss(x, x)")


def test_a_variable_that_may_be_either_module_stays(project):
    forward = "if x.ndim:\n    act = nn.ReLU()\nelse:\n    act = nn.Tanh()\nreturn act(x)"
    new = project.rewrite(make_source(forward), **STATIC)

    assert contains_code(new, "act = self.relu\nelse:\nact = self.tanh\nreturn act(x)")


def test_stateful_and_input_dependent_layers_become_functions(project):
    forward = """
    criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 3.0, 4.0])).to(x.device)
    x = nn.BatchNorm1d(4)(nn.Dropout(self.rate)(self.proj(x)))
    x = nn.LayerNorm(x.shape[-1])(x) + nn.GroupNorm(2, 4, eps=0.1)(x)
    x = x + nn.AvgPool1d(x.shape[-1], self.stride)(x)
    return criterion(nn.ZeroPad1d(self.margin)(x), x.argmax(-1))
    """
    init = f"{PROJ}\nself.rate, self.stride = 0.25, None\nself.margin = 0"
    new = project.repair(make_source(forward, init, inputs="torch.randn(6, 4)"), **ONLY)

    assert "nn." not in new.split("def forward")[1]
    assert contains_code(new, "F.dropout(self.proj(x), p=self.rate, training=True)")
    assert contains_code(new, "weight = torch.tensor([1.0, 2.0, 3.0, 4.0]).to(x.device)")


def test_an_argument_that_is_reassigned_keeps_its_first_value(project):
    forward = "dim = 0\nsoftmax = nn.Softmax(dim)\ndim = 1\nreturn softmax(x).sum(dim)"
    new = project.rewrite(make_source(forward), **ONLY)

    assert contains_code(new, "softmax_dim = dim\ndim = 1\nreturn F.softmax(x, dim=softmax_dim)")


@pytest.mark.parametrize(
    "other_code",
    [
        "def trunk(net):\n    return nn.Sequential(*list(net.children())[:-1])",
        "def run(net, x):\n    for child in net.children():\n        x = child(x)",
        "SWAP = {nn.Sigmoid: nn.Tanh}\ndef f(net):\n    net.apply(lambda m: SWAP.get(type(m)))",
        "def last(net):\n    for child in net.children():\n        pass\n    return child",
        "def depth(net):\n    return sum(1 for _ in net.children())",
        "def third(net):\n    return list(net.modules())[3]",
        "def is_gate(module):\n    return type(module).__name__ == 'Sigmoid'",
        "def save(model):\n    torch.save(model, 'm.pt')",
        "def load():\n    return torch.load('m.pt').eval()",
        "def swap(net):\n    return [m for m in net.modules() if isinstance(m, nn.Sigmoid)]",
        "def patch(net):\n    net.sigmoid = None",
        "class Lean(Net):\n    def __init__(self):\n        nn.Module.__init__(self)",
        "class Other(nn.Module):\n    forward = Net.forward",
    ],
)
def test_a_project_that_depends_on_its_submodules_gets_the_function(project, other_code):
    project.write(
        f"import torch\nfrom torch import nn\nfrom model import Net\n{other_code}", "use.py"
    )
    new = project.rewrite(make_source("return nn.Sigmoid()(x)"), **STATIC)

    assert contains_code(new, "return torch.sigmoid(x)")


def test_traversals_that_filter_by_type_do_not_prevent_hoisting(project):
    project.write(
        """
        from torch import nn


        def probe(net, x, other, act=nn.Sigmoid):
            return act()(x)


        def visit(net, x, other):
            hooks = {module: module.forward for module in net.modules()}
            for child in net.children():
                if isinstance(child, nn.Linear) and other in net.modules():
                    child.weight.zero_()
                if isinstance(child, nn.Linear):
                    child(x)
        """,
        "use.py",
    )

    assert "self.sigmoid(x)" in project.rewrite(make_source("return nn.Sigmoid()(x)"), **STATIC)


@pytest.mark.parametrize("swap", ["global Act\n    Act = nn.GELU", "other.Act = nn.GELU"])
def test_a_class_that_is_swapped_later_stays(project, swap):
    text = make_source("return Act()(x)", top=f"Act = nn.ReLU\ndef swap(other):\n    {swap}")

    assert "reassigns the name of the class" in project.get_decline_reasons(text, **STATIC)


def test_a_sequential_subclass_gets_the_function(project):
    text = make_source("return nn.ReLU()(super().forward(x))", base="nn.Sequential")

    assert contains_code(project.rewrite(text, **STATIC), "F.relu(super().forward(x))")


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        ("return apply(nn.ReLU(), x)", "stored or passed on"),
        ("drop = nn.Dropout()\ndrop.eval()\nreturn drop(x)", "other ways than by calling"),
        ("return nn.PReLU()(x)", "no function that does the same"),
        ("return nn.Dropout(self.next_rate())(self.proj(x))", "evaluated after its input"),
        ("return nn.LayerNorm(self.width)(x)", "an int or a tuple"),
        ("return Noisy()(x)", "may hold state or obey eval"),
    ],
)
def test_declines(project, forward, reason):
    noisy = "class Noisy(nn.Module):\n    def forward(self, x):\n        return x + self.training"

    assert reason in project.get_decline_reasons(make_source(forward, top=noisy), **STATIC)


@pytest.mark.parametrize("name", LAYERS)
def test_the_table_of_layers_matches_torch(name):
    layer = LAYERS[name]
    real = list(inspect.signature(getattr(torch.nn, name)).parameters.values())
    assert list(layer.parameters) == [p.name for p in real[: len(layer.parameters)]]

    function = layer.function and eval(layer.function)
    if not function:
        return
    passed = set(layer.parameters) - layer.unused_parameters - set(layer.size_parameter or ())
    try:
        accepted = inspect.signature(function).parameters
    except ValueError:
        accepted = {}
    for parameter in (p for p in real if p.name in passed):
        if parameter.name in accepted:
            assert accepted[parameter.name].default in (
                parameter.default,
                inspect.Parameter.empty,
            ) or (parameter.default is inspect.Parameter.empty)
        else:
            assert parameter.name in function.__doc__


def test_a_public_class_of_a_package_gets_no_new_submodule(project):
    project.write("from setuptools import setup\nsetup(name='library')\n", "setup.py")

    assert contains_code(
        project.rewrite(make_source("return nn.Tanh()(x)"), **STATIC), "return torch.tanh(x)"
    )


def test_a_size_that_may_be_an_int_or_a_tuple_is_left(project):
    text = make_source(
        "return nn.LayerNorm(shape)(x)", params="x, shape", inputs="torch.randn(2, 4), 4"
    )

    assert "an int or a tuple" in project.get_decline_reasons(text, **ONLY)


def test_a_batch_norm_without_tensors_takes_any_dtype(project):
    text = make_source(
        "return nn.BatchNorm1d(x.shape[1], affine=False, track_running_stats=False)(x)"
    )

    assert_same_results(text, project.rewrite(text, **ONLY), [torch.randn(3, 4).double()])


def test_a_batch_norm_that_may_have_no_tensors_is_left(project):
    text = make_source("return nn.BatchNorm1d(4, affine=self.affine, track_running_stats=False)(x)")

    assert "may have no weight" in project.get_decline_reasons(text, **STATIC)


def test_a_weight_is_moved_before_the_target_of_the_move_is_reassigned(project):
    forward = """
    norm = nn.BatchNorm1d(4).to(x.dtype)
    if x.ndim == 3:
        x = x.unbind()
        return norm(x[0])
    return norm(x)
    """
    text = make_source(forward)

    assert_same_results(text, project.rewrite(text, **STATIC), [torch.randn(2, 3, 4)])


@pytest.mark.parametrize("move", [".cuda()", ".float()", ".to(x.device, non_blocking=True)"])
def test_the_weight_of_a_batch_norm_gets_the_move_of_the_layer(project, move):
    new = project.rewrite(make_source(f"return nn.BatchNorm1d(4){move}(x)"), **STATIC)

    assert contains_code(new, f"weight=torch.ones(4){move}")
