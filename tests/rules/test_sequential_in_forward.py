import pytest

from harness import contains_code, make_source

ONLY = {"select": ["sequential-in-forward"]}
LAYERS = "self.layers = nn.ModuleList([nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)])"


def test_loops_and_nested_calls(project):
    forward = """
    trunk = nn.Sequential(*self.layers[:2])
    y = trunk(x * 2)
    z = x + nn.Sequential(*self.layers)(y)
    return nn.Sequential(self.layers[0], self.layers[2])(z)
    """
    new = project.rewrite(make_source(forward, LAYERS), **ONLY)

    assert contains_code(new, "y = x * 2\nfor layer in self.layers[:2]:\ny = layer(y)")
    assert contains_code(
        new, "out = y\nfor layer_2 in self.layers:\nout = layer_2(out)\nz = x + out"
    )
    assert contains_code(new, "return self.layers[2](self.layers[0](z))")


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        ("return self.drop(x) + nn.Sequential(*self.layers)(x)", "before its statement"),
        ("return x if x.ndim else nn.Sequential(*self.layers)(x)", "before its statement"),
        ("return nn.Sequential(*self.layers).half()(x)", "moves its layers"),
        ("net = nn.Sequential(*parts)\nparts.pop()\nreturn net(x)", "may change"),
        ("return nn.Sequential(self.named)(x)", "cannot be determined"),
    ],
)
def test_declines(project, forward, reason):
    assert reason in project.get_decline_reasons(
        make_source(forward, LAYERS), validate=False, **ONLY
    )
