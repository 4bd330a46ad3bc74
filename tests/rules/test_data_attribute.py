import pytest
import torch

from harness import contains_code, load_module, make_source


def test_reads_are_detached_and_writes_are_forked_for_export(project):
    forward = """
        self.mean.data.mul_(0.5)
        self.mean.data += x.data.mean(0)
        self.proj.weight.data = self.proj.weight.data.clamp(-0.1, 0.1)
        return self.proj(x) * x.data.abs() - self.mean
    """
    init = "self.proj = nn.Linear(4, 4)\nself.register_buffer('mean', torch.zeros(4))"
    text = project.repair(make_source(forward, init))

    assert text.count("is_exporting") == 2
    assert contains_code(text, "self.mean.detach().add_(x.detach().mean(0))")
    assert contains_code(text, "else: self.mean.data.mul_(0.5) self.mean.data += x.data.mean(0)")
    assert contains_code(text, "(x.detach() if torch.compiler.is_exporting() else x.data).abs()")


def test_an_alias_that_is_written_later_stays_hidden_from_autograd(project):
    forward = """
        y = x.exp()
        corner = y.data[0]
        corner.zero_()
        return y
    """
    text = project.repair(make_source(forward), targets=("export",))
    assert contains_code(text, "(y.detach() if torch.compiler.is_exporting() else y.data)[0]")


def test_an_assignment_of_another_shape_is_declined(project):
    forward = "self.last.data = x.data[:1]\nreturn x + self.last.sum()"
    text = make_source(forward, "self.register_buffer('last', torch.zeros(2, 4))")
    assert "shape or dtype" in project.get_decline_reasons(text)


def test_a_write_in_a_scripted_project_is_declined(project):
    project.write("import torch\n\ndef deploy(net):\n    return torch.jit.script(net)\n", "ship.py")
    text = make_source("y = x.exp()\ny.data.clamp_(max=1)\nreturn y")
    assert "TorchScript" in project.get_decline_reasons(text)


@pytest.mark.parametrize("other", [torch.ones(1), torch.ones(4, dtype=torch.float64)])
def test_export_copies_an_assigned_value_only_with_the_same_shape_and_dtype(project, other):
    forward = "self.last.data = x + self.last.data.sum()\nreturn x + self.last.sum()"
    text = make_source(
        forward, "self.register_buffer('last', torch.zeros(4))", inputs="torch.randn(4)"
    )
    new = project.repair(text, targets=("export",))
    program = torch.export.export(load_module().Net(), (torch.zeros(4),)).module()
    original, rewritten = load_module(text).Net(), load_module().Net()

    assert len(new.splitlines()) - len(text.splitlines()) == 6
    torch.testing.assert_close(program(torch.ones(4)), original(torch.ones(4)))
    torch.testing.assert_close(program.last, original.last)
    torch.testing.assert_close(rewritten(other), load_module(text).Net()(other))
    with pytest.raises(ValueError, match="shape or dtype"):
        torch.export.export(load_module().Net(), (other,))


@pytest.mark.parametrize(
    "forward",
    [
        "z = self.scale * y[:, :1].data\nif self.options['in_place']:\n    y += x\nreturn y + z",
        "y = y.sigmoid()\nreturn self.activation(y.data) + y",
    ],
    ids=["view", "layer"],
)
def test_a_write_in_another_configuration_stays_hidden_from_autograd(project, forward):
    init = """
        self.options = OPTIONS
        self.proj = nn.Linear(4, 4)
        self.scale = nn.Parameter(torch.ones(4))
        self.activation = nn.ReLU(inplace=OPTIONS["in_place"])
    """
    old = make_source("y = self.proj(x)\n" + forward, init, top="OPTIONS = {'in_place': False}")
    new = project.repair(old, targets=("export",))

    gradients = []
    for module in map(load_module, (old, new)):
        torch.manual_seed(0)
        module.OPTIONS["in_place"] = True
        net = module.Net()
        net(torch.randn(2, 4)).sum().backward()
        gradients.append([parameter.grad for parameter in net.parameters()])
    torch.testing.assert_close(gradients[1], gradients[0])
