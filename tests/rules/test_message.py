import logging
import runpy
import warnings

import pytest
import torch

from harness import contains_code, make_source

ONLY = {"select": ["message"]}
TOP = "import logging\nimport warnings\n\nlogger = logging.getLogger('net')"


def load_compiled_net():
    torch._dynamo.reset()
    net = runpy.run_path("model.py")["Net"]()
    return torch.compile(net, backend="aot_eager", fullgraph=True)


def test_prints_show_the_values_of_each_call(project, capsys):
    forward = """
    print("sum {}", x.sum().item(), f"peak {x.max():.1f} of {x.size(0)} in {self.name}")
    print(x.shape, x[0], sep="|")
    print("done")
    return x + 1
    """
    project.repair(make_source(forward, "self.name = 'net'"), **ONLY)
    net = load_compiled_net()
    capsys.readouterr()

    net(torch.ones(1, 2))
    net(torch.zeros(1, 2))

    assert capsys.readouterr().out.splitlines() == [
        *("sum {} 2.0 peak 1.0 of 1 in net", "torch.Size([1, 2])|tensor([1., 1.])", "done"),
        *("sum {} 0.0 peak 0.0 of 1 in net", "torch.Size([1, 2])|tensor([0., 0.])", "done"),
    ]


def test_logs_and_warnings_arrive_from_a_compiled_run(project, caplog):
    forward = """
    warnings.warn(f"{x.dim()} dimensions are deprecated", FutureWarning)
    logger.warning("mean %.1f over %d", x.mean().item(), self.steps)
    if x.isnan().any():
        logger.error("NaN")
    return x + 1
    """
    project.repair(make_source(forward, "self.steps = 3", top=TOP), **ONLY)
    net = load_compiled_net()

    with caplog.at_level(logging.INFO, "net"), pytest.warns(FutureWarning, match="2 dimensions"):
        net(torch.ones(2, 2))
        net(torch.full((2, 2), torch.nan))

    assert caplog.messages[-3:] == ["mean 1.0 over 3", "mean nan over 3", "NaN"]
    assert not project.check(**ONLY).findings


def test_dropping_a_message_from_compiled_runs_needs_unsafe_fixes(project):
    forward = "text = f'mean {x.mean()}'\nx = x + 1\nlogger.warning(text)\nreturn x"
    text = make_source(forward, top=TOP)

    assert "no longer write the message" in project.get_decline_reasons(text, **ONLY)
    new = project.repair(text, unsafe_fixes=True, **ONLY)
    assert contains_code(new, "if not torch.compiler.is_compiling(): logger.warning(text)")


def test_a_message_whose_argument_has_a_side_effect_is_declined(project):
    text = make_source("print(self.step(x))\nreturn x")

    assert "may have a side effect" in project.get_decline_reasons(
        text, validate=False, unsafe_fixes=True, **ONLY
    )


def test_no_operator_is_defined_without_a_run(project):
    text = make_source("logger.debug('called')\nreturn x", top=TOP)

    assert "only after a run" in project.get_decline_reasons(text, validate=False, **ONLY)


def record_warnings(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(torch.ones(2))
    return [w for w in caught if str(w.message).startswith("old")]


def test_each_warning_is_written_once_and_arrives_from_every_kind_of_run(project):
    forward = """
    warnings.warn("old")
    warnings.warn(f"old in {x.dim()}", FutureWarning, stacklevel=1)
    return x + 1
    """
    lines = project.repair(make_source(forward, top=TOP), **ONLY).splitlines()
    net = runpy.run_path("model.py")["Net"]()
    expected = [("old", UserWarning), ("old in 1", FutureWarning)]

    assert sum('"old' in line for line in lines) == 2
    for call in (net, load_compiled_net(), lambda x: torch.export.export(net, (x,))):
        assert [(str(w.message), w.category) for w in record_warnings(call)] == expected
    for warning in record_warnings(net):
        assert warning.filename.endswith("model.py")
        assert '"old' in lines[warning.lineno - 1]


def test_a_float_that_may_change_is_not_passed_to_an_operator(project):
    text = make_source("logger.info('%s', rate)\nreturn x + 1", top=TOP, params="x, rate=0.5")

    assert "would cost a recompile" in project.get_decline_reasons(text, **ONLY)


def test_a_scripted_function_affects_only_what_it_reaches(project):
    top = """
    "Models can be given to torch.jit.script."
    def noisy(t):
        print("scripted")
        return t
    @torch.jit.script
    def fused(t):
        return noisy(t) + 1
    """

    new = project.rewrite(make_source("print('called')\nreturn fused(x)", top=top), validate=False)

    assert contains_code(new, 'def noisy(t): print("scripted")')
    assert 'print("called")' in new
    assert "is_scripting" not in new


def test_a_function_that_calls_a_logger_is_not_treated_as_scripted(project):
    text = make_source("logger.warning_once('old')\nreturn x", top=TOP)
    text += "\n\ndef deploy(net):\n    return torch.jit.script(net)\n"

    assert "assume_constant_result" in project.rewrite(text, validate=False, **ONLY)


def test_a_warning_that_is_restricted_to_eager_runs_is_no_finding(project):
    forward = "if x.dim() == 2 and not is_compiling():\n    warnings.warn('old')\n"
    top = f"{TOP}\nfrom compat import is_compiling"

    assert not project.check(make_source(f"{forward}return x", top=top), **ONLY).findings
    assert project.check(make_source(f"{forward}else:\n    print(1)", top=top), **ONLY).findings


def test_a_message_that_reads_a_gradient_is_declined(project):
    forward = "logger.debug('gradient %s', self.scale.grad)\nreturn x * self.scale"
    text = make_source(forward, "self.scale = nn.Parameter(torch.ones(4))", top=TOP)

    assert "reads .grad" in project.get_decline_reasons(text, **ONLY)
