"""The loop: what is validated, what is kept, and what is reported."""

import pytest

import compilefix
from harness import contains_code, make_source

LOCK = "import threading\nLOCK = threading.Lock()"
SOFTMAX = make_source("return nn.Softmax(dim=-1)(x)")


def test_a_rewrite_that_differs_is_rejected_and_the_others_are_written(project):
    # The source does not show that the model counts its own children.
    count = "sum(map(len, filter(lambda v: type(v) is dict, vars(self).values())))"
    forward = f"x = nn.Flatten(0)(x) * {count}\nreturn x + torch.ones(8).to(x.device)"
    report = project.apply(make_source(forward))

    assert [rewrite.rule for rewrite in report.rewrites] == ["host-copy"]
    [finding] = report.findings
    assert "the output of call 1 was" in finding.why_left
    assert contains_code(project.read(), "nn.Flatten(0)(x)")


def test_the_next_alternative_is_tried_after_a_rejection(project):
    new = project.rewrite(make_source("return nn.Tanh()(x) * len(vars(self)['_modules'])"))

    assert contains_code(new, "torch.tanh(x)")


def test_the_report_has_location_device_difference_and_capture(project):
    report = project.apply(
        make_source("return nn.LayerNorm(4)(self.a(x))", "self.a = nn.Linear(4, 4)")
    )
    [rewrite], [captured] = report.rewrites, report.models
    [evidence] = rewrite.evidence

    assert "layer_norm" in project.read().splitlines()[rewrite.place.line - 1]
    assert (evidence.device, evidence.example) == ("cpu", "model.py:example")
    assert evidence.largest_difference < 1e-5
    assert (captured.before.graph_breaks, captured.after.graph_breaks) == (1, 0)
    assert report.exit_status == 0


def test_code_that_never_ran_is_not_written(project):
    text = make_source("if x.ndim == 7:\n    x = nn.ReLU()(x)\nreturn x * 2")

    assert "compilefix apply model.py --example FILE:FUNC" in project.get_decline_reasons(text)


def test_a_given_example_limits_the_rewrites_to_what_it_reaches(project):
    project.write(SOFTMAX, "other.py")
    report = project.apply(SOFTMAX, examples=["model.py:example"])

    assert [change.path.name for change in report.changes] == ["model.py"]
    assert report.elsewhere == 1


def test_a_blocker_without_a_rule_is_explained(project):
    text = make_source("with LOCK:\n    return x * 2", top=LOCK)
    [finding] = project.apply(text).findings

    assert "with LOCK" in text.splitlines()[finding.place.line - 1]
    assert (finding.rule, finding.place.column) == ("blocker", 9)
    assert finding.advice


def test_top_level_side_effects_of_a_script_are_not_run(project):
    project.rewrite(SOFTMAX + "\nopen('trained', 'w').write('x')\n")

    assert sorted(path.name for path in project.root.iterdir()) == ["model.py"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("raise ValueError('no data')", "ValueError: no data"),
        ("return 1, 2, 3", "has to return (model, args, kwargs)"),
        ("sys.exit(3)", "SystemExit"),
        ("input()", "EOFError"),
        ("os.kill(os.getpid(), 11)", "SIGSEGV"),
        ("os.kill(os.getpid(), 9)", "SIGKILL"),
    ],
)
def test_a_failing_example_does_not_affect_other_examples(project, body, cause):
    project.write(f"import os, sys\n\n\ndef broken():\n    {body}\n", "bad.py")
    report = project.apply(
        SOFTMAX, examples=["bad.py:broken", "model.py:example"], targets=["export"]
    )

    [problem] = report.problems
    assert cause in problem.cause
    assert "self.softmax" in project.read()
    assert report.exit_status == 2


def test_a_hanging_example_is_stopped_with_its_children(project, tmp_path_factory):
    marker = tmp_path_factory.mktemp("marker") / "beat"  # the project is read-only
    heartbeat = f"while True: open('{marker}', 'a').write('.'); __import__('time').sleep(0.05)"
    run = f"subprocess.run([sys.executable, '-c', {heartbeat!r}])"
    text = f"import subprocess, sys\n\n\ndef hang():\n    {run}\n"
    [problem] = project.apply(text, examples=["model.py:hang"], timeout=2).problems
    assert "no answer in 2 s" in problem.cause

    marker.unlink()
    project.run("rules")  # lets some time pass
    assert not marker.exists()


def test_an_absent_device_is_an_error_and_nothing_is_written(project):
    with pytest.raises(compilefix.CompilefixError, match="cuda:99 is not available"):
        project.apply(SOFTMAX, device="cuda:99")

    assert project.read() == SOFTMAX


def test_the_path_without_fork(project, monkeypatch):
    monkeypatch.setenv("COMPILEFIX_NO_FORK", "1")

    assert "self.softmax" in project.rewrite(SOFTMAX, targets=["export"])


def test_onnx_is_exported_and_run(project):
    pytest.importorskip("onnxruntime")
    text = make_source(
        "return batch.x * 2",
        top="from types import SimpleNamespace",
        params="batch",
        inputs="SimpleNamespace(x=torch.randn(2))",
    )

    assert contains_code(project.repair(text, targets=["onnx"]), "def forward(self, x)")


def test_an_unused_import_is_removed_unless_another_file_imports_it(project):
    text = make_source("return Dropout()(x)", top="from torch.nn import Dropout, Linear")
    assert "from torch.nn import Linear\n" in project.rewrite(text, validate=False)

    project.write("from model import Dropout\n", "use.py")
    assert "import Dropout, Linear\n" in project.rewrite(text, validate=False)


def test_benchmark_times_both_sides_and_counts_their_graphs(project):
    # The rewrite gives another module a new global, which Dynamo has to find.
    check = "def checked(x):\n    if x.max() > 99:\n        raise ValueError('big')\n    return x\n"
    project.write(check, "parts.py")
    text = make_source("return checked(x * 2).sin()", top="from parts import checked")
    eager, inductor = project.apply(text, benchmark=True).models[0].timings

    assert (eager.mode, eager.before.graphs, eager.after.graphs) == ("eager", 0, 0)
    assert inductor.before.graphs > inductor.after.graphs == 1
    assert inductor.after.warm_up > inductor.after.latency > 0


def test_weights_that_are_never_initialised_do_not_prevent_validation(project):
    text = make_source(
        "return nn.Tanh()(x @ self.w)", "self.w = nn.Parameter(torch.Tensor(4, 300))"
    )

    assert "self.tanh" in project.rewrite(text, targets=["export"])


def test_code_behind_a_flag_that_no_model_sets_is_no_finding(project):
    top = "def scale(x, verbose=False):\n    if verbose:\n        print(x.sum())\n    return x * 2"

    assert not project.check(make_source("return scale(x)", top=top)).findings
    assert project.check(make_source("return scale(x, self.loud)", top=top)).findings


def test_a_rewrite_that_only_uncovers_another_blocker_is_not_written(project):
    forward = """
        for _ in range(2):
            if x.abs().max() > 99:
                raise ValueError("big")
            with LOCK:
                x = x * 2
        return x
    """
    text = make_source(forward, top=LOCK)

    assert "only uncover another blocker" in project.get_decline_reasons(text, targets=["compile"])
    assert project.apply(select=["tensor-check"], targets=["compile"]).rewrites


def test_both_branches_of_a_guard_on_an_intermediate_value_run(project):
    forward = "h = self.a(x)\nif h.abs().max() == 0:\n    h = h + 1\nreturn h * 2"

    assert "torch.where" in project.repair(make_source(forward, "self.a = nn.Linear(4, 4)"))


def test_a_closure_from_the_constructor_is_observed(project):
    init = "def act(x):\n    assert x.abs().max() < 99, 'big'\n    return x * 2\nself.act = act"

    assert "_assert_async" in project.repair(make_source("return self.act(x)", init))


def test_a_model_that_reseeds_itself_is_validated(project):
    text = make_source("torch.seed()\nreturn nn.Tanh()(x + torch.rand(4))")

    assert "self.tanh" in project.rewrite(text, targets=["export"])


def test_a_long_chain_of_elif_is_observed(project):
    chain = "".join(f"elif x.ndim == {n}:\n    x = -x\n" for n in range(9, 600))
    text = make_source(f"if x.ndim == 8:\n    x = -x\n{chain}return nn.Tanh()(x)")

    assert "tanh(x)" in project.rewrite(text, targets=["export"])


def test_a_single_element_may_have_any_stride(project):
    forward = "assert x.max() < 50\nreturn (x * 2)[:1, 0]"

    assert "_assert_async" in project.repair(make_source(forward))
