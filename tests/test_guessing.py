"""`apply` with no example at all."""

import pytest

from harness import HEADER, ROOT, contains_code

QUICK = {"targets": ["export"], "select": ["module-in-forward"]}

MODELS = """
class Image(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 4, 5), nn.Linear(4 * 24 * 24, classes)

    def forward(self, image):
        return nn.ReLU()(self.fc(self.conv(image).flatten(1)))


class Text(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embed = nn.Embedding(config.vocabulary, config.model.width)

    def forward(self, words, causal, labels=None):
        x = self.embed(words).cumsum(1) if causal else self.embed(words)
        return x if labels is None else nn.CrossEntropyLoss()(x.mean(1), labels)


class Pyramid(nn.Module):
    def __init__(self, widths: list[int], kind):
        super().__init__()
        assert kind == "bi" + "fpn"
        self.convs = nn.ModuleList(nn.Conv1d(width, 2, 1) for width in widths)

    def forward(self, levels: list[torch.Tensor]):
        return [nn.Tanh()(conv(level)) for conv, level in zip(self.convs, levels)]


class Wrapper(nn.Module):
    def __init__(self, fn, mode):
        super().__init__()
        self.fn, self.sign = fn, {"add": 1, "subtract": -1}[mode]

    def forward(self, batch):
        return nn.Sigmoid()(batch["x"] + self.sign * self.fn(batch["x"]))
"""
SIMPLE = "class Net(nn.Module):\n    def forward(self, x):\n        return nn.ReLU()(x)\n"


def test_models_of_many_kinds_are_built_and_validated(project):
    project.write("neck:\n  kind: bifpn\n", "config.yaml")
    report = project.apply(HEADER + MODELS, **QUICK)

    assert not report.unguessed
    assert len(report.rewrites) == 4, report.findings
    assert all(rewrite.evidence[0].example.startswith("the guess") for rewrite in report.rewrites)


def test_inputs_that_the_model_declares_have_priority(project):
    offer = "    example_input_array = torch.ones(5, 7)\n\n    def forward"
    report = project.apply(HEADER + SIMPLE.replace("    def forward", offer), **QUICK)

    assert "example_input_array" in report.rewrites[0].evidence[0].example


def test_a_script_starts_no_work_and_needs_no_unused_package(project):
    script = f"""{HEADER}import argparse
import a_missing_tracker
from missing.plots import Figure, styled
try:
    import missing_kernels
except ImportError:
    missing_kernels = None

parser = argparse.ArgumentParser()
parser.add_argument("data")
args = parser.parse_args()
assert missing_kernels is None


class Chart(Figure):
    folder = args.data

    @styled(colour="red")
    def draw(self): ...


{SIMPLE}

model = Net()
while True:
    torch.save(model.state_dict(), "trained.pt")
"""
    assert "self.relu(x)" in project.rewrite(script, **QUICK)
    assert [path.name for path in project.root.iterdir()] == ["model.py"]


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        ("open('log.txt', 'w')", "may not write"),
        ("torch.save({}, 'log.txt')", "may not write"),
        ("missing.setup()", "No module named 'missing'"),
    ],
)
def test_a_constructor_with_side_effects_is_aborted(project, work, cause):
    init = f"    def __init__(self):\n        super().__init__()\n        {work}\n\n    def forward"
    report = project.apply(
        f"{HEADER}import missing\n" + SIMPLE.replace("    def forward", init), **QUICK
    )

    assert cause in report.unguessed[0].cause
    assert "unvalidated" in report.findings[0].why_left
    assert not report.changes
    assert not (project.root / "log.txt").exists()


def test_a_number_is_not_inferred_as_a_tensor(project):
    forward = "def forward(self, x, limit):\n        return nn.ReLU()(x) if limit > 1 else -x"
    report = project.apply(f"{HEADER}class Net(nn.Module):\n    {forward}\n")

    assert "limit=torch" not in report.models[0].example
    assert [rewrite.rule for rewrite in report.rewrites] == ["module-in-forward"]


def test_a_guess_adapts_to_a_signature_change_but_triggers_none(project):
    net = """from easydict import EasyDict


class Net(nn.Module):
    def forward(self, batch):
        return batch.x * batch.mask
"""
    only = {"targets": ["export"], "select": ["attribute-dict"]}
    assert contains_code(project.repair(HEADER + net, **only), "def forward(self, batch)")

    caller = "\n\ndef run(x):\n    batch = EasyDict(x=x, mask=x)\n    return Net()(batch)\n"
    assert contains_code(
        project.repair(HEADER + net + caller, **only), "def forward(self, x, mask)"
    )


def test_the_demo_is_guessed_without_its_example(project):
    report = project.apply((ROOT / "examples/next_place/model.py").read_text(), **QUICK)

    assert not report.unguessed
    assert not report.findings


@pytest.mark.parametrize(("special", "call"), [(1, "Net(depth=2)("), (5, "Net()(")])
def test_a_guess_has_few_layers_unless_more_run_other_code(project, special, call):
    net = f"""
class Net(nn.Module):
    def __init__(self, depth=6):
        super().__init__()
        self.depth = depth

    def forward(self, x):
        for level in range(self.depth):
            if level == {special}:
                x = -x
        return x
"""
    assert call in project.apply(HEADER + net, **QUICK).models[0].example


def test_a_whole_configuration_file_is_tried(project):
    project.write('{"stages": {"plan": [["wide", 5], ["narrow", 3]]}}', "configs/small.json")
    net = """
class Net(nn.Module):
    def __init__(self, h):
        super().__init__()
        self.layer = nn.Linear(*map(dict(h.stages["plan"]).get, "wide narrow".split()))

    def forward(self, x):
        return nn.ReLU()(self.layer(x))
"""
    [rewrite] = project.apply(HEADER + net, **QUICK).rewrites

    assert "Net(h=fields_in('configs/small.json'))" in rewrite.evidence[0].example


def test_a_guess_that_is_too_slow_to_capture_is_skipped(project):
    loop = "for _ in range(6000):\n            x = -x\n        return nn.ReLU()(x)"
    report = project.apply(HEADER + SIMPLE.replace("return nn.ReLU()(x)", loop), **QUICK)

    assert "6,001 tensor operations" in report.unguessed[0].cause


def test_a_guess_subtracts_channels_that_the_model_adds(project):
    net = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(12, 2, 1)

    def forward(self, x):
        return nn.ReLU()(self.conv(torch.cat([x, x[:, :1].expand(-1, 3, -1)], 1)))
"""
    assert "rand((3, 9," in project.apply(HEADER + net, **QUICK).models[0].example


def test_a_guess_prefers_tensors_and_the_files_dataclass(project):
    project.write(
        """
        import warnings
        from dataclasses import dataclass

        import torch
        from torch import nn


        @dataclass
        class Pair:
            left: torch.Tensor


        class Net(nn.Module):
            def forward(self, pair, gain=None):
                if gain is not None:
                    warnings.warn("gain will be removed")
                return pair.left * 2
        """
    )

    rewrites = project.apply().rewrites

    assert {rewrite.rule for rewrite in rewrites} == {"custom-container", "message"}
