import random
import runpy

import torch

from harness import make_source


def test_compiled_calls_make_the_same_draws(project):
    project.repair(make_source("return x * (1 - random.random())", top="import random"))
    net = torch.compile(runpy.run_path(str(project.root / "model.py"))["Net"](), backend="eager")
    net(torch.ones(1))
    random.seed(0)
    drawn = torch.cat([net(torch.ones(1)) for _ in range(3)])
    random.seed(0)

    torch.testing.assert_close(drawn, torch.tensor([1 - random.random() for _ in range(3)]))


def test_a_layer_that_is_skipped_at_random_needs_unsafe_fixes(project):
    forward = """
    for layer in self.layers:
        if self.training and random.random() < 0.5:
            continue
        x = x + layer(x)
    return x * 2
    """
    init = "self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))"
    text = make_source(forward, init, top="import random")

    assert project.get_decline_reasons(text)
    assert "_where_alike" in project.repair(text, unsafe_fixes=True)


def test_choices_and_integers_are_the_same_draws(project):
    forward = "return x.roll(random.randint(0, 3), 1) * random.choice([0.5, 1.0, 2.0])"

    project.repair(make_source(forward, top="import random"))
