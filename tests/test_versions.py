"""Validation in interpreters that have another torch and no compilefix: `make test-versions`."""

import os
import subprocess
from pathlib import Path

import pytest

import compilefix
from harness import contains_code, make_source

ENVIRONMENTS = os.environ.get("COMPILEFIX_TORCHES")
pytestmark = pytest.mark.skipif(not ENVIRONMENTS, reason="`make test-versions` sets these up")


def get_interpreter(version):
    return str(Path(ENVIRONMENTS, f"torch-{version}", "bin", "python"))


def is_failing(version, code):
    """Return whether the code fails in a new process of that torch, without compilefix."""
    script = f"import torch, model\nnet, args, _ = model.example()\n{code}"
    return (
        subprocess.run([get_interpreter(version), "-c", script], capture_output=True).returncode
        != 0
    )


def test_einops_crashes_onnx_export_on_2_3_until_it_is_rewritten(project):
    if subprocess.run([get_interpreter("2.3.0"), "-c", "import onnxruntime"]).returncode:
        pytest.skip("onnxruntime is not installed for torch 2.3.0")
    forward = 'token = repeat(self.token, "d -> b d", b=x.shape[0])\nreturn x + token'
    text = make_source(
        forward, "self.token = nn.Parameter(torch.ones(4))", top="from einops import repeat"
    )
    export = "torch.onnx.export(net, args, 'net.onnx')"
    project.write(text)
    assert is_failing("2.3.0", export)

    project.repair(text, python=get_interpreter("2.3.0"), targets=["onnx"])
    assert not is_failing("2.3.0", export)


def test_asserting_a_list_crashes_compile_on_2_1_until_it_is_rewritten(project):
    text = make_source("assert x, 'empty'\nreturn sum(x)", inputs="[torch.ones(2), torch.ones(2)]")
    compile_ = "torch.compile(net, backend='eager')(*args)"
    project.write(text)
    assert is_failing("2.1.0", compile_)

    project.repair(text, python=get_interpreter("2.1.0"), targets=["compile"])
    assert not is_failing("2.1.0", compile_)


def test_a_guess_on_2_0_with_python_3_9(project):
    text = make_source("return nn.Softmax(dim=-1)(x * 2)").split("def example")[0]

    assert contains_code(
        project.rewrite(text, python=get_interpreter("2.0.0")), "self.softmax(x * 2)"
    )


def test_a_recorded_command_on_2_0(project):
    text = make_source("return nn.Tanh()(x)") + "Net()(torch.ones(2))\n"

    assert "self.tanh" in project.rewrite(
        text, python=get_interpreter("2.0.0"), run="python model.py"
    )


def test_no_rule_writes_an_api_that_the_version_lacks(project):
    for rule in compilefix.all_rules().values():
        project.write(rule.example, f"{rule.name.replace('-', '_')}.py")
    report = project.apply(python=get_interpreter("2.1.0"), unsafe_fixes=True, jobs=2)

    assert report.rewrites
    assert not [
        f for f in report.findings if "module 'torch" in f.why_left and "has no" in f.why_left
    ]


def test_gradients_are_compared_by_a_cuda_build_on_the_cpu(project):
    project.write(make_source("return x * 2"), "old/model.py")
    project.write(make_source("return x + x.detach()"), "new/model.py")

    result = project.run(
        "verify", "old", "new", "--device", "cpu", "--python", get_interpreter("2.15.0")
    )

    assert result.returncode == 1
    assert "gradient" in result.stdout


@pytest.mark.parametrize(
    "forward",
    [
        "print('called')\nwarnings.warn('old')\nreturn x + 1",
        "self.calls += 1\nreturn x * self.calls",
        "h = x * 2\nif h.sum() > 0:\n    h = h + 1\nreturn h[x > 0].mean()",
        "if x.isnan().any():\n    raise ValueError('NaN')\nreturn x + 1",
        "return _gated(x, torch.IntTensor([2]))",
    ],
)
def test_scripted_code_can_still_be_scripted_on_2_15(project, forward):
    top = "import warnings\ndef _gated(x, sizes: torch.Tensor):\n    return x[:, : sizes[0]] * 2"
    if "_gated" in forward:  # TorchScript has no IntTensor, so only the function is scripted
        top = top.replace("def ", "@torch.jit.script\ndef ")
    text = make_source(forward, "self.calls = 0", top=top)
    deploy = "net" if "_gated" in forward else "torch.jit.script(net)"

    report = project.apply(
        f"{text}\ndef deploy(net):\n    return {deploy}\n",
        python=get_interpreter("2.15.0"),
        device="cpu",
    )

    assert report.rewrites or any(
        "TorchScript" in findings.why_left for findings in report.findings
    )
    assert "torch.jit._" not in project.read()
    assert not is_failing("2.15.0", "model.deploy(net)(*args)")


def test_a_counter_stays_an_int_on_2_15(project):
    text = make_source("self.calls += 1\nreturn x * self.calls", "self.calls = 0")

    assert "patch_dynamo_config" in project.repair(
        text, python=get_interpreter("2.15.0"), device="cpu"
    )


def test_a_fork_for_a_declared_torch_runs_on_2_0(project):
    project.write("torch>=2.0", "requirements.txt")
    project.repair(make_source("h = x * 2\nif h.sum() > 0:\n    h = h + 1\nreturn h * 2"))

    assert not is_failing("2.0.0", "net(*args)")
