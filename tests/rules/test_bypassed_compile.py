import runpy

import pytest
import torch

import compilefix
from harness import contains_code

TEXT = compilefix.all_rules()["bypassed-compile"].example.replace(
    "Net(4, 4))", "Net(4, 4), backend=backend)"
)


def test_the_step_reaches_the_compiler(project):
    text = project.rewrite(TEXT, validate=False, unsafe_fixes=True)
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    runpy.run_path(str(project.root / "model.py"), {"backend": backend})["train"](torch.ones(4))

    assert contains_code(text, "model = Net(4, 4) model.compile(backend=backend)")
    assert len(graphs) == 1


def test_methods_that_do_not_run_the_model_are_not_reported(project):
    assert not project.check(TEXT.replace("model.train_step(x)", "model.eval()(x)")).findings


def test_a_method_is_classified_by_its_body(project):
    indirect = TEXT.replace("train_step", "fit").replace(
        "return self(x)", "return self.loss(x)\n\n    def loss(self, x):\n        return self(x)"
    )
    assert "model.fit()" in project.check(indirect).findings[0].message
    assert not project.check(TEXT.replace("self(x)", "self.weight")).findings


@pytest.mark.parametrize(
    ("use", "is_reported"),
    [
        ("text = model.sample(x)\nmodel(x)", True),
        ("model.fit(x)", True),
        ("model(x)\nmodel.save(path)", False),
        ("missing = model.load_state_dict(x)\nsize = model.count(True)", False),
    ],
)
def test_the_method_of_a_library_is_classified_by_its_use(project, use, is_reported):
    text = f"import torch, zoo\nmodel = torch.compile(zoo.load())\n{use}"

    assert bool(project.check(text).findings) == is_reported


@pytest.mark.parametrize(
    ("old", "new"),
    [("self(x)", "self.forward(x)"), ("model.train_step(x)", "model.train_step(model.forward(x))")],
)
def test_a_direct_call_of_forward_would_not_be_compiled(project, old, new):
    assert "forward" in project.get_decline_reasons(
        TEXT.replace(old, new), validate=False, unsafe_fixes=True
    )


@pytest.mark.parametrize(
    ("line", "is_rewritten"), [("# _orig_mod", True), ("_orig_mod = 1", False)]
)
def test_only_code_can_depend_on_the_wrapper(project, line, is_rewritten):
    report = project.apply(f"{TEXT}{line}\n", validate=False, unsafe_fixes=True)

    assert bool(report.rewrites) == is_rewritten
