import textwrap
import types

import pytest
import torch

from compilefix import rule_named
from harness import contains_code, load_module, make_source

ONLY = {"select": ["attribute-dict"], "targets": ["export"]}
EASYDICT_IMPORT = "from easydict import EasyDict"
FIELDS = "x=torch.randn(2, 4), mask=torch.rand(2, 4)"
USER_DEFINED_DICT = """
class AttrDict(dict):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.__dict__ = self
"""
BY_GETATTR = "class AttrDict(dict):\n    __getattr__ = dict.__getitem__"
DICT_TYPES = [
    ("from addict import Dict", "Dict"),
    ("from munch import Munch", "Munch"),
    ("from types import SimpleNamespace", "SimpleNamespace"),
    (USER_DEFINED_DICT, "AttrDict"),
    (BY_GETATTR, "AttrDict"),
]
DICT_TYPE_IDS = ["addict", "munch", "namespace", "own-dict", "getattr"]


def build_batch_model(forward, top=EASYDICT_IMPORT, inputs=f"EasyDict({FIELDS})", init=""):
    return make_source(forward, init, top=top, params="batch", inputs=inputs)


@pytest.mark.parametrize(("top", "type_name"), DICT_TYPES, ids=DICT_TYPE_IDS)
def test_each_dict_type_becomes_arguments(project, top, type_name):
    text = build_batch_model("x = batch.x\nreturn x * batch.mask", top, f"{type_name}({FIELDS})")
    new = project.repair(text, **ONLY)

    assert contains_code(new, "def forward(self, x, mask):\nreturn x * mask")
    assert contains_code(new, "(torch.randn(2, 4), torch.rand(2, 4))")


@pytest.mark.parametrize(("top", "type_name"), DICT_TYPES, ids=DICT_TYPE_IDS)
def test_each_dict_type_is_registered_when_it_is_returned(project, top, type_name):
    new = project.repair(make_source(f"return {type_name}(y=x * 2)", top=top), **ONLY)

    assert contains_code(new, f"register_pytree_node({type_name},")


def test_nested_optional_and_unpacked_fields_through_helpers_and_submodules(project):
    project.write(
        """
        from torch import nn


        def blend(left, right, share=0.5):
            return left * share + right * (1 - share)


        class Inner(nn.Module):
            def forward(self, meta):
                return meta.mask * meta["device"]


        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.inner = Inner()

            def forward(self, batch, scale=1):
                y = blend(**batch.pair) * self.inner(meta=batch.meta)
                if scale > 1:
                    y = y + batch.bias
                return y / batch.get("temperature", 2.0)
        """
    )
    project.write(
        """
        import torch
        from easydict import EasyDict
        from model import Net


        def make():
            pair = dict(left=torch.randn(3), right=torch.randn(3))
            return EasyDict(pair=pair, meta=dict(mask=torch.rand(3), device=3), unused=1)


        def example():
            batch = make()
            return Net(), (), {"batch": batch}


        def ship():
            net = Net().eval()
            net(make(), scale=1)
            batch = make()
            torch.onnx.export(net, (batch,), "net.onnx")
        """,
        "use.py",
    )
    report = project.apply(**ONLY)
    new, use = project.read(), project.read("use.py")

    assert report.models[0].after.works["export"], report.findings
    assert contains_code(new, "blend(left=pair_left, right=pair_right, share=pair_share)")
    assert contains_code(new, "self.inner(mask=meta_mask, meta_device=meta_device)")
    assert contains_code(
        use, '"bias": batch.get("bias"), "temperature": batch.get("temperature", 2.0)'
    )
    assert contains_code(use, "batch_2 = make()\nnet(batch_2.pair[")
    assert contains_code(use, 'torch.onnx.export(net, (batch.pair["left"],')


@pytest.mark.parametrize(
    "other_code",
    [
        "MODELS = {'net': Net}",
        "def run(net, batch):\n    return net(batch)",
        "def run(*given):\n    return Net()(*given)",
        "def run(trainer):\n    trainer.fit(Net())",
        "class Child(Net):\n    pass",
        "def run():\n    Net().register_forward_pre_hook(print)",
    ],
)
def test_the_signature_stays_if_a_caller_cannot_be_followed(project, other_code):
    project.write(f"from model import Net\n{other_code}", "use.py")
    new = project.rewrite(build_batch_model("return batch.x * batch.mask"), validate=False, **ONLY)

    assert contains_code(new, "def forward(self, batch)")
    assert "register_pytree_node" in new


def test_the_signature_stays_if_a_caller_is_outside_the_given_paths(project):
    project.write(build_batch_model("return batch.x"))
    project.write("from model import Net\n\n\ndef run(batch):\n    return Net()(batch)\n", "use.py")

    assert project.run("apply", "model.py", "--no-validate").returncode == 0
    assert contains_code(project.read(), "def forward(self, batch)")


def test_a_dict_that_is_used_whole_is_registered(project):
    new = project.repair(build_batch_model("return sum(batch.values())"), **ONLY)

    assert "register_pytree_node" in new


@pytest.mark.parametrize("write", ["batch.y = batch.x", "alias = batch\nalias['y'] = 1"])
def test_a_dict_that_is_written_to_is_left(project, write):
    assert "writes to it" in project.get_decline_reasons(
        build_batch_model(f"{write}\nreturn batch.x * 2"), **ONLY
    )


def test_it_is_left_when_export_is_no_target(project):
    report = project.apply(build_batch_model("return batch.x * 2"), targets=["compile"])

    assert not report.changes
    assert not report.findings


def test_a_public_class_of_a_package_keeps_its_signature(project):
    project.write('[project]\nname = "library"\nversion = "1.0"\n', "pyproject.toml")

    new = project.repair(rule_named("attribute-dict").example)

    assert "def forward(self, batch):" in new
    assert "register_pytree_node" in new


SAMPLES = """
class Samples:
    def __getitem__(self, index):
        x = torch.randn(2, 4)
        return EasyDict(x=x, mask=-x)
"""
HEADS = """
class Plain(nn.Module):
    def forward(self, x, mask):
        return x * mask


class Scaled(nn.Module):
    def forward(self, x, mask, scale=1):
        return x * mask * scale
"""
OPTIONAL_BIAS = "x = batch.x\nreturn x + batch.bias if self.has_bias else x * 2"
OTHER_CALLERS = {
    "an item of a dataset": (
        build_batch_model("return batch.x + batch.mask", f"{EASYDICT_IMPORT}\n{SAMPLES}"),
        "samples = Samples()\nreturn net(samples[0])",
    ),
    "None for a dict that is not read": (
        make_source(
            "return x + extra['bias'] if self.has_bias else x * 2",
            "self.has_bias = True",
            top=EASYDICT_IMPORT,
            params="x, extra",
            inputs="torch.randn(4), EasyDict(bias=torch.randn(4))",
        ),
        "net.has_bias, x = False, torch.ones(4)\nreturn net(x, None)",
    ),
    "another type than the project's own dict": (
        build_batch_model(
            OPTIONAL_BIAS,
            f"from types import SimpleNamespace\n{USER_DEFINED_DICT}",
            "AttrDict(x=torch.randn(4), bias=torch.randn(4))",
            "self.has_bias = False",
        ),
        "return net(SimpleNamespace(x=torch.ones(4)))",
    ),
    "another type than addict": (
        build_batch_model(
            OPTIONAL_BIAS,
            f"from addict import Dict\n{EASYDICT_IMPORT}",
            "Dict(x=torch.randn(4), bias=torch.randn(4))",
            "self.has_bias = True",
        ),
        "net.has_bias = False\nreturn net(EasyDict(x=torch.ones(4)))",
    ),
    "a missing field of addict that is also read with get": (
        build_batch_model(
            "x = batch.x\nif x.ndim == 2:\n    return x * batch.mask\n"
            "return x if batch.get('mask') is None else -x",
            "from addict import Dict",
            f"Dict({FIELDS})",
        ),
        "return net(Dict(x=torch.ones(4)))",
    ),
    "a keyword with the name of a field": (
        make_source(
            "return batch.x * batch.mask * options.get('mask', 1)",
            top=EASYDICT_IMPORT,
            params="batch, **options",
            inputs=f"EasyDict({FIELDS})",
        ),
        f"return net(EasyDict({FIELDS}), mask=2)",
    ),
    "an argument that removes a field": (
        make_source(
            "return batch.x * batch.get('mask', 1) + y",
            top=EASYDICT_IMPORT,
            params="batch, y",
            inputs=f"EasyDict({FIELDS}), torch.randn(4)",
        ),
        f"batch = EasyDict({FIELDS})\nreturn net(batch, batch.pop('mask'))",
    ),
    "another submodule for the unpacked fields": (
        build_batch_model(
            "return self.head(**batch)", f"{EASYDICT_IMPORT}\n{HEADS}", init="self.head = Plain()"
        ),
        f"net.head = Scaled()\nreturn net(EasyDict({FIELDS}, scale=3))",
    ),
}


@pytest.mark.parametrize("case", OTHER_CALLERS)
def test_a_caller_that_no_example_runs_keeps_its_result(project, case):
    text, caller = OTHER_CALLERS[case]
    text += "\n\ndef run():\n" + textwrap.indent(f"net = Net()\n{caller}\n", "    ")

    assert project.apply(text, **ONLY).rewrites

    results = []
    for version in (text, project.read()):
        torch.manual_seed(0)
        results.append(load_module(version).run())
    torch.testing.assert_close(*results)


def test_a_write_to_a_nested_dict_counts_in_a_branch_that_did_not_run(project):
    text = build_batch_model(
        "if batch.x.ndim == 1:\n    batch.meta.scale = 2\nreturn batch.x * batch.meta.scale",
        inputs="EasyDict(x=torch.randn(2, 4), meta=dict(scale=torch.rand(4)))",
    )

    assert "writes to it" in project.get_decline_reasons(text, **ONLY)


@pytest.mark.parametrize(
    ("body", "is_recognised"),
    [
        ("return self[name]", True),
        ("return self.get(name)", True),
        ("try:\n    return self[name]\nexcept KeyError:\n    raise AttributeError(name)", True),
        ("if name in self:\n    return self[name]\nraise AttributeError(name)", True),
        ("if name in self:\n    return self[name]\nelse:\n    raise AttributeError", True),
        ("return self[name.lower()]", False),
        ("try:\n    return self[name]\nexcept KeyError:\n    return 0", False),
        ("if name in self:\n    return self[name] * 2\nraise AttributeError(name)", False),
    ],
)
def test_a_user_defined_getattr_may_only_read_the_item(project, body, is_recognised):
    top = "class Fields(dict):\n    def __getattr__(self, name):\n" + textwrap.indent(body, " " * 8)

    assert (
        bool(project.check(make_source("return Fields(y=x)", top=top), **ONLY).findings)
        == is_recognised
    )


def test_an_optional_field_is_read_from_any_type_that_a_caller_may_pass(project):
    forward = "return batch.x * (batch.mask if self.is_masked else 2)"
    text = build_batch_model(forward, init="self.is_masked = False")
    text += textwrap.dedent(
        """

        def evaluate_batch(batch=None):
            if batch is None:
                batch = EasyDict(x=torch.zeros(4))
            return Net()(batch)
        """
    )
    new = project.repair(text, **ONLY)
    batch = types.SimpleNamespace(x=torch.ones(4))

    assert contains_code(new, "def forward(self, x, mask=None):")
    torch.testing.assert_close(load_module().evaluate_batch(batch), torch.full((4,), 2.0))
