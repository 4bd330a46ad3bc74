import pytest
import torch

from harness import load_module, make_source


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            make_source(
                "return x.to(to)", params="x, to", inputs="torch.ones(2), torch.device('cpu')"
            ),
            "a torch.device or dtype is an argument",
        ),
        (make_source("return x + (x.data_ptr() > 0)"), "raises while Dynamo traces it"),
        (
            make_source(
                "return torch.from_numpy(np.asarray(x.tolist()))", top="import numpy as np"
            ),
            "Python number",
        ),
    ],
    ids=["device", "pointer", "list"],
)
def test_a_blocker_without_a_rule_is_explained(project, text, cause):
    findings = project.apply(text, select=("host-copy",)).findings
    assert any(cause in finding.message for finding in findings), findings


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        ("print(x)\nreturn x + 1", "a message is written"),
        ("return x + (time.time() > 0)", "the clock is read"),
        (
            "return torch.autograd.grad((self.w * x).sum(), self.w)[0]",
            "torch.autograd.grad is called",
        ),
        ("return self.rnn(x)[0]", "recurrent layers"),
        ("return x * len(t'a{x}'.strings)", "a template string"),
    ],
    ids=["print", "time", "grad", "rnn", "template"],
)
def test_a_break_with_a_generic_summary_is_explained_by_its_detail(project, forward, cause):
    init = "self.w, self.rnn = nn.Parameter(torch.ones(4)), nn.GRU(4, 4)"
    text = make_source(forward, init, top="import time")

    findings = project.apply(text, select=["host-copy"], targets=["compile"]).findings

    assert cause in findings[0].message


@pytest.mark.parametrize(
    ("forward", "setting"),
    [
        ("return x[x > 0] * 2", "capture_dynamic_output_shape_ops"),
        ("return x + 1, x.argmax().item()", "capture_scalar_outputs"),
    ],
)
def test_the_report_says_when_only_fullgraph_is_missing(project, forward, setting):
    source = make_source(forward)
    project.write(source)

    output = project.run("apply", ".", "--backend", "aot_eager").stdout

    assert project.read() == source
    assert "Only fullgraph=True is missing" in output
    assert f"torch.compiler.config.{setting}." in output
    with torch.compiler.config.patch({setting: True}):
        explanation = torch._dynamo.explain(load_module().Net())(torch.randn(2, 4))
    assert (explanation.graph_count, explanation.break_reasons) == (1, [])
