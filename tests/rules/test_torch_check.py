import runpy

import pytest
import torch

from harness import compile_model, contains_code, make_source

ONLY = {"select": ["torch-check"]}


def test_a_check_that_only_a_compiler_reaches_still_stops_the_run(project):
    project.write(
        """
        import torch

        def require(condition):
            if torch.compiler.is_compiling():
                torch._check_tensor_all(condition, lambda: "too large")
            elif not condition.all():
                raise ValueError("too large")
        """,
        "checks.py",
    )
    project.repair(
        make_source("require(x < 50)\nreturn x * 2", top="from checks import require"), **ONLY
    )
    require = runpy.run_path("checks.py")["require"]

    assert contains_code(project.read("checks.py"), 'if failed: raise RuntimeError("too large")')
    with pytest.raises(RuntimeError, match="too large"):
        torch.compile(require, backend="aot_eager")(torch.tensor([True, False]))


def test_a_computed_message_is_declined(project):
    text = make_source("torch._check_tensor_all(x < 50, lambda: f'{x.max()}')\nreturn x * 2")

    assert "message is computed" in project.get_decline_reasons(text, **ONLY)


def test_a_check_that_is_caught_is_declined(project):
    forward = """
    try:
        torch._check_tensor_all(x < 50)
    except RuntimeError:
        return x * 0
    return x * 2
    """

    assert "may catch" in project.get_decline_reasons(make_source(forward), **ONLY)


def test_the_default_message_is_complete(project):
    project.repair(make_source("torch._check_tensor_all(x < 50)\nreturn x * 2"), **ONLY)
    net = runpy.run_path("model.py")["Net"]()

    messages = []
    for model in (net, compile_model(net, fullgraph=True)):
        with pytest.raises(RuntimeError) as error:
            model(torch.full((2, 4), 100.0))
        messages.append(str(error.value))
    assert messages[1] == messages[0]
