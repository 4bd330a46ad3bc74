"""The checks of a final result: Inductor, and a saved export in a new process."""

import json
import os

from harness import make_source

INDUCTOR = {"targets": ["compile"], "backend": "inductor"}
BRANCH = "return x * 2 if x.sum() > 0 else x - 1"
OPERATOR = """
    @torch.library.custom_op("deployment::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return {}

    double.register_fake(torch.empty_like)
    double.register_autograd(lambda _, gradient: gradient * 2)
"""


def test_the_table_names_the_backend_that_ran(project):
    [unchanged] = project.apply(make_source("return -x"), **INDUCTOR).models
    [repaired] = project.apply(make_source(BRANCH), **INDUCTOR).models

    assert unchanged.after.backend == "eager"
    assert (repaired.after.backend, repaired.after.works["fullgraph"]) == ("inductor", True)


def test_without_a_cpp_compiler_the_table_names_aot_eager(project):
    project.write(make_source(BRANCH))
    result = project.run("apply", "--output-format=json", env=os.environ | {"CXX": "/absent/c++"})
    report = json.loads(result.stdout)

    assert report["rewrites"]
    assert report["models"][0]["after"]["backend"] == "aot_eager"


def test_an_edit_that_fails_only_under_inductor_is_rejected(project):
    top = OPERATOR.format("(x * 2).mT.contiguous().mT")  # not the strides that its fake has
    old = make_source("return (x * 2).sin()")
    new = make_source(
        "return (double(x) if torch.is_tensor(x) and x.ndim > 1 else x * 2).sin()", top=top
    )

    assert not project.verify(old, new, targets=["compile"]).findings
    assert "with Inductor" in project.verify(old, new, **INDUCTOR).findings[0].message


def test_fullgraph_is_no_if_inductor_cannot_run_that_graph(project):
    forward = """
        frames = torch.arange(lengths.max())
        alignment = (frames[None, :, None] < lengths[:, None, None]).float()
        return self.conv((alignment.expand(-1, -1, x.shape[1]) @ x).transpose(1, 2))
    """
    inputs = "torch.randn(2, 7, 4), torch.tensor([9, 5])"
    text = make_source(
        forward, "self.conv = nn.Conv1d(4, 4, 3)", params="x, lengths", inputs=inputs
    )

    assert project.apply(text, targets=["compile"]).models[0].after.works["fullgraph"]
    assert not project.apply(text, **INDUCTOR).models[0].after.works["fullgraph"]


def test_a_saved_export_still_loads_without_the_source(project):
    report = project.verify(
        make_source("return x * 2"),
        make_source(
            "return double(x) if torch.compiler.is_exporting() else x * 2",
            top=OPERATOR.format("x * 2"),
        ),
    )

    assert "a saved export fails in a new process" in report.findings[0].message
